"""How long a kernel takes on a GPU: the roofline, and learned terms for how far real kernels fall short.

benchmarks/estimates_fit.py learns the coefficients in kernel_times.json from published timings.
"""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from placement.envs.hardware.catalogue import find_model
from placement.envs.problem.cluster import Device
from placement.graphs.ops import Kernel
from placement.graphs.work import KINDS, value_bytes

Coefficients = Mapping[str, float]

FITTED = Path(__file__).with_suffix(".json")
KERNEL_GAP = 3e-6  # between queued kernels. Assumed, since a timed call cannot tell it from its launch
LOW_POWER = 70.0  # watts. The throttling terms are fitted for such a card, and fade with the square of power
USUAL_POWER = 250.0  # for a device that gives none
USUAL_CLOCK_DROP = 0.5  # from boost to base
USUAL_MULTIPROCESSORS = 80
TILE = 128  # rows and columns that one block of threads computes, at most
FAMILIES = ("matmul", "batched", "conv", "narrow")  # libraries have other kernels for each
OVERHEADS = ("pad_32", "pad_64", "pad_128", "edge")


@cache
def load_fitted() -> dict[str, Any]:
    return dict(json.loads(FITTED.read_text(encoding="utf-8")))


class KernelTable:
    """Kernels as columns, with the figures that depend on no device."""

    def __init__(self, kernels: Sequence[Kernel]) -> None:
        kind, flops, nbytes, dtype, *sizes, transposed = zip(*kernels, strict=True) if kernels else [()] * 9
        self.kind = np.array([KINDS.index(name) for name in kind], int)
        self.flops, self.nbytes = np.array(flops, float), np.array(nbytes, float)
        self.batch, self.rows, self.inner, self.columns = np.maximum(np.array(sizes, float), 1)
        self.transposed = np.array(transposed, bool)
        self.dtypes, self.dtype = np.unique(np.array(dtype, str), return_inverse=True)
        self.is_kind = {name: self.kind == index for index, name in enumerate(KINDS)}
        self.is_product = self.is_kind["matmul"] | self.is_kind["conv"] | self.is_kind["attention"]
        self.is_narrow = np.array([value_bytes(name) < 4 for name in self.dtypes], bool)[self.dtype]
        self.sides = [_overheads(self.rows), _overheads(self.columns)]
        # A long sum is split among blocks of threads too.
        splits = 1 + self.inner / 4096
        self.blocks = (
            self.batch * np.maximum(self.rows / TILE, 1) * np.maximum(self.columns / TILE, 1) * splits
        )

    def rates(self, device: Device) -> np.ndarray:
        """Each kernel's peak FLOP rate. Only products use the faster units for narrow types."""
        by_type = np.array([peak_rate(device, name) for name in self.dtypes], float)
        return np.where(self.is_product, by_type[self.dtype], peak_rate(device, "float32"))


