"""Rules for ops that measure, make, move or pick elements."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import sympy
from onnx import numpy_helper

from placement.graphs.formats.onnx.values import MAX_SIZES
from placement.graphs.rewrites.rows.arithmetic import UNPAIRED, broadcast
from placement.graphs.rewrites.rows.facts import (
    BATCH,
    ONE,
    ZERO,
    Index,
    Refusal,
    RowFact,
    Size,
    holding,
    is_whole,
    open_size,
    ratio,
    shaped,
)
from placement.graphs.rewrites.rows.step import ACROSS, NodeFacts, counted, within_rows

TO_THE_END = 2**31 - 1  # the least bound that exporters use for it
SPLITS_ROWS = "does not keep each row of the batch whole"


def shape_of(step: NodeFacts) -> RowFact:
    return holding(step[0].shape[step.setting("start") : step.setting("end")])


def size_of(step: NodeFacts) -> RowFact:
    return holding(math.prod(step[0].shape))


def _short_shape(fact: RowFact) -> tuple[int, ...] | None:
    """Its shape, if it is small enough to have a formula for each element."""
    if all(size.is_Integer and size >= 0 for size in fact.shape) and math.prod(fact.shape) <= MAX_SIZES:
        return tuple(map(int, fact.shape))
    return None


def filled(step: NodeFacts) -> RowFact:
    result, value = shaped(step.formulas(0)), step.setting("value")
    fill = np.zeros(1) if value is None else numpy_helper.to_array(value)
    if fill.dtype == np.int64 and (shape := _short_shape(result)) is not None:
        return holding(np.full(shape, fill.item()))
    return result


def count(step: NodeFacts) -> RowFact:
    start, limit, delta = (None if fact.data is None else fact.data.item() for fact in step.given)
    if start == 0 and delta == 1 and limit is not None:
        if limit == BATCH:
            return RowFact((BATCH,), index=Index(ONE, ZERO))
        if is_whole(limit) and limit.is_nonnegative:
            return RowFact((limit,), index=Index(ZERO, limit - 1))
    if any(fact.holds_batch_size for fact in step.given):
        raise Refusal("uses the batch's size as a value")
    return shaped([None])


def expand(step: NodeFacts) -> RowFact:
    x = step[0]
    result = broadcast([x, shaped(step.formulas(1))])
    if x.data is not None and (shape := _short_shape(result)) is not None:
        return holding(np.broadcast_to(x.data, shape))
    return replace(result, index=x.index)


def tile(step: NodeFacts) -> RowFact:
    x, repeats = step[0], step.formulas(1)
    within_rows(x, (axis for axis, times in enumerate(repeats) if times != 1))
    return x.computed(size * times for size, times in zip(x.shape, repeats, strict=True))


def identity(step: NodeFacts) -> RowFact:
    return step[0]


def transpose(step: NodeFacts) -> RowFact:
    x = step[0]
    order = step.setting("perm", range(x.rank)[::-1])
    data = None if x.data is None else x.data.transpose(order)
    return RowFact(tuple(x.shape[axis] for axis in order), x.outer, data, x.index)


def unsqueeze(step: NodeFacts) -> RowFact:
    x, axes = step[0], step.numbers(1, "axes") or ()
    rank, sizes = x.rank + len(axes), iter(x.shape)
    added = {counted(axis, rank) for axis in axes}
    return x.moved([1 if axis in added else next(sizes) for axis in range(rank)])


def squeeze(step: NodeFacts) -> RowFact:
    """With no axes named, it drops each that may be 1, as the batch of a shard may."""
    x = step[0]
    axes = step.numbers(1, "axes") or [axis for axis, size in enumerate(x.shape) if size == 1]
    if not step.numbers(1, "axes") and not all(size.is_Integer for size in x.shape):
        raise Refusal("gives a rank that depends on the sizes")
    gone = within_rows(x, axes)
    return x.moved(size for axis, size in enumerate(x.shape) if axis not in gone)


def flatten(step: NodeFacts) -> RowFact:
    x, axis = step[0], step.setting("axis", 1)
    return _reshaped(x, [ONE * math.prod(x.shape[:axis]), ONE * math.prod(x.shape[axis:])])


def reshape(step: NodeFacts) -> RowFact:
    x, target = step[0], step.formulas(1)
    if not all(size == -1 or size.is_nonnegative for size in target):
        raise Refusal("takes sizes that only a request shows")
    if not step.setting("allowzero"):
        target[: x.rank] = map(_unless_zero, target, x.shape)
        if -1 in target and shaped(target).axis not in (None, x.axis):
            raise Refusal("moves the batch beside a size of -1, which an empty shard would get wrong")
    if -1 in target:
        rest = ratio(math.prod(x.shape), -math.prod(target))
        target[target.index(-1)] = rest if rest.is_integer or rest.has(BATCH) else open_size()
    return _reshaped(x, target)


def _unless_zero(size: Size, old: Size) -> Size:
    """Reshape takes a size of 0 to mean the old one."""
    if size.is_zero is not None or size == old:
        return old if size.is_zero else size
    if size.has(BATCH) or old.has(BATCH):
        raise Refusal("takes a size that may be 0, which would move the batch")
    return open_size()


def _reshaped(x: RowFact, shape: Sequence[Size]) -> RowFact:
    """The rows stay apart if as many elements come before the batch as did."""
    axis = shaped(shape).axis
    if x.axis is None and axis is None:
        return x.moved(shape)
    if x.axis is None or axis is None:
        raise Refusal(SPLITS_ROWS)
    return x.moved(shape, ratio(math.prod(x.shape[: x.axis]) * x.outer, math.prod(shape[:axis])))


def concat(step: NodeFacts) -> RowFact:
    first, axis = step[0], step.axis()
    if any(fact.axis == axis for fact in step.given):
        raise Refusal(ACROSS)
    if len({(fact.axis, fact.layout) for fact in step.given}) > 1:
        raise Refusal(UNPAIRED)
    length = sum(fact.shape[axis] for fact in step.given)
    result = first.computed([*first.shape[:axis], length, *first.shape[axis + 1 :]])
    if any(fact.data is not None for fact in step.given) and _short_shape(result) is not None:
        return holding(np.concatenate([_elements(fact) for fact in step.given], axis))
    return result


def _elements(fact: RowFact) -> np.ndarray:
    """Those that are not known get a name each."""
    if fact.data is not None:
        return fact.data
    if (shape := _short_shape(fact)) is None:
        raise Refusal("takes sizes that only a request shows")
    return np.array([sympy.Dummy(integer=True) for _ in range(math.prod(shape))], object).reshape(shape)


def split(step: NodeFacts) -> list[RowFact]:
    x, axis, given = step[0], step.axis(), step.optional(1)
    within_rows(x, [axis])
    lengths = step.setting("split") if given is None or given.holds_batch_size else given.numbers
    return [
        x.computed([*x.shape[:axis], n, *x.shape[axis + 1 :]])
        for n in lengths or [None] * len(step.node.output)
    ]


def sliced(step: NodeFacts) -> RowFact:
    x, shape, picks = step[0], list(step[0].shape), [slice(None)] * step[0].rank
    starts, ends = _elements(step[1]), _elements(step[2])
    axes, strides = step.numbers(3) or range(len(starts)), step.numbers(4) or [1] * len(starts)
    for axis, start, end, stride in zip(axes, starts, ends, strides, strict=True):
        size = shape[counted(axis, x.rank)]
        if start == 0 and stride == 1 and (end - TO_THE_END).is_nonnegative:
            continue
        within_rows(x, [axis])
        if start.has(BATCH) or end.has(BATCH):
            raise Refusal("uses the batch's size as a bound")
        if start.is_Integer and end.is_Integer and size.is_Integer and stride > 0:
            picks[axis] = slice(int(start), int(end), stride)
            shape[axis] = len(range(size)[picks[axis]])
        else:
            is_prefix = start == 0 and stride == 1 and end.is_nonnegative
            x, shape[axis] = x.computed(), sympy.Min(end, size) if is_prefix else None
    return x.computed(shape) if x.data is None else holding(x.data[tuple(picks)])


def pad(step: NodeFacts) -> RowFact:
    x = step[0]
    pads = step.setting("pads") or list(_elements(step[1]))
    axes = step.numbers(3) or range(x.rank)
    changed = within_rows(
        x, (axis for n, axis in enumerate(axes) if any(p != 0 for p in pads[n :: len(axes)]))
    )
    return x.computed(None if axis in changed else size for axis, size in enumerate(x.shape))


def resize(step: NodeFacts) -> RowFact:
    x, sizes = step[0], step.optional(3)
    axes = [counted(axis, x.rank) for axis in step.setting("axes", range(x.rank))]
    if sizes is not None and sizes.shape != (0,):
        kept = [axis for axis, size in zip(axes, _elements(sizes), strict=True) if size == x.shape[axis]]
        if any(
            size.has(BATCH) and axis not in kept for axis, size in zip(axes, _elements(sizes), strict=True)
        ):
            raise Refusal(ACROSS)
    else:
        scales = step[1 if step.opset < 11 else 2].floats
        kept = [] if scales is None else [axis for axis, by in zip(axes, scales, strict=True) if by == 1]
    # These settings move even an axis whose size stays. Interpolation spares only the first of an image's.
    moves_all = (
        step.setting("coordinate_transformation_mode", b"").startswith(b"tf_")
        or step.setting("keep_aspect_ratio_policy", b"stretch") != b"stretch"
    )
    if step.setting("mode", b"nearest") != b"nearest":
        within_rows(x, range(1 if x.rank > 3 else 0, x.rank))
    changed = within_rows(x, (axis for axis in axes if moves_all or axis not in kept))
    return x.computed(None if axis in changed else size for axis, size in enumerate(x.shape))


def gather(step: NodeFacts) -> RowFact:
    x, indices, axis = step[0], step[1], step.axis()
    if x.data is not None and (numbers := indices.numbers) is not None:
        return holding(np.take(x.data, np.array(numbers, int).reshape(_elements(indices).shape), axis))
    if x.holds_row_numbers:
        raise Refusal("uses the rows' numbers as values")
    if x.axis == axis:
        width, index = ratio(x.shape[axis], BATCH), indices.index
        if not (index and x.outer == 1 and index.stride == width and (width - index.most).is_positive):
            raise Refusal(ACROSS)
    elif indices.holds_row_numbers:
        raise Refusal("uses the rows' numbers as values")
    source = indices if indices.has_rows else x
    return source.computed([*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]])


def gather_elements(step: NodeFacts) -> RowFact:
    x, indices = step[0], step[1]
    within_rows(x, [step.axis()])
    is_table = not x.has_rows and indices.axis in (None, step.axis())
    if not is_table and (x.axis, x.layout) != (indices.axis, indices.layout):
        raise Refusal(UNPAIRED)
    return indices.computed()
