"""A plan: which ops run where, in which order, and the file that keeps it."""

import difflib
import json
import math
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np

from placement.envs.problem.cluster import Cluster
from placement.envs.problem.cluster_file import cluster_from_tables, cluster_to_tables
from placement.envs.problem.plan_results import PARTS, read_results, results_to_save, tied, untied
from placement.graphs.formats.dims import Range, Sizes, check_sizes, ranges_in
from placement.graphs.formats.pieces import models_of
from placement.graphs.graph import Graph
from placement.graphs.rewrites import apply_rewrites
from placement.graphs.rewrites.model_lists import SEPARATOR
from placement.graphs.support.errors import InputError, some, unknown
from placement.graphs.support.files import PathLike, check_version, naming, read_json, write_atomically

VERSION = 2  # adds ranges, fallbacks and rewrites. A plan with none of them is saved as version 1
_KINDS = {"fingerprint": str, "method": str, "objective": str, "seed": int, "results": dict}
_KINDS |= {"digests": dict, "shapes": dict, "cluster": dict, "fallbacks": list, "rewrites": list}


@dataclass(frozen=True)
class Stage:
    """The ops that one device runs as one call."""

    device: str
    ops: tuple[str, ...]

    def __post_init__(self) -> None:
        object.__setattr__(self, "ops", tuple(self.ops))


@dataclass(frozen=True)
class Fallback:
    """Sizes at which the original model runs unsplit on a device. A dimension left out may have any."""

    device: str  # for several models, it may be one for each: "cpu + ort-cpu"
    sizes: Mapping[str, Range] = field(default_factory=dict, hash=False)
    work: Range | None = None  # bounds on the product of the ranged sizes, each counted as at least 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "sizes", _as_ranges(self.sizes))
        if self.work is not None:
            object.__setattr__(self, "work", _as_ranges({"work": self.work})["work"])

    def with_devices(self, rename: Callable[[str], str]) -> "Fallback":
        return replace(self, device=SEPARATOR.join(map(rename, self.device.split(SEPARATOR))))

    def holds(self, sizes: Mapping[str, int]) -> bool:
        """`sizes` has those of the ranged dimensions."""
        low, high = self.work or (0, math.inf)
        inside = all(ends[0] <= sizes.get(name, ends[0]) <= ends[1] for name, ends in self.sizes.items())
        return inside and low <= math.prod(max(1, size) for size in sizes.values()) <= high


def devices_in(graph: Graph, device: str) -> list[str]:
    """The one device that all models run on, or one for each."""
    names = device.split(SEPARATOR)
    return names if len(names) == len(models_of(graph)) else [device]


def _as_ranges(sizes: Sizes) -> dict[str, Range]:
    return {name: x if isinstance(x, tuple) else (x, x) for name, x in check_sizes(sizes).items()}


