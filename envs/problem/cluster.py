"""Devices, the links between them, and the rules on what may run where."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from placement.envs.hardware.catalogue import GIB, SHARED, find_model, link_bandwidth
from placement.graphs.support.errors import InputError, some, unknown

MAX_DEVICES = 256
TRANSFERS = ("links", "delays", "host")
EXECUTIONS = ("concurrent", "sequential")
PRECISIONS = ("f32", "tf32", "f16", "bf16")
GPU_TARGETS = ("cuda", "gpu", "tensorrt", "dml")
# The driver and a desktop take about 600 MiB of a card, and llama.cpp keeps 1 GiB of the rest free.
GPU_MARGIN = 1600 * 2**20


class _Unsaid(float):
    """A default that can be told from the same number given."""


_NO_RESERVE = _Unsaid(0.0)


def usual_reserve(memory: float, is_shared: bool = False) -> float:
    """Of memory that it shares with the host, a GPU is given two thirds or three quarters, as by macOS."""
    system = is_shared * memory // (3 if memory <= 36 * GIB else 4)
    return float(system + min(GPU_MARGIN, memory // 6))


@dataclass(frozen=True)
class Device:
    """A real device if it has a `backend`; otherwise a described one. Units are seconds and bytes.

    `model` names an entry of the catalogue, which gives the figures that are left out.
    """

    name: str
    speed: float = 1.0  # recorded op times are divided by it
    memory: float | None = None
    reserve: float = _NO_RESERVE  # memory kept for the runtime; a GPU has its usual one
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
    model: str | None = None
    flop_rate_f16: float | None = None  # None: `flop_rate` serves this precision too
    flop_rate_bf16: float | None = None
    flop_rate_int8: float | None = None
    power: float | None = None  # its limit in watts
    link: str | None = None  # the slot that it sits in, such as "PCIe 3.0 x4"
    precision: str | None = field(default=None, repr=False)  # lets an ONNX or IR model run in a lower one
    shared_memory: bool = field(default=False, repr=False)  # its memory is the host's
    capability: float | None = field(default=None, repr=False)  # CUDA's, if not that of its model

    def __post_init__(self) -> None:
        if not self.name.strip():
            raise InputError("a device needs a name")
        _listed(self, "unsupported")
        try:
            self._read_catalogue()
        except InputError as error:
            raise InputError(f"device {self.name!r}: {error}") from None
        rates = ("flop_rate", "flop_rate_f16", "flop_rate_bf16", "flop_rate_int8", "memory_bandwidth")
        for key in ("speed", *rates, "power", "max_stages", "capability"):
            value = getattr(self, key)
            if value is not None and not 0 < value < math.inf:
                raise InputError(f"device {self.name!r}: {key} must be above 0, not {value}")
        for key in ("memory", "reserve", "launch"):
            if not (getattr(self, key) or 0) >= 0:
                raise InputError(f"device {self.name!r}: {key} must be 0 or more")
        if self.memory is not None and self.reserve > self.memory:
            raise InputError(f"device {self.name!r}: its reserve is larger than its memory")
        if self.precision not in (None, *PRECISIONS):
            raise InputError(f"device {self.name!r}: " + unknown("precision", self.precision, PRECISIONS))
        if self.precision is not None and self.backend not in ("openvino", "onnxruntime"):
            raise InputError(f"device {self.name!r}: only openvino and onnxruntime take a precision")
        if any(core < 0 for core in self.cores):
            raise InputError(f"device {self.name!r}: cores are numbered from 0")
        if self.backend is None and self.target is not None:
            raise InputError(f"device {self.name!r} has a target but no backend")
        if (self.model and find_model(self.model).kind == "gpu") or (self.target or "").lower().startswith(
            GPU_TARGETS
        ):
            object.__setattr__(self, "reserve", self._gpu_reserve())

    @property
    def shares_memory(self) -> bool:
        return self.shared_memory or (self.model is not None and find_model(self.model).slot == SHARED)

    @property
    def compute_capability(self) -> float | None:
        return self.capability or (find_model(self.model).capability if self.model else None)

    def as_gpu(self) -> "Device":
        """With a GPU's reserve, unless one was given."""
        return replace(self, reserve=self._gpu_reserve())

    def _gpu_reserve(self) -> float:
        if isinstance(self.reserve, _Unsaid) and self.memory is not None and self.memory < math.inf:
            return usual_reserve(self.memory, self.shares_memory)
        return self.reserve

    def _read_catalogue(self) -> None:
        if self.link is not None:
            link_bandwidth(self.link)
            if "pci" not in self.link.lower():
                raise InputError(f"link is its PCIe slot; give {self.link!r} as a [link] or [[pair]] model")
        if self.model is None:
            return
        entry = find_model(self.model)
        object.__setattr__(self, "model", entry.name)
        for key, figure in entry.figures.items():
            measured = key == "launch" and self.backend is not None
            if getattr(self, key) is None and not measured:
                object.__setattr__(self, key, figure)


