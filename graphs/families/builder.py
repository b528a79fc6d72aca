"""What the generators share: layers with real shapes, and a cost model for their times."""

import math
import random
from collections.abc import Sequence

from placement.graphs.graph import Graph, Op, Source, Tensor

BYTES_PER_VALUE = 4
# Below this many ops a layer is always one op, so that a small graph still has several blocks.
SMALLEST_UNFUSED = 120

Shape = tuple[int, ...]


def shape_of(tensor: Tensor) -> Shape:
    return tensor.shape or ()


def values(tensor: Tensor) -> int:
    return tensor.nbytes // BYTES_PER_VALUE


class Builder:
    """Collects the ops of one graph, timed on an imagined accelerator that is drawn with it.

    An op takes a fixed overhead plus the slower of its arithmetic and its memory traffic. Each kernel, that
    is each op type and shape, reaches its own share of the peak rates.
    """

    def __init__(self, seed: str, size: int) -> None:
        self.rng = random.Random(seed)
        self.size = size
        self.fused = self.rng.random() < 0.35 or size < SMALLEST_UNFUSED
        self.flop_rate = self.spread(4e12, 30e12)
        self.memory_bandwidth = self.spread(200e9, 900e9)
        self.overhead = self.spread(4e-6, 120e-6)
        self.ops: list[Op] = []
        self.tensors: list[Tensor] = []
        self.weights: dict[str, int] = {}
        self._slowdowns: dict[tuple[str, Shape], float] = {}

    @property
    def progress(self) -> float:
        return len(self.ops) / self.size

    def wants_more(self, block_ops: int, tail_ops: int = 0) -> bool:
        """Whether one more block brings the graph nearer to its size."""
        return len(self.ops) + block_ops / 2 + tail_ops <= self.size

    def spread(self, low: float, high: float) -> float:
        """A draw that is uniform in the logarithm."""
        return low * (high / low) ** self.rng.random()

    def width(self, low: int, high: int, multiple: int = 8) -> int:
        return multiple * max(1, round(self.spread(low, high) / multiple))

    def input(self, *shape: int) -> Tensor:
        return self._tensor(f"input{len(self.tensors)}", shape)

    def op(
        self,
        kind: str,
        inputs: Sequence[Tensor],
        shape: Shape | None = None,
        *,
        flops: float | None = None,
        parameters: int = 0,
        shared: str | None = None,
    ) -> Tensor:
        """One op; by default elementwise on its first input. Ops with one `shared` name share weights."""
        name = f"{kind.lower()}{len(self.ops)}"
        made = self._tensor(name, shape or shape_of(inputs[0]))
        flops = float(values(made) if flops is None else flops)
        weights = (shared or name,) if parameters else ()
        if parameters:
            self.weights[shared or name] = parameters * BYTES_PER_VALUE
        touched = made.nbytes + sum(x.nbytes for x in inputs) + BYTES_PER_VALUE * min(parameters, flops)
        kernel = kind, shape_of(made)
        if kernel not in self._slowdowns:
            self._slowdowns[kernel] = self.spread(1.0, 2.5)
        work = max(flops / self.flop_rate, touched / self.memory_bandwidth) * self._slowdowns[kernel]
        seconds = (self.overhead + work) * self.rng.uniform(0.95, 1.05)
        read = tuple(x.name for x in inputs)
        self.ops.append(Op(name, kind, read, (name,), weights, flops=flops, seconds=seconds))
        return made

    def follow(self, x: Tensor, *kinds: str) -> Tensor:
        """Elementwise steps, which a fused graph leaves inside the op before them."""
        for kind in () if self.fused else kinds:
            x = self.op(kind, [x])
        return x

    def dense(self, x: Tensor, width: int, *then: str, shared: str | None = None) -> Tensor:
        *rows, depth = shape_of(x)
        flops = 2 * values(x) * width
        made = self.op("MatMul", [x], (*rows, width), flops=flops, parameters=depth * width, shared=shared)
        return self.follow(made, *then)

    def embed(self, ids: Tensor, rows: int, width: int, shared: str | None = None) -> Tensor:
        return self.op("Embedding", [ids], (*shape_of(ids), width), parameters=rows * width, shared=shared)

    def concat(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        shape = list(shape_of(parts[0]))
        shape[axis] = sum(shape_of(part)[axis] for part in parts)
        return self.op("Concat", parts, tuple(shape))

    def graph(self, name: str) -> Graph:
        note = "the graph is generated, and its op times come from a cost model rather than from hardware"
        source = Source("generated", origin=name, notes=(note,))
        return Graph(self.ops, self.tensors, weights=self.weights, name=name, source=source)

    def _tensor(self, name: str, shape: Shape) -> Tensor:
        self.tensors.append(Tensor(name, math.prod(shape) * BYTES_PER_VALUE, shape, "float32"))
        return self.tensors[-1]
