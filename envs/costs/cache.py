"""Measurements kept between runs. One that is damaged or cannot be kept is simply taken again."""

import hashlib
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

from placement.envs.executors.backends import find_backend, is_accelerator, kind_of
from placement.envs.measure.machine import describe_machine
from placement.envs.problem.cluster import Device
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import cache_folder, read_json, write_atomically

VERSION = 2


def machine_of(devices: Iterable[Device]) -> dict[str, str]:
    return describe_machine(find_backend(d.backend).LIBRARY for d in devices if d.backend is not None)


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def cached(
    what: object, devices: Iterable[Device], measure: Callable[[], dict[str, Any]], refresh: bool = False
) -> dict[str, Any]:
    """The result of `measure` for these devices on this machine. One with an "error" is not kept."""
    devices = list(devices)
    kinds = [kind_of(device) for device in devices]
    # Two pairs of equal GPUs may be wired differently.
    slots = [device.target for device in devices if len(devices) > 1 and is_accelerator(device)]
    name = _digest([VERSION, what, kinds, slots, machine_of(devices)]) + ".json"
    if not refresh:
        with suppress(InputError):
            kept = read_json(cache_folder("profiles") / name)
            if kept.get("digest") == _digest(kept.get("result")):
                return dict(kept["result"])
    result = measure()
    if "error" not in result:
        with suppress(InputError):
            entry = {"version": VERSION, "digest": _digest(result), "result": result}
            write_atomically(cache_folder("profiles") / name, json.dumps(entry))
    return result
