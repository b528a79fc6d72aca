"""The most elements that each tensor of an ONNX graph can have, where its shape depends on the data."""

import math
from collections import ChainMap
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from placement.graphs.formats.folding import never_grows
from placement.graphs.formats.onnx.infer import Inference
from placement.graphs.formats.onnx.values import Value, stored_value, tensor_value
from placement.graphs.formats.onnx.walk import STANDARD_DOMAINS, reads
from placement.graphs.support.errors import InputError

# The input at which a larger number never gives a smaller result, be that a number or a shape.
_RISES_WITH = dict.fromkeys(("Cast", "Gather", "Identity", "Slice", "Squeeze", "Unsqueeze"), 0)
_RISES_WITH |= {"ConstantOfShape": 0, "Expand": 1, "Tile": 1}
_ELEMENTWISE = {"Add", "And", "Div", "Equal", "Greater", "Less", "Max", "Min", "Mul", "Or", "Pow", "Sub"}


@dataclass(frozen=True)
class Bound:
    count: int
    value: Value | None = None  # with the largest size of each axis and, if it has data, the largest numbers
    is_exact: bool = False  # the value is the true one


Known = Mapping[str, Bound | None]  # None where nothing bounds a tensor


def _of(value: Value | None, is_exact: bool = False) -> Bound | None:
    return None if value is None or value.shape is None else Bound(value.count, value, is_exact)


def _shaped(element: int, *shape: int) -> Bound | None:
    return _of(tensor_value(element, shape))


def most_elements(
    model: onnx.ModelProto, nodes: Sequence[onnx.NodeProto], certain: Mapping[str, Value], folder: Path
) -> dict[str, int]:
    """For the tensors that have no `certain` shape, and that the graph bounds. `nodes` are sorted."""
    if all(value.shape is not None for value in certain.values()):
        return {}
    known = {name: _of(value, is_exact=True) for name, value in certain.items()}
    walk = _Walk(Inference(model), folder)
    for node in nodes:
        made = [name for name in node.output if name]
        if all((bound := known[name]) and bound.is_exact for name in (*reads(node), *made)):
            continue
        for name, found in zip(made, walk.outputs(node, known), strict=True):
            has_numbers = found and found.value and found.value.data is not None
            if known[name] is None or (has_numbers and certain[name].data is None):
                known[name] = found
    return {name: bound.count for name, bound in known.items() if bound and certain[name].shape is None}


@dataclass(frozen=True)
class _Walk:
    inference: Inference
    folder: Path

    def outputs(self, node: onnx.NodeProto, known: Known) -> list[Bound | None]:
        """For each output that has a name."""
        kind = node.op_type if node.domain in STANDARD_DOMAINS else ""
        given = [known.get(name) for name in node.input]
        inferred = iter(self._inferred(node, kind, known))
        if kind == "If":
            by_rule = self._either_branch(node, known)
        elif kind == "Loop":
            by_rule = self._after_loop(node, given, known)
        else:
            by_rule = _selected(node, kind, given)
        by_rule += [None] * len(node.output)
        return [next(inferred, None) or by_rule[i] for i, name in enumerate(node.output) if name]

    def _inferred(self, node: onnx.NodeProto, kind: str, known: Known) -> list[Bound | None]:
        """By ONNX's own inference, on the largest inputs."""
        bounds = {name: bound for name in reads(node) if (bound := known.get(name))}
        values = {name: bound.value for name, bound in bounds.items() if bound.value}
        if len(values) < len(reads(node)):
            return []
        loose = [name for name, bound in bounds.items() if not bound.is_exact]
        if loose and not _follows_its_input(kind, [values.get(name) for name in node.input]):
            return []
        rising = _rising_inputs(node, kind, values)
        values |= {name: Value(values[name].type) for name in loose if name not in rising}
        with suppress(InputError):  # the largest sizes need not fit each other
            return [_of(value, is_exact=not loose) for value in self.inference.outputs(node, values)]
        return []

    def _body(
        self, body: onnx.GraphProto, inputs: Sequence[Bound | None], outer: Known
    ) -> list[Bound | None]:
        local = {t.name: _of(stored_value(t, self.folder), is_exact=True) for t in body.initializer}
        local |= dict(zip((value.name for value in body.input), inputs, strict=False))
        known = ChainMap(local, outer)  # type: ignore[arg-type]
        for node in body.node:
            local.update(zip(filter(None, node.output), self.outputs(node, known), strict=True))
        return [known.get(value.name) for value in body.output]

    def _either_branch(self, node: onnx.NodeProto, known: Known) -> list[Bound | None]:
        branches = (self._body(branch.g, (), known) for branch in node.attribute)
        return [_larger(*pair) for pair in zip(*branches, strict=False)]

    def _after_loop(
        self, node: onnx.NodeProto, given: Sequence[Bound | None], known: Known
    ) -> list[Bound | None]:
        """A carried value is bounded if no step makes it larger. A stacked one also needs a trip count."""
        body = helper.get_node_attr_value(node, "body")
        counters = [_shaped(TensorProto.INT64), _shaped(TensorProto.BOOL)]
        carried = [x and replace(x, value=x.value and Value(x.value.type)) for x in given[2:]]
        while True:
            after = self._body(body, [*counters, *carried], known)[1:]
            held = [_kept(before, now) for before, now in zip(carried, after, strict=False)]
            if held == carried:
                break
            carried = held
        trips = given[0].value.data if given[0] and given[0].value and given[0].is_exact else None
        if trips is None or trips.size != 1 or trips.item() >= 2**31 - 1:  # exporters' way to say "no limit"
            return carried
        return carried + [_stacked(step, max(0, trips.item())) for step in after[len(carried) :]]


