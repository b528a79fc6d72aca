"""Checking a request's names, types and shapes."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from .errors import RefusedError, RunError, listed
from .stage import Bounds, Entry, Values


def numpy_dtype(name: str) -> np.dtype:
    if name.startswith(("bfloat", "float8", "float4", "int4", "uint4", "int2", "uint2")):
        import ml_dtypes  # noqa: F401 (teaches NumPy these names)
    try:
        return np.dtype(name)
    except TypeError:
        raise RunError(f"the model takes or gives the type {name!r}, which NumPy lacks") from None


class Inputs:
    """Checks a request, and gives its inputs as contiguous arrays of the model's types."""

    def __init__(self, manifest: Entry) -> None:
        entries = {**manifest["inputs"], **manifest.get("optional_inputs", {})}
        self._dims: Mapping[str, Bounds] = manifest.get("dims", {})
        self._any_size = manifest.get("any_size", False)
        self._ranged = [name for name, (low, high) in self._dims.items() if low < high]
        self._wanted = {name: tuple(x.get("axes") or x["shape"] or ()) for name, x in entries.items()}
        # A sequence or a map has no shape, and is passed on as it is.
        self._dtypes = [
            (name, numpy_dtype(x["dtype"])) for name, x in entries.items() if x["shape"] is not None
        ]
        self._defaults = {
            name: np.array(entry["default"], numpy_dtype(entry["dtype"])).reshape(entry["shape"])
            for name, entry in manifest.get("optional_inputs", {}).items()
        }

    def arrays(self, given: Mapping[str, Any]) -> tuple[Values, tuple]:
        """The arrays, and their shapes, which `sizes` checks."""
        values, shapes = {**self._defaults, **given}, []
        if values.keys() != self._wanted.keys():
            if extra := [name for name in given if name not in self._wanted]:
                raise RefusedError(f"the model has no inputs {listed(extra)}; it has {listed(self._wanted)}")
            missing = [name for name in self._wanted if name not in values]
            raise RefusedError(f"the inputs {listed(missing)} are missing; given are {listed(given)}")
        for name, dtype in self._dtypes:
            array = values[name]
            if not (type(array) is np.ndarray and array.dtype is dtype and array.flags.carray):
                array = values[name] = _converted(name, np.asarray(array), dtype)
            shapes.append(array.shape)
        return values, tuple(shapes)

    def sizes(self, shapes: tuple) -> dict[str, int]:
        """Of each named dimension."""
        sizes: dict[str, int] = {}
        for (name, _), shape in zip(self._dtypes, shapes, strict=True):
            self._read_sizes(name, shape, self._wanted[name], sizes)
        return sizes

    def work(self, sizes: Mapping[str, int]) -> int:
        return math.prod(max(1, sizes.get(name, 1)) for name in self._ranged)

    def _read_sizes(self, name: str, shape: tuple[int, ...], axes: tuple, sizes: dict[str, int]) -> None:
        if len(shape) != len(axes):
            raise self._refusal(name, shape, "")
        for axis, size in zip(axes, shape, strict=True):
            if type(axis) is not str:
                if size != axis:
                    raise self._refusal(name, shape, "")
            elif sizes.setdefault(axis, size) != size:
                if not self._any_size:
                    raise self._refusal(name, shape, f": {axis} is {size} here and {sizes[axis]} elsewhere")
                sizes[axis] = -1  # a file may give one name to sizes that differ; -1 is in no range
            elif not self._any_size and (ends := self._dims.get(axis)) and not ends[0] <= size <= ends[1]:
                raise self._refusal(name, shape, f": {axis} is {size}")

    def _refusal(self, name: str, shape: tuple[int, ...], detail: str) -> RefusedError:
        wanted = ", ".join(map(str, self._wanted[name]))
        message = f"input {name!r} has the shape {list(shape)}, not [{wanted}]{detail}"
        if self._dims and not self._any_size:
            dims = (f"{dim}={a}" if a == b else f"{dim}={a}:{b}" for dim, (a, b) in self._dims.items())
            message += f"; the plan is for {', '.join(dims)}. Place it again with a wider --dim NAME=LOW:HIGH"
        return RefusedError(message)


def _converted(name: str, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    if array.dtype == dtype:
        return np.require(array, None, ["C", "A", "W"])
    whole = array.dtype.kind in "iub" and dtype.kind in "iub"
    narrowed = array.dtype.kind == "f" and dtype.name.startswith(("float", "bfloat"))
    if array.size and not (whole or narrowed or np.can_cast(array.dtype, dtype, "same_kind")):
        raise RefusedError(f"input {name!r} holds {array.dtype}, and the model needs {dtype}")
    converted = np.require(array, dtype, ["C", "A", "W"])
    if whole and not np.array_equal(converted, array):
        raise RefusedError(f"input {name!r} has values that do not fit the model's {dtype}")
    return converted
