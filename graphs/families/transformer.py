"""Transformers: plain, sharded by attention head, and with mixtures of experts."""

from collections.abc import Callable

from placement.graphs.families.builder import Builder, shape_of, values
from placement.graphs.graph import Tensor

HEAD_WIDTH = 64

Sublayer = Callable[[Tensor], Tensor]


def encoder(b: Builder) -> None:
    width, gated = b.width(256, 2048, HEAD_WIDTH), b.rng.random() < 0.4
    _stack(b, width, lambda x: _attention(b, x, width), lambda x: _feed_forward(b, x, 4 * width, gated))


def sharded(b: Builder) -> None:
    """Each shard has some of the heads and a slice of the feed-forward layer; their results are summed."""
    shards = b.rng.choice([2, 3, 4, 4, 6, 8] if b.size >= 150 else [2, 3, 4] if b.size >= 40 else [2, 3])
    part = b.width(768 // shards, 6144 // shards, HEAD_WIDTH)

    def summed(shard: Sublayer) -> Sublayer:
        return lambda x: b.op("Add", [shard(x) for _ in range(shards)])

    attention = summed(lambda x: _attention(b, x, part))
    _stack(b, part * shards, attention, summed(lambda x: _feed_forward(b, x, 4 * part, False)))


def moe(b: Builder) -> None:
    width, gated = b.width(512, 4096, HEAD_WIDTH), b.rng.random() < 0.5 and b.size >= 100
    count = b.rng.choice([4, 8, 8, 16] if b.size >= 200 else [2, 3, 4])
    chosen = b.rng.randint(1, 2)

    def experts(x: Tensor) -> Tensor:
        gates = b.dense(x, count, "Softmax", "TopK")
        shares = [b.spread(1, 3) for _ in range(count)]  # routing is uneven
        answers = []
        for share in shares:
            tokens = max(1, round(values(x) // width * chosen * share / sum(shares)))
            answers.append(_feed_forward(b, b.op("Gather", [x, gates], (tokens, width)), 4 * width, gated))
        return b.op("Scatter", [*answers, gates], shape_of(x))

    _stack(b, width, lambda x: _attention(b, x, width), experts)


def _stack(b: Builder, width: int, attention: Sublayer, feed_forward: Sublayer) -> None:
    vocabulary, tied = b.width(16_000, 64_000), b.rng.random() < 0.5
    x = b.embed(b.input(b.width(1, 32, 1), b.width(64, 1024, 32)), vocabulary, width, "vocabulary")
    layer_ops = 0
    while not layer_ops or b.wants_more(layer_ops, 1):
        start = len(b.ops)
        for sublayer in (attention, feed_forward):
            x = b.op("Add", [x, sublayer(b.follow(x, "LayerNorm"))])
        layer_ops = len(b.ops) - start
    if tied:
        b.dense(x, vocabulary, shared="vocabulary")
    else:
        b.dense(b.op("Pool", [x], (shape_of(x)[0], width)), 8)


def _attention(b: Builder, x: Tensor, inner: int) -> Tensor:
    batch, length, width = shape_of(x)
    flops = 2 * batch * length * length * inner
    query, key, value = (b.dense(x, inner, "Transpose") for _ in range(3))
    if b.fused:
        return b.dense(b.op("Attention", [query, key, value], flops=2 * flops), width)
    scores = b.op("MatMul", [query, key], (batch, inner // HEAD_WIDTH, length, length), flops=flops)
    mixed = b.op("MatMul", [b.follow(scores, "Scale", "Softmax"), value], shape_of(value), flops=flops)
    return b.dense(b.follow(mixed, "Transpose"), width)


def _feed_forward(b: Builder, x: Tensor, inner: int, gated: bool) -> Tensor:
    hidden = b.dense(x, inner, "GELU")
    if gated:
        hidden = b.op("Multiply", [hidden, b.dense(x, inner)])
    return b.dense(hidden, shape_of(x)[-1])