@dataclass(frozen=True)
class Link:
    """A transfer takes latency + bytes / bandwidth."""

    bandwidth: float = math.inf
    latency: float = 0.0

    def __post_init__(self) -> None:
        if not (self.bandwidth > 0 and self.latency >= 0):
            raise InputError("a link needs a bandwidth above 0 and a latency of 0 or more")


ASSUMED_LINK = Link(bandwidth=16e9, latency=10e-6)


def named_link(name: str) -> Link:
    """Data sheets give no latency, so the usual one is assumed."""
    return Link(link_bandwidth(name), ASSUMED_LINK.latency)


@dataclass(frozen=True)
class Rule:
    """Picks ops by name, by a shell-style pattern of names, or by type.

    As a pin it keeps them on `devices`. As a keep-together group it has no devices.
    """

    ops: tuple[str, ...] = ()
    pattern: tuple[str, ...] = ()
    type: tuple[str, ...] = ()
    devices: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        _listed(self, "ops", "pattern", "type", "devices")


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
    notes: tuple[str, ...] = field(default=(), compare=False)  # what reading its file assumed

    def __post_init__(self) -> None:
        for key in ("devices", "pins", "together"):
            object.__setattr__(self, key, tuple(getattr(self, key)))
        if not 1 <= len(self.devices) <= MAX_DEVICES:
            raise InputError(f"a cluster needs 1 to {MAX_DEVICES} devices, and has {len(self.devices)}")
        spellings = [plain_name(name) for name in self.names]
        if repeated := [name for name in self.names if spellings.count(plain_name(name)) > 1]:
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
        return next((i for i, name in enumerate(self.names) if plain_name(name) in ("cpu", "host")), -1)

    def index(self, name: str) -> int:
        """A device's position. Letter case and spacing do not matter."""
        for position, device in enumerate(self.devices):
            if plain_name(device.name) == plain_name(name):
                return position
        raise InputError(unknown("device", name, self.names))

    def device(self, name: str) -> Device:
        return self.devices[self.index(name)]

    def link_between(self, source: int, target: int) -> Link:
        return self.known_link(source, target) or ASSUMED_LINK

    def known_link(self, source: int, target: int) -> Link | None:
        """The link that the file or the catalogue gives. Position -1 is a host that only relays."""
        if (pair := self._pairs_by_position.get((source, target))) is not None:
            return pair
        if self.link is None and min(source, target) >= 0:
            a, b = self.devices[source], self.devices[target]
            twins = a.model == b.model and a.link is None and b.link is None
            if peer := twins and a.model and find_model(a.model).peer:
                return named_link(peer)
        ends = [self._slots[end] for end in (source, target) if end >= 0]
        return min(filter(None, ends), key=lambda link: link.bandwidth, default=self.link)

    @cached_property
    def _pairs_by_position(self) -> dict[tuple[int, int], Link]:
        return {(self.index(a), self.index(b)): link for (a, b), link in self.pairs.items()}

    @cached_property
    def _slots(self) -> list[Link | None]:
        def slot(device: Device) -> Link | None:
            if device.link is not None:
                return named_link(device.link)
            name = device.model and self.link is None and find_model(device.model).slot
            return named_link(name) if name else self.link

        return [slot(device) for device in self.devices]


def _listed(record: Device | Rule, *keys: str) -> None:
    """One name stands for a list of one, and not of its letters."""
    for key in keys:
        if isinstance(text := getattr(record, key), str):
            object.__setattr__(record, key, (text,))


def plain_name(name: str) -> str:
    return "".join(name.split()).casefold()
