"""What the drivers say about this machine's accelerators."""

import ctypes
import re
import sys
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TypeVar

from placement.graphs.support.errors import PlacementError, import_extra

Item = TypeVar("Item")

CUDA_DRIVER = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"


class Gpu(NamedTuple):
    description: str  # its model and driver
    memory: int


@cache
def cuda_gpus() -> tuple[Gpu, ...]:
    """In CUDA's order and within CUDA_VISIBLE_DEVICES, which nvidia-smi ignores. It takes no memory."""
    try:
        cuda = ctypes.CDLL(CUDA_DRIVER)
    except OSError:
        return ()
    count, version = ctypes.c_int(), ctypes.c_int()
    if cuda.cuInit(0) or cuda.cuDeviceGetCount(ctypes.byref(count)):
        return ()
    cuda.cuDriverGetVersion(ctypes.byref(version))
    driver = f"driver for CUDA {version.value // 1000}.{version.value % 1000 // 10}"
    gpus = []
    for number in range(count.value):
        handle, name, memory = ctypes.c_int(), ctypes.create_string_buffer(256), ctypes.c_size_t()
        cuda.cuDeviceGet(ctypes.byref(handle), number)
        cuda.cuDeviceGetName(name, len(name), handle)
        cuda.cuDeviceTotalMem_v2(ctypes.byref(memory), handle)
        gpus.append(Gpu(f"{name.value.decode(errors='replace')}, {driver}", memory.value))
    return tuple(gpus)


def numbered(devices: Sequence[Item], number: str) -> Item | None:
    """The one that the number in a target names. A target without one means the first."""
    number = number or "0"
    return devices[int(number)] if number.isdecimal() and int(number) < len(devices) else None


def jax_platform() -> str:
    """JAX's default platform, which this process then holds.

    JAX falls back to the CPU when another process has the TPU. Here that is an error.
    """
    jax = import_extra("jax", "jax")
    try:
        platform = str(jax.default_backend())
    except RuntimeError as error:
        raise PlacementError(f"JAX cannot start: {error}") from None
    if platform == "cpu":
        try:
            jax.local_devices(backend="tpu")
        except RuntimeError as error:
            if re.search("in use|busy|lockfile", str(error)):
                raise PlacementError(
                    f"another process holds the TPU; end it, or set JAX_PLATFORMS=cpu to use the CPU. {error}"
                ) from None
    return platform