@dataclass(frozen=True)
class Plan:
    """Stages in order. Plans are equal when they run alike; the other fields say where a plan came from."""

    stages: Sequence[Stage]
    cluster: Cluster | None = field(default=None, compare=False, repr=False)
    fingerprint: str | None = field(default=None, compare=False, repr=False)
    digests: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    shapes: Sizes = field(default_factory=dict, compare=False, repr=False)  # symbolic dimensions
    objective: str = field(default="latency", compare=False, repr=False)
    method: str | None = field(default=None, compare=False)
    seed: int | None = field(default=None, compare=False, repr=False)
    # JSON values. A copy of the plan that differs in one of the PARTS does not get them.
    results: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    # The first of these that holds a request's sizes runs in place of the stages.
    fallbacks: Sequence[Fallback] = field(default=(), repr=False)
    # JSON values. The stages name the ops of the model after these.
    rewrites: Sequence[Mapping[str, Any]] = field(default=(), hash=False, repr=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "stages", tuple(self.stages))
        object.__setattr__(self, "fallbacks", tuple(self.fallbacks))
        object.__setattr__(self, "rewrites", _as_json(self.rewrites))
        if self.results:
            parts = {part: getattr(self, part) for part in PARTS}
            parts |= {"shapes": check_sizes(self.shapes), "rewrites": _as_json(self.rewrites)}  # copies
            object.__setattr__(self, "results", tied(self.results, parts))

    @property
    def devices(self) -> dict[str, str]:
        """Each op's device, by name."""
        return {op: stage.device for stage in self.stages for op in stage.ops}

    def graph_for(self, graph: Graph) -> Graph:
        """The graph that the stages belong to, given the original model or any rewrite of it."""
        if _as_json(graph.source.rewrites) == self.rewrites:
            return graph
        # A plan that a placer has just made for a rewritten graph does not record the rewrites yet.
        if not self.rewrites and graph.position.keys() == self.devices.keys():
            return graph
        return apply_rewrites(graph.source.original or graph, self.rewrites)

    def checked(self, graph: Graph, cluster: Cluster) -> "Plan":
        """This plan with the cluster's spelling of devices and each stage's ops in a runnable order.

        Raises InputError if it is for another model or goes against the data flow.
        """
        if (upgraded := self.for_model(graph)) is not self:
            return upgraded.checked(graph, cluster)
        graph = self.graph_for(graph)
        turn = np.argsort([graph.position[op] for stage in self.stages for op in stage.ops])
        stage_of = np.repeat(np.arange(len(self.stages)), [len(stage.ops) for stage in self.stages])[turn]
        parents, children = graph.arrays.edges
        if len(backwards := np.flatnonzero(stage_of[parents] > stage_of[children])):
            maker, reader = parents[backwards[0]], children[backwards[0]]
            raise InputError(
                f"the plan goes against the data flow: {graph.ops[reader].name!r} in stage "
                f"{stage_of[reader] + 1} reads {graph.ops[maker].name!r} of stage {stage_of[maker] + 1}"
            )
        shuffled = set(stage_of[parents[turn[parents] > turn[children]]].tolist())
        spelling = {name: cluster.device(name).name for name in {stage.device for stage in self.stages}}

        def tidied(number: int, stage: Stage) -> Stage:
            if number in shuffled:
                return Stage(spelling[stage.device], tuple(sorted(stage.ops, key=graph.position.__getitem__)))
            return (
                stage if spelling[stage.device] == stage.device else Stage(spelling[stage.device], stage.ops)
            )

        stages = [tidied(number, stage) for number, stage in enumerate(self.stages) if stage.ops]
        fallbacks = [each.with_devices(lambda name: cluster.device(name).name) for each in self.fallbacks]
        for name in (name for each in fallbacks for name in each.sizes if name not in graph.source.dims):
            raise InputError("in the plan's fallbacks, " + unknown("dimension", name, graph.source.dims))
        return replace(self, stages=stages, fallbacks=fallbacks, results=untied(self.results))

    def for_model(self, graph: Graph) -> "Plan":
        """This plan, or if it was made when several models shared one opset, the same for them as they are.

        Raises InputError if it is for another model.
        """
        try:
            self.check_model(graph)
            return self
        except InputError as error:
            if len(models_of(original := graph.source.original or graph)) == 1:
                raise
            from placement.graphs.rewrites.side_by_side import in_one_opset

            try:
                self.check_model(in_one_opset(original) or original)
            except InputError:
                raise error from None
        graph = self.graph_for(graph)
        wishes = {op: number for number, stage in enumerate(self.stages) for op in stage.ops}
        changes = {
            "fingerprint": graph.fingerprint,
            "digests": graph.digests,
            "results": untied(self.results),
        }
        return replace(self, stages=self.stages_for(graph, wishes), **changes)  # type: ignore[arg-type]

    def stages_for(self, graph: Graph, wishes: Mapping[str, int]) -> list[Stage]:
        """Its devices with another graph's ops, each in the stage that it wishes, or as early as it can."""
        members: list[list[str]] = [[] for _ in self.stages]
        made_in: dict[str, int] = {}
        for op in graph.ops:
            number = max([wishes.get(op.name, 0), *(made_in.get(name, 0) for name in op.inputs)])
            members[number].append(op.name)
            made_in |= dict.fromkeys(op.outputs, number)
        return [Stage(stage.device, tuple(ops)) for stage, ops in zip(self.stages, members, strict=True)]

    def check_model(self, graph: Graph) -> None:
        graph = self.graph_for(graph)
        listed = Counter(op for stage in self.stages for op in stage.ops)
        if repeated := [op for op, count in listed.items() if count > 1]:
            raise InputError(f"the plan lists the ops {some(repeated)} more than once")
        differences = []
        if extra := [op for op in listed if op not in graph.position]:
            differences.append(f"the model has no ops {some(extra)}")
        if missing := [op for op in graph.position if op not in listed]:
            differences.append(f"the plan does not place {some(missing)}")
        if not differences and self.fingerprint not in (None, graph.fingerprint):
            changed = [op for op, digest in self.digests.items() if graph.digests.get(op) != digest]
            differences.append(
                f"the ops {some(changed)} differ in type, wiring or size"
                if changed
                else "their fingerprints differ"
            )
        if differences:
            raise InputError(f"the plan is not for this model ({graph.name}): {'; '.join(differences)}")

    def save(self, path: PathLike) -> None:
        fallbacks = [asdict(each) for each in self.fallbacks]
        added = {
            key: value for key, value in (("rewrites", self.rewrites), ("fallbacks", fallbacks)) if value
        }
        facts: dict[str, Any] = {
            "version": VERSION if added or ranges_in(self.shapes) else 1,
            "method": self.method,
            "seed": self.seed,
            "objective": self.objective,
            "fingerprint": self.fingerprint,
            "shapes": dict(self.shapes),
            **added,
            "cluster": None if self.cluster is None else cluster_to_tables(self.cluster),
        }
        stages = [{"device": stage.device, "ops": stage.ops} for stage in self.stages]
        facts["results"] = results_to_save(self.results, facts | {"stages": stages})
        facts["digests"] = dict(self.digests)
        lines = [f"  {json.dumps(key)}: {json.dumps(value)}" for key, value in facts.items()]
        listed = ",\n".join(f"    {json.dumps(stage)}" for stage in stages)
        lines.insert(-1, f'  "stages": [\n{listed}\n  ]')  # a line a stage, so that it reads and diffs well
        write_atomically(path, "{\n" + ",\n".join(lines) + "\n}\n")


