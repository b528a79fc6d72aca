"""What holds of one value for every input, and for every size in the ranges.

Sizes are formulas in the inputs' dimensions, so two that are equal only by chance are never confused.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import sympy

from placement.graphs.formats.onnx.values import Value

Size: TypeAlias = sympy.Expr
BATCH = sympy.Dummy("batch", integer=True, positive=True)
ZERO, ONE = sympy.S.Zero, sympy.S.One


class Refusal(Exception):
    """Its text says what an op does that rules shards out."""


class Index(NamedTuple):
    """Whole numbers that lie, in row `r`, from `r * stride` to `r * stride + most`."""

    stride: Size
    most: Size


@dataclass(frozen=True, eq=False)
class RowFact:
    """If a size has BATCH in it, each part of the value belongs to one row, and depends on no other."""

    sizes: tuple[Size, ...] | None  # None if the rank is not known
    outer: Size = ONE  # where axes were merged, the product of those that came before the batch
    data: np.ndarray | None = None  # a formula for each element, in a short list of whole numbers
    index: Index | None = None
    floats: np.ndarray | None = None  # the elements of a short constant

    @property
    def shape(self) -> tuple[Size, ...]:
        if self.sizes is None:
            raise Refusal("reads a value of unknown rank")
        return self.sizes

    @property
    def rank(self) -> int:
        return len(self.shape)

    @cached_property
    def axis(self) -> int | None:
        """Along which the rows lie."""
        axes = [axis for axis, size in enumerate(self.sizes or ()) if size.has(BATCH)]
        if len(axes) > 1:
            raise Refusal("puts the batch on two axes")
        return axes[0] if axes else None

    @property
    def has_rows(self) -> bool:
        return self.axis is not None

    @property
    def layout(self) -> tuple[Size, Size] | None:
        """Two axes pair each row with itself only if this is equal."""
        return None if self.axis is None else (self.shape[self.axis], self.outer)

    @cached_property
    def holds_batch_size(self) -> bool:
        return self.data is not None and any(element.has(BATCH) for element in self.data.flat)

    @property
    def holds_row_numbers(self) -> bool:
        return self.index is not None and self.index.stride != 0

    @property
    def numbers(self) -> list[int] | None:
        """The elements, if they are constant."""
        if self.data is None or not all(element.is_Integer for element in self.data.flat):
            return None
        return [int(element) for element in self.data.flat]

    def computed(self, shape: Iterable[Size | int | None] | None = None) -> "RowFact":
        """Other elements in the same rows."""
        return shaped(self.shape if shape is None else shape, self.outer)

    def moved(self, shape: Iterable[Size | int], outer: Size | None = None) -> "RowFact":
        """The same elements in the same order."""
        sizes = shaped(shape).shape
        is_fixed = all(size.is_Integer for size in sizes)
        data = self.data.reshape(tuple(map(int, sizes))) if self.data is not None and is_fixed else None
        return RowFact(sizes, self.outer if outer is None else outer, data, self.index)


class _Open(sympy.Dummy):
    """A size that does not follow the batch, and of which no more is known."""


def open_size() -> Size:
    return _Open(integer=True, nonnegative=True)


def is_open(size: Size) -> bool:
    return isinstance(size, _Open)


def shaped(shape: Iterable[Size | int | None], outer: Size = ONE) -> RowFact:
    """None stands for an open size."""
    return RowFact(tuple(open_size() if size is None else sympy.sympify(size) for size in shape), outer)


def holding(elements: Any) -> RowFact:
    data = np.array(np.frompyfunc(sympy.sympify, 1, 1)(np.array(elements, object)), object)
    return RowFact(shaped(data.shape).shape, data=data)


def from_value(value: Value) -> RowFact:
    """Sound only for a value that neither the batch nor a range reaches."""
    if value.data is not None and value.dtype in ("int64", "int32", "bool"):
        return holding(value.data.astype(np.int64))
    return RowFact(None if value.dims is None else shaped(value.dims).shape, floats=value.data)


@cache
def ratio(size: Size, divisor: Size) -> Size:
    return sympy.cancel(sympy.sympify(size) / divisor)


def is_whole(size: Size) -> bool:
    """Whether it is a whole number that is the same for every batch."""
    return bool(size.is_integer) and not size.has(BATCH)
