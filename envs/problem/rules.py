"""Op support, pins and keep-together groups, resolved against one graph."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from placement.envs.problem.cluster import Cluster, Device, Rule
from placement.graphs.formats.pieces import openvino_hazards
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InfeasibleError, InputError, some, unknown

if TYPE_CHECKING:
    from placement.graphs.formats.onnx.openvino_hazards import Hazard

T = TypeVar("T")


def select(graph: Graph, rule: Rule) -> list[int]:
    """The ops that a rule picks. A part that picks none is taken for a typing mistake."""

    def named(name: str) -> set[int]:
        return {graph.position[name]} if name in graph.position else set()

    def matching(pattern: str) -> set[int]:
        return {i for i, op in enumerate(graph.ops) if fnmatchcase(op.name, pattern)}

    def of_type(kind: str) -> set[int]:
        return {i for i, op in enumerate(graph.ops) if op.type.casefold() == kind.casefold()}

    picked = set()
    for texts, find in ((rule.ops, named), (rule.pattern, matching), (rule.type, of_type)):
        for text, found in _matches(texts, find):
            if not found and find is matching:
                raise InputError(f"the pattern {text!r} of a pin or group matches no op")
            if not found:
                kind, known = ("op", graph.position) if find is named else ("op type", _types(graph))
                raise InputError("a pin or group names an " + unknown(kind, text, known))
            picked |= found
    return sorted(picked)


def _matches(texts: Iterable[str], find: Callable[[str], set[T]]) -> Iterator[tuple[str, set[T]]]:
    """A text that matches nothing may be a list that was typed as one string."""
    for text in texts:
        if found := find(text):
            yield text, found
        else:
            parts = [part.strip() for part in re.split("[,;]" if re.search("[,;]", text) else " ", text)]
            yield from ((part, find(part)) for part in list(filter(None, parts)) or [text])


def _types(graph: Graph) -> list[str]:
    return sorted({op.type for op in graph.ops})


def _unsupported(types: Sequence[str], device: Device) -> Iterator[tuple[str, set[str]]]:
    return _matches(
        device.unsupported, lambda p: {t for t in types if fnmatchcase(t.casefold(), p.casefold())}
    )


def find_unmatched(graph: Graph, cluster: Cluster) -> list[str]:
    """Notes, and not errors, since one cluster file serves many models."""
    types = _types(graph)
    devices: dict[str, list[str]] = {}
    for device in cluster.devices:
        for text in dict.fromkeys(text for text, found in _unsupported(types, device) if not found):
            devices.setdefault(text, []).append(device.name)
    by_case = {kind.casefold(): kind for kind in types}
    notes = []
    for text, names in devices.items():
        near = get_close_matches(text.casefold(), by_case, n=1)
        hint = f"; did you mean {by_case[near[0]]!r}?" if near else ""
        notes.append(f"{text!r}, unsupported on {some(names)}, matches no op type of this model{hint}")
    return notes


def find_groups(graph: Graph, cluster: Cluster) -> np.ndarray:
    """Each op's keep-together group, numbered from 0. An op that is tied to no other has one of its own."""
    leaders: dict[str, int] = {}
    ties = [(leaders.setdefault(op.group, i), i) for i, op in enumerate(graph.ops) if op.group is not None]
    for rule in cluster.together:
        members = select(graph, rule)
        ties += [(members[0], member) for member in members]
    if not ties:
        return np.arange(len(graph), dtype=np.int32)
    first, second = np.array(ties).T
    if not cluster.together:  # the graph's own groups do not overlap, and SciPy is slow to import
        leader = np.arange(len(graph))
        leader[second] = first
        return np.unique(leader, return_inverse=True)[1].astype(np.int32)
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    matrix = coo_array((np.ones(len(ties)), (first, second)), shape=(len(graph), len(graph)))
    return connected_components(matrix, directed=False)[1].astype(np.int32)


def _on_openvino(cluster: Cluster) -> np.ndarray:
    return np.array([device.backend == "openvino" for device in cluster.devices])


def hazards_on(graph: Graph, cluster: Cluster) -> Mapping[str, "Hazard"]:
    return openvino_hazards(graph) if _on_openvino(cluster).any() else {}


def computes_rightly(graph: Graph, cluster: Cluster) -> np.ndarray:
    """(ops, devices). Raises InfeasibleError if no device gives an op's right values."""
    right = np.ones((len(graph), len(cluster)), np.bool_)
    for op, hazard in hazards_on(graph, cluster).items():
        if not hazard.can_be_checked:
            right[graph.position[op]] = ~_on_openvino(cluster)
            if not right[graph.position[op]].any():
                raise InfeasibleError(
                    f"{op!r} cannot run on OpenVINO: {hazard.reason}. "
                    'Add a device with backend = "onnxruntime"'
                )
    return right


def find_hazards(graph: Graph, cluster: Cluster) -> list[str]:
    """A note for each reason that keeps ops off OpenVINO."""
    ops: dict[str, list[str]] = {}
    for op, hazard in ({} if _on_openvino(cluster).all() else hazards_on(graph, cluster)).items():
        ops.setdefault(hazard.reason, []).append(op)
    return [f"{some(names, 3)} kept off OpenVINO: {reason}" for reason, names in ops.items()]


def find_allowed(graph: Graph, cluster: Cluster, seconds: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """(ops, devices): where an op, and all that is kept with it, may run."""
    allowed = np.isfinite(seconds) & computes_rightly(graph, cluster)
    types = _types(graph)
    host_only = np.array([op.host_only for op in graph.ops])
    for column, device in enumerate(cluster.devices):
        if refused := {kind for _, found in _unsupported(types, device) for kind in found}:
            allowed[:, column] &= [op.type not in refused for op in graph.ops]
        if column != cluster.host_index:
            allowed[:, column] &= ~host_only
    if stranded := _stranded(graph, allowed):
        raise InfeasibleError(f"no device supports the ops {stranded}")

    for pin in cluster.pins:
        permitted = np.isin(np.arange(len(cluster)), [cluster.index(name) for name in pin.devices])
        allowed[select(graph, pin)] &= permitted
    if stranded := _stranded(graph, allowed):
        raise InputError(f"the pins leave no device that supports the ops {stranded}")

    # An op that only a check at each call makes safe on OpenVINO runs there only if it must.
    for op in hazards_on(graph, cluster):
        if (elsewhere := allowed[graph.position[op]] & ~_on_openvino(cluster)).any():
            allowed[graph.position[op]] = elsewhere

    for_group = np.ones((groups.max() + 1, len(cluster)), np.bool_)
    np.logical_and.at(for_group, groups, allowed)
    if stranded := _stranded(graph, for_group[groups]):
        raise InputError(f"the ops {stranded} must stay together, but pins or op support part them")
    return for_group[groups]


def _stranded(graph: Graph, allowed: np.ndarray) -> str:
    return some(graph.ops[i].name for i in np.flatnonzero(~allowed.any(axis=1)))
