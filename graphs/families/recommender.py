"""Recommenders: embedding tables under one deep MLP, or under several towers."""

from collections.abc import Sequence

from placement.graphs.families.builder import Builder, shape_of
from placement.graphs.graph import Tensor

MAX_TABLES = 64


def mlp(b: Builder) -> None:
    """Dense features and table lookups meet in an interaction, which a cross network and an MLP read."""
    batch, width = b.width(512, 8192, 64), b.width(32, 128)
    layers = max(1, b.size // (1 if b.fused else 2) // 7)
    bottom = b.dense(_layers(b, b.input(batch, b.width(16, 512)), layers), width)
    features = [bottom, *_lookups(b, batch, width, b.size // 4)]
    count = len(features)
    flops = 2 * batch * count * count * width
    base = b.op("Interaction", features, (batch, width + count * (count - 1) // 2), flops=flops)
    crossed = base
    for _ in range(b.rng.randint(0, layers // 2 + 1)):
        crossed = b.op("MultiplyAdd", [b.dense(crossed, shape_of(base)[1]), base, crossed])
    deep = _layers(b, base, max(1, (b.size - len(b.ops) - 2) // (1 if b.fused else 2)))
    b.dense(b.concat([crossed, deep], 1), 1)


def towers(b: Builder) -> None:
    """Towers over their own tables, then rounds of experts that each task mixes through a gate."""
    batch, width = b.width(512, 8192, 64), b.width(32, 128)
    count = b.rng.randint(2, 3 if b.size < 60 else 8)
    share = min(40, b.size // (2 * count))
    per_layer = 1 if b.fused else 2
    tops = []
    for _ in range(count):
        features = b.concat(_lookups(b, batch, width, b.rng.randint(1, max(1, share // 2))), 1)
        tops.append(b.dense(_layers(b, features, b.rng.randint(1, max(1, share // per_layer))), 256))
    tasks = [b.concat(tops, 1)] * b.rng.randint(1, 2 if b.size < 60 else 4)
    round_ops = 0
    while not round_ops or b.wants_more(round_ops, len(tasks)):
        start = len(b.ops)
        depth = b.rng.randint(1, 1 if b.size < 60 else 3)
        experts = [b.dense(_layers(b, tasks[i % len(tasks)], depth), 256) for i in range(count)]
        tasks = [b.op("WeightedSum", [*experts, b.dense(x, count, "Softmax")]) for x in tasks]
        round_ops = len(b.ops) - start
    for x in tasks:
        b.dense(x, 1)


def _lookups(b: Builder, batch: int, width: int, count: int) -> Sequence[Tensor]:
    def lookup() -> Tensor:
        ids, rows = b.width(1, 100, 1), b.width(1_000, 2_000_000)
        flops = batch * ids * width
        return b.op(
            "EmbeddingBag", [b.input(batch, ids)], (batch, width), flops=flops, parameters=rows * width
        )

    return [lookup() for _ in range(max(1, min(count, MAX_TABLES)))]


def _layers(b: Builder, x: Tensor, count: int) -> Tensor:
    for _ in range(count):
        x = b.dense(x, b.width(256, 4096, 64), "ReLU")
    return x
