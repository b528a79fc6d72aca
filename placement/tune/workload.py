"""What gets tuned: a captured program, with its example's values where the user gave some."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from placement.envs.hardware.accelerators import jax_platform
from placement.graphs.support.errors import InputError, PlacementError, import_extra
from placement.graphs.support.files import naming
from placement.tune.jobs import internals
from placement.tune.jobs.program import SIZES_NEED_DATA, Capture, RecordedProgram, Tunable
from placement.tune.jobs.stablehlo import numpy_type
from placement.tune.jobs.store import CompilerSettings, FlagValue


@dataclass(frozen=True)
class TuningWorkload:
    capture: Capture
    example: tuple[bytes, ...] | None = None

    @property
    def program(self) -> RecordedProgram:
        return self.capture.program

    def source(self, settings: CompilerSettings) -> tuple[bytes, dict[str, FlagValue]]:
        """The module to compile for these settings, and all of its flags."""
        variant = self.program.variant(settings.sizes)
        if variant is None:
            cause = f"; {SIZES_NEED_DATA}" if self.program.has_stand_ins else ""
            raise InputError(f"{self.program.name} was not recorded with the sizes {settings.sizes}{cause}")
        return self.capture.modules[variant.fingerprint], {**settings.flags, **self.program.compiler_options}


def _tunable(function: Any) -> Tunable:
    """`function` is plain, or comes from `placement.jit` or `jax.jit`."""
    if isinstance(tunable := getattr(function, "tunable", None), Tunable):
        return tunable
    plain, keywords = internals.unwrapped(function)
    return Tunable(plain, {}, keywords)


def platform_of(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> str:
    """Where this call would run. Arguments that are committed to the CPU keep it there."""
    device = internals.first_device(_tunable(function).jitted().lower(*args, **kwargs))
    default = jax_platform()
    return default if device in import_extra("jax", "jax").local_devices() else str(device.platform)


def capture_call(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> TuningWorkload:
    jax, tunable = import_extra("jax", "jax"), _tunable(function)
    try:
        capture = tunable.capture(args, kwargs)
    except PlacementError:
        raise
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        raise InputError(f"JAX cannot trace {tunable.name}: {type(error).__name__}: {cause}") from error
    leaves = internals.read_leaves(tunable.jitted(), args, kwargs)
    inputs = capture.program.inputs
    if len(leaves) != len(inputs) or any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in leaves):
        return TuningWorkload(capture)
    example = []
    for leaf, kind in zip(leaves, inputs, strict=True):
        is_key = isinstance(leaf, jax.Array) and jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        values = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
        example.append(values.astype(numpy_type(kind.dtype)).tobytes())
    return TuningWorkload(capture, tuple(example))


def capture_model(model: str, dims: Mapping[str, int]) -> TuningWorkload:
    from placement.graphs.formats.traced.sources import is_torch, load_example

    example = load_example(model, dims)
    with naming(model):
        if is_torch(*example):
            raise InputError("it is a PyTorch model, and the tuner takes JAX programs")
        return capture_call(*example)
