"""A captured program: portable StableHLO and input shapes, enough to tune it without its source or data."""

import inspect
import itertools
import json
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import wraps
from pathlib import Path
from typing import Any

from placement.graphs.support.errors import InputError, import_extra
from placement.graphs.support.files import naming, write_atomically
from placement.tune.jobs.identity import check_fingerprint, fingerprint, module_text
from placement.tune.jobs.records import read_record
from placement.tune.jobs.stablehlo import portable, with_stand_ins
from placement.tune.jobs.store import FlagValue

VERSION = 1
MAX_VARIANTS = 256
SIZES_NEED_DATA = "sizes that change its constant arrays are kept only with keep_data or --keep-data"


@dataclass(frozen=True)
class Input:
    shape: tuple[int, ...]
    dtype: str  # as StableHLO spells it
    donated: bool


@dataclass(frozen=True)
class SizeVariant:
    """The program at one choice of its declared sizes. `sizes` leaves out those at their default."""

    sizes: dict[str, int]
    fingerprint: str

    def __post_init__(self) -> None:
        check_fingerprint(self.fingerprint)


@dataclass(frozen=True)
class RecordedProgram:
    name: str
    inputs: tuple[Input, ...]
    compiler_options: dict[str, FlagValue]  # the user's own, which the tuner leaves alone
    variants: tuple[SizeVariant, ...]  # the default first
    has_stand_ins: bool = False  # in place of its constant arrays

    @property
    def fingerprint(self) -> str:
        return self.variants[0].fingerprint

    def variant(self, sizes: Mapping[str, int]) -> SizeVariant | None:
        return next((variant for variant in self.variants if variant.sizes == sizes), None)


@dataclass(frozen=True)
class Capture:
    """A program with the StableHLO of each variant, by fingerprint."""

    program: RecordedProgram
    modules: dict[str, bytes]

    def save(self, folder: Path, keep_data: bool = False) -> RecordedProgram:
        """Returns what was written. Only with `keep_data` does that hold the program's constant arrays."""
        program, modules = self.program, self.modules
        if not (keep_data or program.has_stand_ins):
            modules = with_stand_ins(modules)
            variants = tuple(variant for variant in program.variants if variant.fingerprint in modules)
            program = replace(program, variants=variants, has_stand_ins=modules != self.modules)
        with naming(folder):
            (folder / "programs").mkdir(parents=True, exist_ok=True)
        for name, module in modules.items():
            write_atomically(folder / "programs" / f"{name}.stablehlo", module)
        document = {"version": VERSION, **asdict(program)}
        write_atomically(program_file(folder, program.fingerprint), json.dumps(document) + "\n")
        return program


def program_file(folder: Path, name: str) -> Path:
    return folder / "programs" / f"{name}.json"


def load_capture(folder: Path, name: str) -> Capture:
    path = program_file(folder, name)
    program = read_record(path, RecordedProgram, VERSION, "recorded program")
    if not program.variants or program.fingerprint != name:
        raise InputError(f"{path}: it describes another program")
    modules = {}
    for variant in program.variants:
        module = path.with_name(f"{variant.fingerprint}.stablehlo")
        with naming(module):
            modules[variant.fingerprint] = module.read_bytes()
    return Capture(program, modules)


class Tunable:
    """A function with its `jax.jit` keywords and its declared sizes."""

    def __init__(
        self, function: Callable[..., Any], sizes: Mapping[str, Sequence[int]], keywords: Mapping[str, Any]
    ) -> None:
        self.function = function
        self.name = str(getattr(function, "__name__", type(function).__name__))
        self.keywords = dict(keywords)
        self.compiler_options = dict(self.keywords.pop("compiler_options", None) or {})
        self.sizes = {name: self._others(name, values) for name, values in sizes.items()}
        count = math.prod(len(values) + 1 for values in self.sizes.values())
        if count > MAX_VARIANTS:
            raise InputError(f"the sizes of {self.name} make {count} variants; the limit is {MAX_VARIANTS}")
        self._sized: dict[tuple[tuple[str, int], ...], Callable[..., Any]] = {(): function}

    def _others(self, name: str, values: Sequence[int]) -> list[int]:
        """The declared values of a size, less the function's own default."""
        parameter = inspect.signature(self.function).parameters.get(name)
        if parameter is None or parameter.default is parameter.empty:
            raise InputError(f"{self.name} needs a parameter {name!r} with a default, to tune it as a size")
        if not isinstance(values, Sequence) or not all(type(value) is int for value in values):
            raise InputError(
                f"the size {name!r} of {self.name} needs a list of whole numbers, not {values!r}"
            )
        return sorted(set(values) - {parameter.default})

    def jitted(self, sizes: Mapping[str, int] | None = None, flags: Mapping[str, Any] | None = None) -> Any:
        chosen = tuple(sorted((sizes or {}).items()))
        if chosen not in self._sized:  # JAX caches traces by the function's identity

            @wraps(self.function)
            def sized(*args: Any, **kwargs: Any) -> Any:
                return self.function(*args, **{**dict(chosen), **kwargs})

            self._sized[chosen] = sized
        options = {**(flags or {}), **self.compiler_options}
        jax = import_extra("jax", "jax")
        return jax.jit(self._sized[chosen], compiler_options=options or None, **self.keywords)

    def capture(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Capture:
        default = self.jitted().lower(*args, **kwargs)
        text = module_text(default)
        if "mhlo.num_partitions = 1 " not in text[:500]:
            raise InputError(f"{self.name} is sharded over several devices, and the tuner times one")
        if re.search(r"custom_call @\S*python_\w*callback", text):
            raise InputError(f"{self.name} calls back into Python, so it cannot run without its job")
        inputs = _inputs(default)
        variants = [SizeVariant({}, fingerprint(default, self.compiler_options))]
        modules = {variants[0].fingerprint: portable(text)}
        for sizes in self._other_sizes():
            try:
                lowered = self.jitted(sizes).lower(*args, **kwargs)
            except Exception:  # a size that does not suit these shapes is no candidate
                continue
            name = fingerprint(lowered, self.compiler_options)
            if name not in modules and _inputs(lowered) == inputs:
                variants.append(SizeVariant(sizes, name))
                modules[name] = portable(module_text(lowered))
        return Capture(RecordedProgram(self.name, inputs, self.compiler_options, tuple(variants)), modules)

    def _other_sizes(self) -> list[dict[str, int]]:
        choices = itertools.product(*([None, *values] for values in self.sizes.values()))
        return [
            {name: value for name, value in zip(self.sizes, choice, strict=True) if value is not None}
            for choice in list(choices)[1:]
        ]


def _inputs(lowered: Any) -> tuple[Input, ...]:
    from jaxlib.mlir import ir

    main: Any = ir.SymbolTable(lowered.compiler_ir("stablehlo").operation)["main"]
    inputs = []
    for position, kind in enumerate(main.type.inputs):
        if not isinstance(kind, ir.RankedTensorType):
            raise InputError("a program with ordered side effects cannot be tuned")
        notes = str(main.attributes["arg_attrs"][position]) if "arg_attrs" in main.attributes else ""
        donated = "tf.aliasing_output" in notes or "jax.buffer_donor" in notes
        inputs.append(Input(tuple(kind.shape), str(kind.element_type), donated))
    return tuple(inputs)
