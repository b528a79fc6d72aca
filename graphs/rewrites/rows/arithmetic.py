"""Rules for ops that compute: pointwise ones, products, reductions, windows and recurrences."""

import operator
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace

import numpy as np
import onnx
import sympy

from placement.graphs.rewrites.rows.facts import (
    ONE,
    ZERO,
    Index,
    Refusal,
    RowFact,
    Size,
    holding,
    ratio,
    shaped,
)
from placement.graphs.rewrites.rows.step import ACROSS, NodeFacts, within_rows

Labels = Sequence[Hashable]
UNPAIRED = "pairs the batch with an axis that is not the batch"


def combine(operands: Sequence[tuple[RowFact, Labels]], result: Labels) -> RowFact:
    """As in Einstein's notation: axes with one label are paired, and summed if the result lacks it."""
    if any(fact.rank != len(labels) for fact, labels in operands):
        raise Refusal("reads a value of another rank than it expects")
    sizes: dict[Hashable, list[Size]] = {}
    for fact, labels in operands:
        for label, size in zip(labels, fact.shape, strict=True):
            sizes.setdefault(label, []).append(size)
    batches = {(labels[fact.axis], fact.layout) for fact, labels in operands if fact.axis is not None}
    if len(batches) > 1 or any(label not in result for label, _ in batches):
        raise Refusal(ACROSS)
    outer = ONE
    for label, layout in batches:
        assert layout is not None
        size, outer = layout
        if not set(sizes[label]) <= {size, ONE}:
            raise Refusal(UNPAIRED)
    return shaped((_common(sizes.get(label, [])) for label in result), outer)


def _common(sizes: Sequence[Size]) -> Size | None:
    """The size to which these broadcast."""
    others = set(sizes) - {ONE} or set(sizes)
    if len(fixed := {size for size in others if size.is_Integer} or others) == 1:
        return fixed.pop()
    return sympy.Max(*others) if others and all(size.is_positive for size in others) else None


def broadcast(facts: Sequence[RowFact]) -> RowFact:
    rank = max(fact.rank for fact in facts)
    return combine([(fact, range(-fact.rank, 0)) for fact in facts], range(-rank, 0))


def _decided(truth: Callable[..., bool | None]) -> Callable[..., Size | None]:
    return lambda a, b: {True: ONE, False: ZERO, None: None}[truth(a - b)]


def _quotient(a: Size, b: Size) -> Size | None:
    if (exact := ratio(a, b)).is_integer:
        return exact
    return sympy.floor(exact) if a.is_nonnegative and b.is_positive else None


# What exporters do to sizes. A truth is 0 or 1, and None is a result that depends on the sizes.
_ON_SIZES: dict[str, Callable[..., Size | None]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": _quotient,
    "Mod": lambda a, b: a % b if a.is_nonnegative and b.is_positive else None,
    "Neg": operator.neg,
    "Abs": abs,
    "Min": sympy.Min,
    "Max": sympy.Max,
    "Not": lambda a: 1 - a,
    "And": operator.mul,
    "Equal": _decided(lambda gap: gap.is_zero),
    "Less": _decided(lambda gap: gap.is_negative),
    "Greater": _decided(lambda gap: gap.is_positive),
    "Where": lambda truth, a, b: {ONE: a, ZERO: b}.get(truth),
}


def pointwise(step: NodeFacts) -> RowFact:
    kind, result = step.node.op_type, broadcast(step.given)
    if kind in _ON_SIZES and all(fact.data is not None for fact in step.given):

        def element(*operands: Size) -> Size:
            found = _ON_SIZES[kind](*operands)
            return sympy.Function(kind, integer=True)(*operands) if found is None else found

        return holding(np.frompyfunc(element, len(step.given), 1)(*(fact.data for fact in step.given)))
    if kind in ("Add", "Mul") and not any(fact.holds_batch_size for fact in step.given):
        return replace(result, index=_index_after(kind, step[0], step[1]))
    return result


def _index_after(kind: str, first: RowFact, second: RowFact) -> Index | None:
    """Exporters write `mask[rows, columns]` as a look-up of `rows * width + columns` in the flat mask."""
    a, b = _as_index(first), _as_index(second)
    if a is None or b is None:
        return None
    if kind == "Add":
        return Index(a.stride + b.stride, a.most + b.most)
    for index, factor in ((a, second.data), (b, first.data)):
        if factor is not None and factor.size == 1:
            return Index(index.stride * factor.item(), index.most * factor.item())
    return None


def _as_index(fact: RowFact) -> Index | None:
    if fact.data is not None and fact.data.size and all(x.is_nonnegative for x in fact.data.flat):
        return Index(ZERO, ONE * max(fact.numbers) if fact.numbers else sympy.Max(*fact.data.flat))
    return fact.index


def cast(step: NodeFacts) -> RowFact:
    x, to = step[0], step.setting("to")
    elements = () if x.data is None else x.data.flat
    fits = all(abs(number) < 2**31 for element in elements for number in element.atoms(sympy.Integer))
    keeps = to == onnx.TensorProto.INT64 or (to == onnx.TensorProto.INT32 and fits)
    is_truth = to == onnx.TensorProto.BOOL and x.numbers is not None and set(x.numbers) <= {0, 1}
    return x.moved(x.shape) if keeps or is_truth else x.computed()


