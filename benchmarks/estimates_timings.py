"""NeuSight's timings of single ops and Helix's of one layer, as kernels that can be estimated."""

import csv
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from placement.envs.costs.kernel_times import Coefficients, KernelTable, gpu_seconds
from placement.envs.problem.cluster import Device
from placement.graphs import work
from placement.graphs.ops import Kernel

HELIX_MODELS = {"A100": "A100-40GB", "V100": "V100", "L4": "L4", "T4": "T4"}
HELIX_CONTEXT = 512  # the file does not say; its times fit any length under 1,000


@dataclass(frozen=True, eq=False)
class PublishedTimes:
    """One GPU's times for some calls."""

    device: Device
    kind: str
    kernels: Sequence[Kernel]  # the same number for each call
    seconds: np.ndarray
    floor: np.ndarray | None = None  # of lone eager calls: the time of the least such call on that machine

    @property
    def is_product(self) -> bool:
        return self.kernels[0].kind in ("matmul", "conv")

    @cached_property
    def _table(self) -> KernelTable:
        return KernelTable(self.kernels)

    def estimate(self, coefficients: Coefficients) -> np.ndarray:
        seconds = gpu_seconds(self._table, self.device, coefficients)
        if self.floor is None:
            return np.asarray(seconds.reshape(len(self.seconds), -1).sum(axis=1) + (self.device.launch or 0))
        # The host's part of a call is partly hidden behind its kernel.
        share = coefficients["product_call_share" if self.is_product else "call_share"]
        return np.maximum(self.floor, seconds + share * self.floor)


def _conv(row: Mapping[str, int]) -> Kernel:
    side = (row["input_size"] + 2 * row["padding"] - row["kernel_size"]) // row["stride"] + 1
    inner, columns = row["input_channel"] * row["kernel_size"] ** 2, row["output_channel"]
    read = row["b"] * row["input_channel"] * row["input_size"] ** 2 + inner * columns
    product = work.matmul(row["b"] * side**2, inner, columns, "float32")
    return product._replace(kind="conv", nbytes=4 * (read + product.rows * columns))


_NEUSIGHT: Mapping[str, Callable[[Mapping[str, int]], Kernel]] = {
    "linear": lambda row: work.matmul(row["b"] * row["m"], row["n"], row["k"], "float32")._replace(
        transposed=True
    ),
    "bmm": lambda row: work.matmul(row["m"], row["n"], row["k"], "float32", batch=row["b"]),
    "conv": _conv,
    "softmax": lambda row: work.softmax(row["b"], row["h"], "float32"),
    "ln": lambda row: work.norm(row["b"], row["h"], "float32"),
    **dict.fromkeys(("add", "mul"), lambda row: work.elementwise(row["b"] * row["h"], "float32", 2)),
    **dict.fromkeys(
        ("mulu", "relu", "gelu", "tanh"), lambda row: work.elementwise(row["b"] * row["h"], "float32")
    ),
}


def llama_70b_layer(phase: str, tokens: int, context: int = HELIX_CONTEXT) -> list[Kernel]:
    """As vLLM runs it: `tokens` of prompts that are `context` long, or a step of that many requests."""
    width, inner, heads, shared, dtype = 8192, 28672, 64, 2 * 8 * 128, "float16"
    if phase == "prompt":
        length = min(tokens, context)
        attention = work.attention(
            tokens / length, heads, length, length / 2, 128, dtype, tokens * shared * 2
        )
    else:
        attention = work.attention(tokens, heads, 1, context, 128, dtype, tokens * context * shared * 2)
    sides = [(width, width + shared), (width, width), (width, 2 * inner), (inner, width)]
    return [
        attention,
        *(work.matmul(tokens, *pair, dtype) for pair in sides),
        *[work.norm(tokens, width, dtype), work.elementwise(tokens * width, dtype, 2)] * 2,
        work.elementwise(tokens * (width + shared), dtype),  # rotation, and the write to the cache
        work.elementwise(tokens * inner, dtype, 2),
    ]


def read_rows(path: Path) -> list[dict[str, str]]:
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def _rows_by(path: Path, *columns: str) -> dict[tuple[str, ...], list[dict[str, str]]]:
    groups: dict[tuple[str, ...], list[dict[str, str]]] = {}
    for row in read_rows(path):
        groups.setdefault(tuple(row[column] for column in columns), []).append(row)
    return groups


def read_single_ops(folder: Path) -> list[PublishedTimes]:
    found = []
    for kind, make in _NEUSIGHT.items():
        for (gpu,), rows in _rows_by(folder / "kernels" / f"{kind}.csv", "device").items():
            kernels = [make({k: int(v) for k, v in row.items() if k not in ("device", "ms")}) for row in rows]
            floor = np.full(len(rows), (seconds := _seconds(rows)).min())
            found.append(PublishedTimes(Device(gpu, model=gpu), kind, kernels, seconds, floor))
    return found


def read_layers(path: Path, context: int = HELIX_CONTEXT) -> list[PublishedTimes]:
    found = []
    for (gpu, phase), rows in _rows_by(path, "device", "phase").items():
        kernels = [k for row in rows for k in llama_70b_layer(phase, int(row["tokens"]), context)]
        found.append(PublishedTimes(Device(gpu, model=HELIX_MODELS[gpu]), phase, kernels, _seconds(rows)))
    return found


def _seconds(rows: Sequence[Mapping[str, str]]) -> np.ndarray:
    return np.array([float(row["ms"]) for row in rows]) / 1e3