def _follows_its_input(kind: str, inputs: Sequence[Value | None]) -> bool:
    """Whether a larger input gives no smaller output on any axis."""
    if kind == "Slice":  # x[-3:5] is empty once x is long
        counted = [value.data if value else None for value in (*inputs[1:2], *inputs[4:5]) if value]
        return bool(counted) and all(data is not None and (data >= 0).all() for data in counted)
    return kind not in ("Split", "If", "Loop") and not (kind == "Squeeze" and len(inputs) == 1)


def _rising_inputs(node: onnx.NodeProto, kind: str, values: Mapping[str, Value]) -> Sequence[str]:
    """Those whose largest numbers may stand in for the true ones."""

    def is_never_negative(names: Sequence[str]) -> bool:
        return all((data := values[name].data) is not None and (data >= 0).all() for name in names)

    if kind == "Concat" or (kind in ("Add", "Mul", "Reshape") and is_never_negative(node.input[-1:])):
        return node.input if kind != "Mul" or is_never_negative(node.input) else ()
    if kind == "Range":
        return node.input[1:2] if is_never_negative(node.input[2:]) else ()
    return node.input[_RISES_WITH[kind] :][:1] if kind in _RISES_WITH else ()


def _selected(node: onnx.NodeProto, kind: str, given: Sequence[Bound | None]) -> list[Bound | None]:
    """For ops that pick from their first input or rearrange it, whatever their other inputs hold."""
    if not given or (first := given[0]) is None:
        return []
    if first.value is not None and (shape := first.value.shape) is not None:
        element, index = first.value.element, TensorProto.INT64
        axis = next((attribute.i for attribute in node.attribute if attribute.name == "axis"), None)
        if kind == "NonZero":
            return [_shaped(index, max(1, len(shape)), first.count)]
        if kind in ("Compress", "Unique"):
            length = first.count if axis is None else shape[axis]
            return [_shaped(element, *((length,) if axis is None else shape)), *[_shaped(index, length)] * 3]
        if kind == "TopK":
            return [_shaped(element, *shape), _shaped(index, *shape)]
        if kind in ("Slice", "Split"):
            return [_shaped(element, *shape)] * len(node.output)
    if kind == "NonMaxSuppression" and (scores := given[1]):
        return [_shaped(TensorProto.INT64, _most_boxes(scores, given[2] if len(given) > 2 else None), 3)]
    if kind in _ELEMENTWISE and all(given) and sum(bound.count > 1 for bound in given if bound) <= 1:
        return [Bound(max(bound.count for bound in given if bound))]
    return [Bound(first.count)] * len(node.output) if never_grows(kind) else []


def _most_boxes(scores: Bound, limit: Bound | None) -> int:
    """There is a score for each image, class and box, and `limit` holds for each image and class."""
    if limit and limit.value and limit.value.data is not None and scores.value and scores.value.shape:
        return min(scores.count, math.prod(scores.value.shape[:2]) * int(limit.value.data.max(initial=0)))
    return scores.count


def _larger(first: Bound | None, second: Bound | None) -> Bound | None:
    if first is None or second is None:
        return None
    count = max(first.count, second.count)
    if not (first.value and second.value and len(first.value.shape or ()) == len(second.value.shape or ())):
        return Bound(count)
    shape = tuple(map(max, first.value.shape or (), second.value.shape or ()))
    is_exact = first.is_exact and second.is_exact and first.value.shape == second.value.shape
    return Bound(count, tensor_value(first.value.element, shape), is_exact)


def _kept(before: Bound | None, after: Bound | None) -> Bound | None:
    """What still holds of a bound after a step of a loop."""
    if before is None or (both := _larger(before, after)) is None or both.count > before.count:
        return None
    if before.value and both.value and both.value.shape == before.value.shape:
        return replace(before, is_exact=both.is_exact)
    return Bound(before.count)


def _stacked(step: Bound | None, trips: int) -> Bound | None:
    if step is None or step.value is None:
        return step and Bound(step.count * trips)
    return _shaped(step.value.element, trips, *step.value.shape or ())
