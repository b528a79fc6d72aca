"""Devices, the links between them, and the rules on what may run where."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from placement.graphs.errors import InputError, some, unknown

MAX_DEVICES = 256
TRANSFERS = ("links", "host")
EXECUTIONS = ("concurrent", "sequential")


@dataclass(frozen=True)
class Device:
    """A real device if it has a `backend`; otherwise a described one. Units are seconds and bytes."""

    name: str
    speed: float = 1.0  # recorded op times are divided by it
    memory: float | None = None
    reserve: float = 0.0  # memory kept for the runtime
    launch: float | None = None  # a stage's fixed cost; None is 0, or measured on a real device
    backend: str | None = None
    target: str | None = None
    cores: tuple[int, ...] = ()
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)  # settings for the backend
    flop_rate: float | None = None
    memory_bandwidth: float | None = None
    unsupported: tuple[str, ...] = ()  # op types, or patterns of them
    max_stages: int | None = None
    parallel: bool = False  # runs any number of stages at once

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise InputError("a device needs a name")
        for key in ("speed", "flop_rate", "memory_bandwidth", "max_stages"):
            value = getattr(self, key)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"device {self.name!r}: {key} must be above 0, not {value}")
        for key in ("memory", "reserve", "launch"):
            if not (getattr(self, key) or 0) >= 0:
                raise InputError(f"device {self.name!r}: {key} must be 0 or more")
        if self.memory is not None and self.reserve > self.memory:
            raise InputError(f"device {self.name!r}: its reserve is larger than its memory")
        if any(core < 0 for core in self.cores):
            raise InputError(f"device {self.name!r}: cores are numbered from 0")
        if self.backend is None and self.target is not None:
            raise InputError(f"device {self.name!r} has a target but no backend")


@dataclass(frozen=True)
class Link:
    """A transfer takes latency + bytes / bandwidth."""

    bandwidth: float = math.inf
    latency: float = 0.0

    def __post_init__(self) -> None:
        if not (self.bandwidth > 0 and self.latency >= 0):
            raise InputError("a link needs a bandwidth above 0 and a latency of 0 or more")


@dataclass(frozen=True)
class Rule:
    """Picks ops by name, by a shell-style pattern of names, or by type.

    As a pin it keeps them on `devices`. As a keep-together group it has no devices.
    """

    ops: tuple[str, ...] = ()
    pattern: tuple[str, ...] = ()
    type: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Cluster:
    devices: Sequence[Device]
    link: Link | None = None  # the default; None is measured between real devices
    pairs: Mapping[tuple[str, str], Link] = field(default_factory=dict, hash=False)  # one direction each
    transfers: str = "links"
    execution: str = "concurrent"
    host: str | None = None
    pins: Sequence[Rule] = ()
    together: Sequence[Rule] = ()

    def __post_init__(self) -> None:
        for key in ("devices", "pins", "together"):
            object.__setattr__(self, key, tuple(getattr(self, key)))
        if not 1 <= len(self.devices) <= MAX_DEVICES:
            raise InputError(f"a cluster needs 1 to {MAX_DEVICES} devices, and has {len(self.devices)}")
        spellings = [_plain(name) for name in self.names]
        if repeated := [name for name in self.names if spellings.count(_plain(name)) > 1]:
            raise InputError(f"device names must differ in more than case and spacing: {some(repeated)}")
        if self.transfers not in TRANSFERS:
            raise InputError(unknown("transfers setting", self.transfers, TRANSFERS))
        if self.execution not in EXECUTIONS:
            raise InputError(unknown("execution setting", self.execution, EXECUTIONS))
        if any(not pin.devices for pin in self.pins):
            raise InputError("a pin needs a device")
        named = [name for pair in self.pairs for name in pair] + [x for p in self.pins for x in p.devices]
        for name in named + ([] if self.host is None else [self.host]):
            self.index(name)

    def __len__(self) -> int:
        return len(self.devices)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(device.name for device in self.devices)

    @property
    def is_real(self) -> bool:
        """Whether a plan for it can be run."""
        return all(device.backend is not None for device in self.devices)

    @property
    def host_index(self) -> int:
        """The named host, or else a device called "cpu" or "host"; -1 when the host only relays."""
        if self.host is not None:
            return self.index(self.host)
        return next((i for i, name in enumerate(self.names) if _plain(name) in ("cpu", "host")), -1)

    def index(self, name: str) -> int:
        """A device's position. Letter case and spacing do not matter."""
        for position, device in enumerate(self.devices):
            if _plain(device.name) == _plain(name):
                return position
        raise InputError(unknown("device", name, self.names))

    def device(self, name: str) -> Device:
        return self.devices[self.index(name)]


def _plain(name: str) -> str:
    return "".join(name.split()).casefold()
