"""Where runtimes keep what they compiled for an accelerator, which can take minutes to make again."""

import os
from contextlib import suppress
from dataclasses import replace

from placement.envs.problem.cluster import Device
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import cache_folder

MAX_BYTES = 4e9  # each compiled stage holds its weights, and no runtime removes one


def with_compile_cache(device: Device, path_option: str, **switches: object) -> Device:
    """The device with the option that names the cache. The user's own wins, and no cache is no error."""
    if path_option.lower() in map(str.lower, device.options):
        return device
    try:
        folder = cache_folder("accelerators")
    except InputError:
        return device
    if not os.access(folder, os.W_OK):
        return device
    with suppress(OSError):  # another process may be doing the same
        kept = 0
        for file in sorted(os.scandir(folder), key=lambda file: -file.stat().st_mtime):
            kept += file.stat().st_size
            if kept > MAX_BYTES:
                os.unlink(file)
    return replace(device, options={path_option: str(folder), **switches, **device.options})
