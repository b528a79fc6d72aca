"""The sizes, or ranges of sizes, that a user gives to a model's symbolic dimensions."""

import shlex
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from placement.graphs.support.errors import InputError, some, unknown

MAX_SIZE = 2**63 - 1

Range = tuple[int, int]  # both ends are included
Sizes = Mapping[str, int | Range]
Axes = Mapping[str, tuple[int | str, ...]]  # shapes of inputs, with the names of ranged dimensions


def check_sizes(sizes: Mapping[str, Any]) -> dict[str, int | Range]:
    """Plain whole numbers and pairs of them. A range of one size becomes that size."""
    checked: dict[str, int | Range] = {}
    for name, size in sizes.items():
        ends = size if isinstance(size, tuple | list) and len(size) == 2 else (size, size)
        if not all(isinstance(x, Integral) and type(x) is not bool and 0 <= int(x) <= MAX_SIZE for x in ends):
            raise InputError(
                f"dimension {name!r} must be a whole number of 0 or more, or a pair of them, not {size!r}"
            )
        low, high = map(int, ends)
        if low > high:
            raise InputError(f"the range of dimension {name!r} runs backwards, from {low} to {high}")
        checked[name] = low if low == high else (low, high)
    return checked


def ranges_in(sizes: Sizes) -> dict[str, Range]:
    return {name: size for name, size in sizes.items() if isinstance(size, tuple)}


def top_of(sizes: Sizes) -> dict[str, int]:
    return {name: size[1] if isinstance(size, tuple) else size for name, size in sizes.items()}


def dim_name(tensor: str, axis: int, name: str = "") -> str:
    """A dimension with no name of its own is called INPUT.AXIS."""
    return f"{tensor}.{axis}" if name in ("", "?", "None", "-1") else name


class Dims:
    """Hands out sizes, and remembers what was asked for so that one error can name all that are missing."""

    def __init__(self, given: Sizes | None = None, defaults: Sizes | None = None) -> None:
        self._given = check_sizes(given or {})
        self._sizes = check_sizes(defaults or {}) | self._given
        self.used: dict[str, int | Range] = {}

    def size(self, tensor: str, axis: int, name: str = "") -> int:
        """The size, or the top of the range. The answer is sound after `check`."""
        name = dim_name(tensor, axis, name)
        size = self.used.setdefault(name, self._sizes.get(name, 1))
        return size[1] if isinstance(size, tuple) else size

    def axes(self, declared: Axes) -> Axes:
        """Those of the inputs' shapes that have a ranged dimension, with sizes for their other ones."""
        ranges, top = ranges_in(self.used), top_of(self.used)
        return {
            name: tuple(top[x] if isinstance(x, str) and x not in ranges else x for x in shape)
            for name, shape in declared.items()
            if not ranges.keys().isdisjoint(shape)
        }

    def check(self) -> None:
        if missing := [name for name in self.used if name not in self._sizes]:
            flags = " ".join(f"--dim {shlex.quote(f'{name}=N')}" for name in missing[:20])
            raise InputError(
                f"the symbolic dimensions {some(missing, 20)} need sizes; add {flags} (or LOW:HIGH for N)"
            )
        if unused := [name for name in self._given if name not in self.used]:
            if self.used:
                raise InputError(unknown("dimension", unused[0], self.used))
            raise InputError(f"a size is given for {some(unused)}, but the model has no symbolic dimensions")
