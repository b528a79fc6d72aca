"""The three parts of a store key: the program, the hardware and the compiler."""

import functools
import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from placement.envs.hardware.topology import processor_name, visible_cpus
from placement.graphs.support.errors import InputError

FINGERPRINT = re.compile(r"[0-9a-f]{20}")
LARGEST_HASHED_CONSTANT = 256  # elements

# What JAX notes on a program's signature without changing the work: the names of its outputs, and whether
# the caller committed an input to the one device.
_NOTES = re.compile(r'jax\.result_info = "[^"]*"|sdy\.sharding = #sdy\.sharding<@empty_mesh, \[[^\]]*\]>')


class Target(NamedTuple):
    """Where a tuning result holds."""

    hardware: str
    compiler: str

    @property
    def platform(self) -> str:
        return self.hardware.partition(":")[0]


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def check_fingerprint(text: str) -> None:
    """One that was read from a file goes into file names, so it must not be a path."""
    if not FINGERPRINT.fullmatch(text):
        raise InputError(f"{text!r} is not a fingerprint")


def module_text(lowered: Any, largest_constant: int | None = None) -> str:
    """The program's StableHLO without its name, its source locations or the keys of its pytrees."""
    operation = lowered.compiler_ir("stablehlo").operation
    text: str = operation.get_asm(large_elements_limit=largest_constant)
    text = re.sub(r'^module @("[^"]*"|\S+)', "module @program", text, count=1)
    text = re.sub(r"func\.func public @main\(.*", lambda line: _without_notes(line[0]), text, count=1)
    if text.count("@empty_mesh") == 1:
        text = re.sub(r" *sdy\.mesh @empty_mesh.*\n", "", text, count=1)
    return text


def _without_notes(signature: str) -> str:
    bare = _NOTES.sub("", signature)
    return re.sub(r"(?<=\{)(, )+|, (?=[,}])", "", bare).replace(" {}", "")


def fingerprint(lowered: Any, compiler_options: Mapping[str, Any]) -> str:
    """The same in every process. Large constants count by shape alone, so new weights keep their entry."""
    return digest(module_text(lowered, LARGEST_HASHED_CONSTANT), dict(compiler_options))


@functools.cache
def target_of(device: Any) -> Target:
    import jax
    import jaxlib

    compiler = f"jaxlib {jaxlib.__version__}"
    if device.platform == "cpu":  # however many devices JAX shows, they share these cores
        return Target(f"cpu: {_processor()}", compiler)
    chips = f"{len(device.client.devices())} x {device.device_kind} on {jax.process_count()} hosts"
    plugin = " ".join(device.client.platform_version.split())
    return Target(f"{device.platform}: {chips}; {_processor()}", f"{compiler}, {plugin}")


def _processor() -> str:
    """Stores are keyed by this text, so it must not change."""
    threads = (psutil.cpu_count() or 1) // (psutil.cpu_count(logical=False) or 1)
    nodes = len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))) or 1
    return f"{processor_name()}, cores={len(visible_cpus())}, threads-per-core={threads}, numa-nodes={nodes}"
