"""Models that are programs: `file.py:function`, the JAX zoo, and files of `torch.export.save`."""

import hashlib
import importlib.util
import inspect
import os
import random
import re
import sys
import traceback
import zipfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from placement.graphs.formats.dims import Sizes, check_sizes, ranges_in, top_of
from placement.graphs.formats.traced.jax_devices import offer_cpu_devices
from placement.graphs.formats.traced.program import TracedProgram
from placement.graphs.formats.traced.ranges import Ranges, Shapes, likely_ranges, measured_ranges, resized
from placement.graphs.formats.traced.signature import Signature
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InputError, PlacementError, import_extra, some, unknown
from placement.graphs.support.files import PathLike, naming
from placement.graphs.zoo import jax_models

_SCRIPT = re.compile(r"(?P<file>.+\.py)(:(?P<function>[^:/\\]*))?", re.IGNORECASE | re.DOTALL)
_FORMS = "return (model, example_args), such as (function, (params, x)) or (module, (x,))"


class Example(NamedTuple):
    """A JAX function or a PyTorch module, and a call of it."""

    model: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def is_program(model: PathLike) -> bool:
    """Whether `load_program` is the reader for it."""
    name = os.fspath(model)
    return name.startswith("zoo:jax-") or bool(_SCRIPT.fullmatch(name)) or _is_pt2(name)


def load_program(model: PathLike, *, dims: Sizes | None = None, default_dims: Sizes | None = None) -> Graph:
    """`dims` must all be dimensions of the model; of `default_dims`, only those that it has are used."""
    spec, given, defaults = os.fspath(model), check_sizes(dims or {}), check_sizes(default_dims or {})
    with naming(spec):
        if _is_pt2(spec):
            name, origin = Path(spec).stem, os.path.abspath(spec)
            make, sizes, notes = _pt2_maker(spec, given, defaults)
        else:
            offer_cpu_devices()  # now, since the user's file may start JAX
            build, name, origin = _find_builder(spec)
            make, sizes, notes = partial(_build, build, origin=origin), _sizes(build, given, defaults), ()
        top = top_of(sizes)
        example = make(top)

        def shapes_for(point: Mapping[str, int]) -> Shapes:
            return _shapes(_inputs(example if top | dict(point) == top else make(top | dict(point)))[1])

        bounds = ranges_in(sizes)
        graph = _traced(example, name, measured_ranges(bounds, shapes_for) if bounds else None)
    graph.source = replace(graph.source, origin=origin, dims=sizes, notes=(*notes, *graph.source.notes))
    return graph


def _pt2_maker(
    path: str, dims: Sizes, defaults: Sizes
) -> tuple[Callable[[Mapping[str, int]], Example], Sizes, tuple[str, ...]]:
    from placement.graphs.formats.traced.pt2 import example_for, read_pt2

    exported = read_pt2(path)
    _, found, notes = example_for(exported, top_of(dims), top_of(defaults))
    bounds = {name: ends for name, ends in ranges_in({**defaults, **dims}).items() if name in found}
    # Axes of several inputs may be one symbol, and those follow the one that has the range.
    lowest = example_for(exported, {name: low for name, (low, _) in bounds.items()}, found)[1]
    sizes = {name: size for name, size in found.items() if lowest[name] == size} | bounds
    return lambda point: Example(exported, *example_for(exported, point, {})[0]), sizes, notes


def load_example(model: PathLike, dims: Sizes | None = None) -> Example:
    """The model and example arguments that `file.py:function` or `zoo:jax-NAME` names."""
    spec = os.fspath(model)
    with naming(spec):
        build, _, origin = _find_builder(spec)
        return _build(build, top_of(_sizes(build, dims or {}, {})), origin)