def like_first(step: NodeFacts) -> RowFact:
    """The other inputs are scalars, or give only a type."""
    return step[0].computed()


def quantise(step: NodeFacts) -> RowFact:
    x = step[0]
    if any(size != 1 for size in step[1].shape):
        within_rows(x, range(x.rank) if step.setting("block_size") else [step.axis(1)])
    return x.computed()


def matmul(step: NodeFacts) -> RowFact:
    a, b = step[0], step[1]
    left = [*range(2 - a.rank, 0), "m", "k"][-a.rank :]
    right = [*range(2 - b.rank, 0), "k", "n"][: b.rank]
    kept = [label for label in ("m", "n") if label in left + right]
    return combine([(a, left), (b, right)], [*range(2 - max(a.rank, b.rank), 0), *kept])


def gemm(step: NodeFacts) -> RowFact:
    left, right = "km" if step.setting("transA") else "mk", "nk" if step.setting("transB") else "kn"
    return broadcast([combine([(step[0], left), (step[1], right)], "mn"), *step.given[2:]])


def einsum(step: NodeFacts) -> RowFact:
    terms, arrow, result = step.setting("equation").decode().replace(" ", "").partition("->")
    if not arrow or "." in terms:
        raise Refusal("does not name each of its axes")
    operands = list(zip(step.given, terms.split(","), strict=True))
    if any(fact.axis is not None and term.count(term[fact.axis]) > 1 for fact, term in operands):
        raise Refusal(UNPAIRED)
    return combine(operands, result)


def _reduced(x: RowFact, axes: Sequence[int], keep: bool = True) -> RowFact:
    gone = within_rows(x, axes)
    return x.computed(1 if n in gone else size for n, size in enumerate(x.shape) if keep or n not in gone)


def reduction(step: NodeFacts) -> RowFact:
    x = step[0]
    everything = () if step.setting("noop_with_empty_axes") else range(x.rank)
    return _reduced(x, step.numbers(1, "axes") or everything, step.setting("keepdims", 1))


def position_of_extreme(step: NodeFacts) -> RowFact:
    return _reduced(step[0], [step.axis()], step.setting("keepdims", 1))


def softmax(step: NodeFacts) -> RowFact:
    """Before opset 13, it works on all axes from `axis` on."""
    x = step[0]
    within_rows(x, range(step.axis(1), x.rank) if step.opset < 13 else [step.axis(-1)])
    return x.computed()


def lp_normalisation(step: NodeFacts) -> RowFact:
    within_rows(step[0], [step.axis(-1)])
    return step[0].computed()


def layer_normalisation(step: NodeFacts) -> list[RowFact]:
    statistic = _reduced(step[0], range(step.axis(-1), step[0].rank))
    return [broadcast(step.given), statistic, statistic]


def running_sum(step: NodeFacts) -> RowFact:
    within_rows(step[0], step.numbers(1) or ())
    return step[0].computed()


def triangle(step: NodeFacts) -> RowFact:
    within_rows(step[0], (-2, -1))
    return step[0].computed()


def top_k(step: NodeFacts) -> list[RowFact]:
    x, along = step[0], within_rows(step[0], [step.axis(-1)])
    return [x.computed(None if axis in along else size for axis, size in enumerate(x.shape))] * 2


def _images(step: NodeFacts) -> RowFact:
    """The input of an op that treats each entry of the first axis alone."""
    within_rows(step[0], range(1, step[0].rank))
    return step[0]


def each_image(step: NodeFacts) -> RowFact:
    if step.setting("training_mode"):
        raise Refusal(ACROSS)
    return _images(step).computed()


def convolution(step: NodeFacts) -> RowFact:
    x = _images(step)
    channels = step[1].shape[0] if step.node.op_type == "Conv" else None
    return x.computed([x.shape[0], channels, *[None] * (x.rank - 2)])


def pool(step: NodeFacts) -> RowFact:
    x = _images(step)
    return x.computed([*x.shape[:2], *[1 if step.node.op_type.startswith("Global") else None] * (x.rank - 2)])


def rearranged_image(step: NodeFacts) -> RowFact:
    x = _images(step)
    return x.computed([x.shape[0], *[None] * (x.rank - 1)])


def recurrence(step: NodeFacts) -> list[RowFact]:
    """Its labels are time, batch, input, direction and hidden."""
    if step.setting("layout"):
        raise Refusal("has its batch first, which ONNX Runtime does not run")
    roles = {0: "tbi", 2: "dgh", 4: "b", 5: "dbh", 6: "dbh"}
    operands = [(fact, labels) for n, labels in roles.items() if (fact := step.optional(n))]
    state = combine(operands, "dbh")
    if state.axis not in (None, 1):
        raise Refusal(ACROSS)
    return [combine(operands, "tdbh"), state, state]