def _as_json(rewrites: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], ...]:
    """As they come back from a file, so that saving does not change what a plan equals."""
    return tuple(json.loads(json.dumps(dict(rewrite))) for rewrite in rewrites)


def load_plan(path: PathLike) -> Plan:
    """Read a plan that was saved or written by hand."""
    with naming(path):
        document = read_json(path)
        check_version(document.get("version"), VERSION, "plan")
        _check_keys(document, ("version", "stages", *_KINDS))
        facts = {key: document[key] for key in _KINDS if document.get(key) is not None}
        for key, value in facts.items():
            if type(value) is not (kind := _KINDS[key]):
                raise InputError(f"{key!r} must be of type {kind.__name__}, not {type(value).__name__}")
        facts["shapes"] = check_sizes(facts.get("shapes", {}))
        facts["fallbacks"] = list(_read_fallbacks(facts.get("fallbacks", [])))
        if not all(isinstance(rewrite, dict) for rewrite in facts.get("rewrites", ())):
            raise InputError("each of the 'rewrites' must be an object")
        if "cluster" in facts:
            facts["cluster"] = cluster_from_tables(facts["cluster"])
        if not isinstance(document.get("stages"), list):
            raise InputError("a plan needs a list of 'stages'")
        stages = list(_read_stages(document["stages"]))
        facts["results"] = read_results(document)
        return Plan(stages, **facts)


def _check_keys(entry: Mapping[str, Any], known: Sequence[str]) -> None:
    """A misspelt key is an error. Others, such as a comment, have always been allowed."""
    for key in entry:
        if key not in known:
            if difflib.get_close_matches(key.lower(), known, cutoff=0.75):
                raise InputError(unknown("key", key, known))
            warnings.warn(f"the plan's key {key!r} is not known, and is ignored", stacklevel=2)


def _read_fallbacks(entries: list[Any]) -> Iterable[Fallback]:
    for number, entry in enumerate(entries, 1):
        if not (
            isinstance(entry, dict) and type(entry.get("device")) is str and type(entry.get("sizes")) is dict
        ):
            raise InputError(f"fallback {number} needs a 'device' name and 'sizes'")
        _check_keys(entry, ("device", "sizes", "work"))
        yield Fallback(entry["device"], entry["sizes"], entry.get("work"))


def _read_stages(entries: list[Any]) -> Iterable[Stage]:
    for number, entry in enumerate(entries, 1):
        if not isinstance(entry, dict) or not isinstance(entry.get("device"), str):
            raise InputError(f"stage {number} needs a 'device' name")
        if not isinstance(entry.get("ops"), list) or any(type(op) not in (str, int) for op in entry["ops"]):
            raise InputError(f"stage {number} needs a list of 'ops' names")
        _check_keys(entry, ("device", "ops"))
        yield Stage(entry["device"], tuple(map(str, entry["ops"])))