def trace(
    model: Any,
    args: tuple[Any, ...],
    kwargs: Mapping[str, Any],
    name: str | None = None,
    dims: Sizes | None = None,
) -> Graph:
    """The graph of one call of a JAX function, a PyTorch module or an exported program.

    `dims` gives ranges or other sizes to axes of the call's arrays.
    """
    example = Example(model, args, dict(kwargs))
    name = name or getattr(model, "__name__", type(model).__name__)
    if not (sizes := check_sizes(dims or {})):
        return _traced(example, name, None)
    signature, arrays = _inputs(example)
    failures = []
    for ranges in likely_ranges(
        {k: v if isinstance(v, tuple) else (v, v) for k, v in sizes.items()}, _shapes(arrays)
    ):
        call = signature.call({x: resized(arrays[x], shape) for x, shape in ranges.shapes_at({}).items()})
        try:
            graph = _traced(Example(model, *call), name, ranges)
        except InputError as error:
            failures.append(error)
            continue
        if any("." not in dim for dim in sizes):
            read = ", ".join(f"{x}[{', '.join(map(str, axes))}]" for x, axes in ranges.axes.items())
            remark = f"the inputs are read as {read}; for other axes, name a dimension INPUT.AXIS"
            graph.source = replace(graph.source, notes=(*graph.source.notes, remark))
        return graph
    raise failures[0] if failures else InputError(f"cannot tell apart {some(sizes)}; name each INPUT.AXIS")


def _framework(example: Example) -> tuple[Callable[..., TracedProgram], Callable[..., Any]]:
    """What traces it, and what lists its inputs."""
    if is_torch(*example):
        from placement.graphs.formats.traced.from_torch import torch_inputs, trace_torch

        return trace_torch, torch_inputs
    if not callable(example.model):
        raise InputError(
            f"a model is a JAX function or a torch.nn.Module, not {type(example.model).__name__}"
        )
    offer_cpu_devices()
    import_extra("jax", "jax")
    from placement.graphs.formats.traced.from_jax import jax_inputs, trace_jax

    return trace_jax, jax_inputs


def _inputs(example: Example) -> tuple[Signature, dict[str, Any]]:
    return _framework(example)[1](*example)


def _shapes(arrays: Mapping[str, Any]) -> Shapes:
    return {name: tuple(array.shape) for name, array in arrays.items()}


def _traced(example: Example, name: str, ranges: Ranges | None) -> Graph:
    with redirect_stdout(sys.stderr):  # a model's own printing must not spoil a command's result
        program = _framework(example)[0](*example, ranges)
        if ranges is not None and not program.covers(bottom := ranges.shapes_at(ranges.bottom)):
            program.traced_for(bottom)  # refuses a model that cannot take the whole range
    return program.to_graph(name)


