"""Compiling and running portable StableHLO. Workers call this, so that a compiler's crash stays there."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from placement.envs.hardware.accelerators import jax_platform
from placement.graphs.support.errors import InputError, import_extra
from placement.tune.jobs.identity import Target, target_of
from placement.tune.jobs.store import FlagValue

SMALLEST_PROGRAM = "func.func @main(%x: tensor<f32>) -> tensor<f32> { return %x : tensor<f32> }"


def _jax() -> Any:
    return import_extra("jax", "jax")


def find_target(platform: str | None) -> Target:
    try:
        return target_of(_jax().local_devices(backend=platform or jax_platform())[0])
    except RuntimeError as error:
        raise InputError(f"JAX finds no {platform} device: {error}") from None


@functools.cache
def _device(target: Target) -> Any:
    if (found := find_target(target.platform)) != target:
        raise InputError(
            f"the workers differ: one has {' with '.join(target)}, another {' with '.join(found)}; "
            "choose equal nodes with --ray-resource"
        )
    return _jax().local_devices(backend=target.platform)[0]


def _build(target: Target, module: bytes | str, flags: Mapping[str, FlagValue]) -> Any:
    device = _device(target)
    from jax.extend.backend import get_compile_options

    overrides: dict[str, Any] = dict(flags)
    options = get_compile_options(1, 1, env_options_overrides=overrides, backend=device.client)
    return device.client.compile_and_load(module, [device], options)


def check_flag(target: Target, name: str, value: FlagValue) -> None:
    """Raises if the installed compiler lacks the flag or refuses the value."""
    _build(target, SMALLEST_PROGRAM, {name: value})


def compile_module(target: Target, module: bytes, flags: Mapping[str, FlagValue]) -> bytes:
    """Native code. It passes between our own workers and is never stored."""
    return bytes(_build(target, module, flags).serialize())


def put(target: Target, values: Sequence[np.ndarray]) -> list[Any]:
    with _jax().enable_x64(True):  # the program has chosen its types already
        return [_jax().device_put(value, _device(target), may_alias=False) for value in values]


def load(
    target: Target, executable: bytes, inputs: Sequence[Any], donated: Sequence[bool]
) -> Callable[[], list[Any]]:
    """One whole run of the program. An input that it uses up is copied first."""
    device = _device(target)
    loaded = device.client.deserialize_executable(executable, [device], None)

    def run() -> list[Any]:
        given = inputs
        if any(donated):
            with _jax().enable_x64(True):
                given = [x.copy() if used_up else x for x, used_up in zip(inputs, donated, strict=True)]
        shards = loaded.execute_sharded(given).disassemble_into_single_device_arrays()
        return [output.block_until_ready() for (output,) in shards]

    return run