def _overheads(size: np.ndarray) -> np.ndarray:
    """(OVERHEADS, kernels): what may be added to one side of a product, as a share of that side."""
    tiles = np.array([[TILE // 4], [TILE // 2], [TILE]])
    added = np.vstack([np.ceil(size / tiles) * tiles - size, np.ones_like(size)])
    return np.asarray(added / size * (1 - np.exp((1 - size) / 8)))  # a few vectors have untiled kernels


def peak_rate(device: Device, dtype: str) -> float:
    """A type that the device has no rate for is computed in the next wider one."""
    assert device.flop_rate is not None
    half = device.flop_rate_f16 or device.flop_rate
    if dtype == "bfloat16":  # a data sheet that leaves it out means that the device lacks it
        return device.flop_rate_bf16 or (device.flop_rate if device.model else half)
    rates = {1: device.flop_rate_int8 or half, 2: half, 4: device.flop_rate, 8: device.flop_rate / 2}
    return rates[value_bytes(dtype)]


@dataclass(frozen=True)
class Traits:
    """What the model knows of a GPU beside its rates."""

    throttle: float  # how short of power it is, times how far its clock may drop
    multiprocessors: int
    small_cache: float | None  # MB, on a card from before tensor cores

    @staticmethod
    def of(device: Device) -> "Traits":
        shortage = min(LOW_POWER / (device.power or USUAL_POWER), 1.25) ** 2
        if device.model is None:
            return Traits(shortage * USUAL_CLOCK_DROP, USUAL_MULTIPROCESSORS, None)
        model = find_model(device.model)
        drop = 1 - model.clocks[0] / model.clocks[1] if model.clocks else USUAL_CLOCK_DROP
        return Traits(shortage * drop, model.multiprocessors or USUAL_MULTIPROCESSORS, model.small_cache)


def gpu_seconds(table: KernelTable, device: Device, c: Coefficients) -> np.ndarray:
    """Each kernel's time in a queue that never runs dry."""
    traits = Traits.of(device)
    narrow = table.is_narrow & (traits.small_cache is None)
    arithmetic = table.flops / table.rates(device)
    arithmetic *= np.where(table.is_product, _product_slowdown(table, traits, narrow, arithmetic, c), 1.0)
    traffic = table.nbytes / device.memory_bandwidth * _traffic_slowdown(table, traits, narrow, c)
    # Arithmetic and traffic overlap in part: a power of 1 would be their sum, and a large one their maximum.
    power = np.where(table.is_product, np.where(narrow, c["narrow_overlap"], c["overlap"]), 4.0)
    seconds = (arithmetic**power + traffic**power) ** (1 / power)
    if traits.small_cache:
        rereading = _rereads(table, traits.small_cache, c) / device.memory_bandwidth
        seconds = (seconds**4 + rereading**4) ** 0.25
    by_rows = table.is_kind["softmax"] | table.is_kind["norm"]
    seconds += by_rows * c["row_arithmetic"] * table.flops / device.flop_rate
    decoding = table.is_kind["attention"] / table.rows  # a block for each head, however little it has to do
    seconds += decoding * table.batch / traits.multiprocessors * c["head_us"] * 1e-6
    return seconds + KERNEL_GAP * ~table.is_kind["fused"]


def dispatch_seconds(table: KernelTable, c: Coefficients) -> np.ndarray:
    """The host's time to issue each kernel from eager PyTorch."""
    alike = {"attention": "matmul", "conv": "matmul", "fused": "elementwise"}
    return 1e-6 * np.array([c[f"{alike.get(kind, kind)}_dispatch_us"] for kind in KINDS])[table.kind]


def _product_slowdown(
    table: KernelTable, traits: Traits, narrow: np.ndarray, peak_seconds: np.ndarray, c: Coefficients
) -> np.ndarray:
    """A product's time over that of its FLOPs at the peak rate."""
    family = np.select([narrow, table.is_kind["conv"], table.batch > 1], [3, 2, 1], 0)

    def of_family(term: str) -> np.ndarray:
        return np.array([c[f"{name}_{term}"] for name in FAMILIES])[family]

    # Tiles are computed whole and take time to start, and the last wave leaves multiprocessors idle.
    shares = np.array([of_family(term) for term in OVERHEADS])
    rows, columns = (1 + (shares * overheads).sum(axis=0) for overheads in table.sides)
    idle = of_family("idle") * traits.multiprocessors / table.blocks
    slowdown = of_family("base") * (1 + of_family("startup") / table.inner) * (rows * columns + idle)
    # The longer a kernel runs, the more a power limit bites. The 16-bit timings are all of long runs.
    lasting = np.sqrt(peak_seconds / (peak_seconds + c["throttle_ms"] / 1e3))
    slowdown *= 1 + traits.throttle * np.where(narrow, c["narrow_throttle"], c["throttle"] * lasting)
    return np.asarray(slowdown * (c["older_product"] if traits.small_cache else 1))


def _rereads(table: KernelTable, cache: float, c: Coefficients) -> np.ndarray:
    """The bytes that a linear layer reads again, once the strips that it is working on outgrow the cache."""
    strips = table.inner * np.minimum(table.columns, c["strip_columns"]) * 4e-6 / cache / c["cache_reach"]
    missed = strips / (1 + strips) * (1 - np.minimum(TILE / table.rows, 1))
    return np.asarray(table.transposed * missed * c["reread_bytes"] * table.flops)


def _traffic_slowdown(table: KernelTable, traits: Traits, narrow: np.ndarray, c: Coefficients) -> np.ndarray:
    """A kernel's time over that of its bytes at the peak bandwidth."""
    wide = 1 + c["wide_rows"] * table.columns / (table.columns + 1024)  # a wide row is read more than once
    by_kind = np.select(
        [table.is_product & narrow, table.is_product, table.is_kind["softmax"], table.is_kind["norm"]],
        [c["narrow_traffic"], c["product_traffic"], c["softmax_traffic"] * wide, c["norm_traffic"] * wide],
        c["traffic"],
    )
    older = c["older_traffic"] if traits.small_cache else 1.0
    throttled = np.where(table.is_product & narrow, c["narrow_traffic_throttle"], c["traffic_throttle"])
    return np.asarray(by_kind * older * (1 + throttled * traits.throttle))
