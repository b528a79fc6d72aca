"""Inputs to run a model on."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np

from placement.envs.executors.runner.errors import RefusedError, RunError
from placement.envs.executors.runner.inputs import Inputs
from placement.graphs.formats.dims import top_of
from placement.graphs.graph import Graph, Tensor
from placement.graphs.support.errors import InputError, PlacementError
from placement.graphs.support.files import PathLike, naming


def is_array(tensor: Tensor) -> bool:
    """ONNX also has sequences, maps and optional values."""
    return not tensor.dtype.startswith(("sequence", "map", "optional"))


def numpy_type(tensor: Tensor) -> np.dtype:
    """For a sequence or an optional value, that of the arrays inside."""
    import ml_dtypes  # noqa: F401 (teaches NumPy the names of bfloat16 and the 8-bit floats)

    try:
        return np.dtype(tensor.dtype.rpartition("(")[2].rstrip(")"))
    except TypeError:
        raise PlacementError(f"{tensor.name!r} has the type {tensor.dtype!r}, which NumPy lacks") from None


def random_array(tensor: Tensor, rng: np.random.Generator) -> np.ndarray:
    """Normal floats. Integers are 0 or 1, which any table can look up; masks and lone integers are 1."""
    dtype, shape = numpy_type(tensor), (1,) if tensor.shape is None else tensor.shape
    if dtype.kind == "O":
        return np.full(shape, "1", dtype)
    if "mask" in tensor.name.lower() or (dtype.kind in "iub" and math.prod(shape) == 1):
        return np.ones(shape, dtype)
    return np.array(rng.integers(2, size=shape) if dtype.kind in "iub" else rng.standard_normal(shape), dtype)


def random_inputs(graph: Graph, seed: int = 0, sizes: Mapping[str, int] | None = None) -> dict[str, Any]:
    """`sizes` picks a point within the graph's ranges. A dimension that it leaves out is at its top."""
    rng = np.random.default_rng(seed)

    def make(tensor: Tensor) -> Any:
        if tensor.dtype.startswith("map"):
            return {}
        return [random_array(tensor, rng)] if "sequence" in tensor.dtype else random_array(tensor, rng)

    shapes = shapes_at(graph, sizes or {})
    tensors = (graph.tensors[name] for name in graph.inputs)
    return {t.name: make(replace(t, shape=shapes.get(t.name, t.shape))) for t in tensors}


def shapes_at(graph: Graph, sizes: Mapping[str, int]) -> dict[str, tuple[int, ...]]:
    """Of the inputs that have a ranged dimension."""
    point = top_of(graph.source.dims) | dict(sizes)
    axes = graph.source.axes
    return {name: tuple(point[x] if isinstance(x, str) else x for x in axes[name]) for name in axes}


def example_inputs(graph: Graph, seed: int = 0, sizes: Mapping[str, int] | None = None) -> dict[str, Any]:
    """At `sizes`, the user's own values if there are any, cropped or repeated. Otherwise random ones."""
    inputs = random_inputs(graph, seed, sizes)
    if sizes is not None:
        shapes = shapes_at(graph, sizes)
        for name, value in (graph.source.inputs or {}).items():
            if name not in shapes:
                inputs[name] = value
            elif (array := np.asarray(value)).size:
                turns = (np.arange(new) % old for new, old in zip(shapes[name], array.shape, strict=True))
                inputs[name] = array[np.ix_(*turns)]
    return inputs


def describe_ends(graph: Graph, any_size: bool = False) -> dict[str, Any]:
    """What the runner must know of a model's inputs and outputs, as the entries of an export's manifest."""
    source = graph.source
    declared = getattr(source.model, "declared", source.axes)
    named = {axis for axes in declared.values() for axis in axes}

    def entry(tensor: Tensor) -> dict[str, Any]:
        axes = declared.get(tensor.name, ())
        symbolic = {"axes": axes} if any(isinstance(axis, str) for axis in axes) else {}
        return {"shape": tensor.shape if is_array(tensor) else None, "dtype": tensor.dtype, **symbolic}

    kinds = {name: graph.tensors[name].dtype for name in graph.outputs}
    return {
        "inputs": {name: entry(graph.tensors[name]) for name in graph.inputs},
        "optional_inputs": {
            name: {"shape": value.shape, "dtype": value.dtype.name, "default": value.tolist()}
            for name, value in getattr(source.model, "defaults", {}).items()
        },
        "outputs": graph.outputs,
        "output_types": {name: kind for name, kind in kinds.items() if kind.startswith(("bfloat", "float8"))},
        "dims": {k: v if isinstance(v, tuple) else (v, v) for k, v in source.dims.items() if k in named},
        "any_size": any_size,
        "stateful": any(op.state_bytes for op in graph.ops),
    }


def our_error(error: RefusedError | RunError) -> PlacementError:
    """The runner imports nothing of ours, so it has errors of its own."""
    return (InputError if isinstance(error, RefusedError) else PlacementError)(str(error))


@contextmanager
def our_errors() -> Iterator[None]:
    try:
        yield
    except (RefusedError, RunError) as error:
        raise our_error(error) from error.__cause__


class InputChecker:
    """Gives a request's inputs as contiguous arrays of the graph's types, or refuses one by name."""

    def __init__(self, graph: Graph) -> None:
        self._inputs = Inputs(describe_ends(graph))

    def __call__(self, given: Mapping[str, Any]) -> dict[str, Any]:
        with our_errors():
            values, shapes = self._inputs.arrays(given)
            self._inputs.sizes(shapes)
        return {name: value for name, value in values.items() if name in given}


def flatten(values: Mapping[str, Any]) -> dict[str, np.ndarray]:
    """Plain arrays: the items of a sequence or map get names of their own."""
    flat: dict[str, np.ndarray] = {}
    for name, value in values.items():
        if isinstance(value, list | dict):
            items = value.items() if isinstance(value, dict) else enumerate(value)
            flat |= flatten({f"{name}[{key}]": item for key, item in items})
        elif value is not None:
            flat[name] = np.asarray(value)
    return flat


def load_inputs(path: PathLike, graph: Graph) -> dict[str, np.ndarray]:
    """Read an .npz file that holds an array for each of the graph's inputs, by name."""
    with naming(path), open(path, "rb") as file:
        if not zipfile.is_zipfile(file):
            raise InputError("not an .npz file; write one with numpy.savez(path, NAME=array, ...)")
        file.seek(0)
        try:
            with np.load(file, allow_pickle=False) as archive:
                given = {name: archive[name] for name in archive.files}
        except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
            raise InputError(f"cannot be read as plain arrays: {error}") from None
        return InputChecker(graph)(given)
