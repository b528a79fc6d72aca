"""How the shapes of a traced model's inputs follow its ranged dimensions."""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from placement.graphs.formats.dims import Axes, Range, top_of
from placement.graphs.support.errors import InputError, some

Shapes = Mapping[str, tuple[int, ...]]
MAX_GUESSES = 6


class Axis(NamedTuple):
    """A size that is `base` plus a multiple of each of some dimensions, as a mask's is `past + 1`."""

    base: int
    slopes: tuple[tuple[str, int], ...] = ()

    def at(self, sizes: Mapping[str, int]) -> int:
        return self.base + sum(slope * sizes[dim] for dim, slope in self.slopes)

    @property
    def label(self) -> int | str:
        terms = [dim if slope == 1 else f"{slope}*{dim}" for dim, slope in self.slopes]
        return "+".join(terms) + (f"{self.base:+}" if self.base else "") if terms else self.base


@dataclass(frozen=True)
class Ranges:
    bounds: Mapping[str, Range]
    inputs: Mapping[str, tuple[Axis, ...]]  # those whose shapes vary

    @property
    def axes(self) -> Axes:
        return {name: tuple(axis.label for axis in axes) for name, axes in self.inputs.items()}

    @property
    def bottom(self) -> dict[str, int]:
        return {dim: low for dim, (low, _) in self.bounds.items()}

    def shapes_at(self, sizes: Mapping[str, int]) -> Shapes:
        """A dimension that is left out is at its top."""
        point = top_of(self.bounds) | dict(sizes)
        return {name: tuple(axis.at(point) for axis in axes) for name, axes in self.inputs.items()}

    def sizes_of(self, shapes: Shapes) -> dict[str, int]:
        """Raises InputError unless the shapes are those of some point within the ranges."""
        sizes: dict[str, int] = {}
        for name, axes in self.inputs.items():
            for axis, size in zip(axes, shapes[name], strict=False):
                for dim, slope in axis.slopes if len(axis.slopes) == 1 else ():
                    low, high = self.bounds[dim]
                    if not low <= sizes.setdefault(dim, (size - axis.base) // slope) <= high:
                        raise self._refusal(name, shapes[name], f": {dim} is {sizes[dim]}")
        for name, wanted in self.shapes_at(sizes).items():
            if shapes[name] != wanted:
                raise self._refusal(name, shapes[name], f", which is {list(wanted)} here")
        return sizes

    def _refusal(self, name: str, shape: tuple[int, ...], detail: str) -> InputError:
        planned = ", ".join(f"{dim}={low}:{high}" for dim, (low, high) in self.bounds.items())
        wanted = ", ".join(map(str, self.axes[name]))
        return InputError(
            f"{name!r} has the shape {list(shape)}, not [{wanted}]{detail}; the plan is for {planned}"
        )


def measured_ranges(bounds: Mapping[str, Range], shapes_for: Callable[[Mapping[str, int]], Shapes]) -> Ranges:
    """For a model that can make its example at any sizes. Each dimension in turn is taken to its bottom."""
    point = top_of(bounds)
    top = shapes_for(point)
    slopes: dict[tuple[str, int], list[tuple[str, int]]] = {}
    for dim, (low, high) in bounds.items():
        lower, is_read = shapes_for(point | {dim: low}), False
        if {name: len(x) for name, x in lower.items()} != {name: len(x) for name, x in top.items()}:
            raise InputError(
                f"{dim!r} changes the number or the ranks of the inputs, so it cannot be a range"
            )
        for name, shape in top.items():
            for number, (large, small) in enumerate(zip(shape, lower[name], strict=True)):
                slope, rest = divmod(large - small, high - low)
                if rest:
                    raise InputError(f"axis {number} of {name!r} does not grow in step with {dim!r}")
                if slope:
                    slopes.setdefault((name, number), []).append((dim, slope))
                    is_read = True
        if not is_read:
            raise InputError(f"{dim!r} is not the size of any input, so it cannot be a range")
    alone = {found[0][0] for found in slopes.values() if len(found) == 1}
    if hidden := bounds.keys() - alone:
        raise InputError(
            f"no axis of an input follows only {some(sorted(hidden))}, so a call does not show it"
        )

    def axis(name: str, number: int) -> Axis:
        found = tuple(slopes.get((name, number), ()))
        return Axis(top[name][number] - Axis(0, found).at(point), found)

    varying = dict.fromkeys(name for name, _ in slopes)
    return Ranges(bounds, {name: tuple(axis(name, i) for i in range(len(top[name]))) for name in varying})


def likely_ranges(bounds: Mapping[str, Range], example: Shapes) -> Iterator[Ranges]:
    """For a model with one example, the readings of its dimensions' names from the likeliest on.

    INPUT.AXIS is that axis. Any other name stands for one axis of every input that has the same size there.
    """
    places = {f"{name}.{i}": (name, i) for name, shape in example.items() for i in range(len(shape))}
    options = []
    for dim in bounds:
        if dim in places:
            options.append([[places[dim]]])
            continue
        alike: dict[tuple[int, int], list[tuple[str, int]]] = {}
        for name, number in places.values():
            alike.setdefault((number, example[name][number]), []).append((name, number))
        first, (low, high) = 0 if "batch" in dim.lower() else 1, bounds[dim]
        likely = sorted(alike, key=lambda key: (not low <= key[1] <= high, key[0] != first))
        if "." in dim or not likely:
            raise InputError(f"cannot tell which axis {dim!r} is; name one of {some(places, 20)}")
        options.append([alike[key] for key in likely])
    apart = (x for x in itertools.product(*options) if len(set().union(*x)) == sum(map(len, x)))
    for reading in itertools.islice(apart, MAX_GUESSES):
        named = {
            place: Axis(0, ((dim, 1),)) for dim, its in zip(bounds, reading, strict=True) for place in its
        }
        varying = dict.fromkeys(name for name, _ in named)
        yield Ranges(
            bounds, {x: tuple(named.get((x, i), Axis(n)) for i, n in enumerate(example[x])) for x in varying}
        )


def resized(value: Any, shape: tuple[int, ...]) -> Any:
    """A NumPy, JAX or PyTorch array, cropped or repeated along each axis."""
    if hasattr(value, "update") and not hasattr(value, "__getitem__"):  # JAX's shape without values
        return value.update(shape=shape)
    if 0 in value.shape:
        return value.new_zeros(shape) if hasattr(value, "new_zeros") else np.zeros(shape, value.dtype)
    for axis, (old, new) in enumerate(zip(value.shape, shape, strict=True)):
        if old != new:
            value = value[(*[slice(None)] * axis, np.arange(new) % old)]
    return value