def is_torch(model: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> bool:
    """A plain function counts as PyTorch when it is given tensors."""
    if (torch := sys.modules.get("torch")) is None:
        return False
    return isinstance(model, torch.nn.Module | torch.export.ExportedProgram) or any(
        isinstance(leaf, torch.Tensor) for leaf in torch.utils._pytree.tree_leaves((args, dict(kwargs)))
    )


def _is_pt2(path: str) -> bool:
    if not os.path.isfile(path):
        return False
    try:
        with zipfile.ZipFile(path) as archive:
            names = {name.rpartition("/")[2] for name in archive.namelist()}
    except (OSError, ValueError, NotImplementedError, zipfile.BadZipFile):
        return path.lower().endswith(".pt2")  # its reader says best what is wrong with it
    return bool(names & {"archive_format", "serialized_exported_program.json"})


def _find_builder(spec: str) -> tuple[Callable[..., Any], str, str]:
    """The function, the model's name, and a spelling of `spec` that holds in any folder."""
    if spec.startswith("zoo:"):
        name = spec.removeprefix("zoo:")
        if name not in jax_models.MODELS:
            raise InputError(unknown("JAX zoo model", name, jax_models.MODELS))
        return jax_models.MODELS[name], name, spec
    if not (match := _SCRIPT.fullmatch(spec)):
        raise InputError("expected file.py:function or zoo:jax-NAME")
    path, wanted = Path(match["file"]).absolute(), match["function"]
    if not wanted:
        raise InputError(f"name a function, as in {match['file']}:build; it must {_FORMS}")
    members = vars(_import_file(path))
    if not callable(members.get(wanted)):
        own = [k for k, v in members.items() if getattr(v, "__module__", None) == members["__name__"]]
        raise InputError(unknown("function", wanted, own) if own else f"it defines no function {wanted!r}")
    return members[wanted], wanted, f"{path}:{wanted}"


def _import_file(path: Path) -> Any:
    """As Python runs a script, with its folder on the path, but not as `__main__`."""
    import cloudpickle

    code = path.read_bytes()
    name = "placement_model_" + hashlib.sha256(os.fsencode(path) + code).hexdigest()[:12]
    if name in sys.modules:
        return sys.modules[name]
    spec = importlib.util.spec_from_loader(name, None, origin=str(path))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    module.__file__ = str(path)
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that its neighbours hide none of our own imports
    try:
        with _users_code(str(path)):
            exec(compile(code, path, "exec"), vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    cloudpickle.register_pickle_by_value(module)  # a worker cannot import it by this name
    return module


@contextmanager
def _users_code(file: str) -> Iterator[None]:
    """Report a failure by the last line of the user's file that it passed through."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except PlacementError:
        raise
    except (Exception, SystemExit) as error:
        if isinstance(error, ModuleNotFoundError) and str(error.name).partition(".")[0] in ("jax", "jaxlib"):
            import_extra("jax", "jax")
        lines = [f.lineno for f in traceback.extract_tb(error.__traceback__) if f.filename == file]
        where = f"line {lines[-1]}: " if lines else ""
        raise InputError(f"{where}{type(error).__name__}: {error}") from error


@contextmanager
def _seeded() -> Iterator[None]:
    """Random weights must come out the same when a worker builds the model again."""
    with ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(0)
        np.random.seed(0)
        if torch := sys.modules.get("torch"):
            restore.callback(torch.set_rng_state, torch.get_rng_state())
            torch.default_generator.manual_seed(0)
        yield


def _sizes(build: Callable[..., Any], dims: Sizes, defaults: Sizes) -> Sizes:
    """A builder's parameters are the model's symbolic dimensions."""
    try:
        parameters = list(inspect.signature(build).parameters.values())
    except (TypeError, ValueError):
        parameters = []
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    for name in dims:
        if name not in named:
            raise InputError(unknown("dimension", name, named) if named else f"it has no dimension {name!r}")
    sizes = {name: size for name, size in {**defaults, **dims}.items() if name in named}
    if missing := [name for name, p in named.items() if p.default is p.empty and name not in sizes]:
        raise InputError(
            f"the function needs {some(missing)}; give each size with --dim NAME=N. "
            f"If it is the model itself, name a function that builds it: that must {_FORMS}"
        )
    return sizes


def _build(build: Callable[..., Any], sizes: Mapping[str, int], origin: str) -> Example:
    with _users_code(origin.rpartition(":")[0]), _seeded():
        built = build(**sizes)
    if type(built).__name__ == "ExportedProgram":
        return Example(built, (), {})
    if not isinstance(built, tuple | list) or len(built) < 2 or not callable(built[0]):
        raise InputError(f"the function returned {type(built).__name__}; it must {_FORMS}")
    model, *rest = built
    kinds = [dict if isinstance(x, Mapping) else tuple if type(x) is list else type(x) for x in rest]
    if kinds == [tuple]:
        return Example(model, tuple(rest[0]), {})
    if kinds == [dict]:
        return Example(model, (), dict(rest[0]))
    if kinds == [tuple, dict]:
        return Example(model, tuple(rest[0]), dict(rest[1]))
    return Example(model, tuple(rest), {})
