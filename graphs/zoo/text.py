"""Sequence models at batch 1: BERT (Devlin et al., 2019), and pairs of towers that score a match."""

import math
from collections.abc import Callable

import numpy as np
import onnx

from placement.graphs.zoo.builder import OnnxBuilder

VOCABULARY, POSITIONS = 30522, 512


def _normalise(b: OnnxBuilder, x: str, width: int) -> str:
    scale, shift = b.weight(width, spread=0.02, mean=1), b.weight(width, spread=0.02)
    return b.op("LayerNormalization", x, scale, shift, epsilon=1e-12)


def _gelu(b: OnnxBuilder, x: str) -> str:
    """Spelled as PyTorch exports it, which is the form that runtimes fuse."""
    curve = b.op("Erf", b.op("Div", x, b.constant(math.sqrt(2), np.float32)))
    doubled = b.op("Mul", x, b.op("Add", curve, b.constant(1, np.float32)))
    return b.op("Mul", doubled, b.constant(0.5, np.float32))


def _attention(b: OnnxBuilder, x: str, tokens: int, width: int, heads: int) -> str:
    def project(name: str, order: list[int]) -> str:
        with b.scope(name):
            split = b.op("Reshape", b.dense(x, width, width), b.constant([1, tokens, heads, width // heads]))
            return b.op("Transpose", split, perm=order)

    scores = b.op("MatMul", project("query", [0, 2, 1, 3]), project("key", [0, 2, 3, 1]))
    shares = b.op("Softmax", b.op("Mul", scores, b.constant((width // heads) ** -0.5, np.float32)), axis=-1)
    mixed = b.op("Transpose", b.op("MatMul", shares, project("value", [0, 2, 1, 3])), perm=[0, 2, 1, 3])
    return b.dense(b.op("Reshape", mixed, b.constant([1, tokens, width])), width, width)


def _bert(b: OnnxBuilder, name: str, tokens: int, width: int, layers: int, heads: int = 12) -> str:
    """From token ids to the pooled first token."""
    ids = b.input(name, [1, tokens], onnx.TensorProto.INT64)
    with b.scope("embeddings"):
        words = b.op("Gather", b.weight(VOCABULARY, width, spread=0.02), ids)
        places = b.op("Gather", b.weight(POSITIONS, width, spread=0.02), b.constant([range(tokens)]))
        x = _normalise(b, b.op("Add", words, places), width)
    for layer in range(layers):
        with b.scope(f"layer{layer}/attention"):
            x = _normalise(b, b.op("Add", _attention(b, x, tokens, width, heads), x), width)
        with b.scope(f"layer{layer}/feed_forward"):
            change = b.dense(_gelu(b, b.dense(x, width, 4 * width)), 4 * width, width)
            x = _normalise(b, b.op("Add", change, x), width)
    with b.scope("pooler"):
        return b.op("Tanh", b.dense(b.op("Gather", x, b.constant(0), axis=1), width, width))


def _lstm(b: OnnxBuilder, name: str, steps: int, width: int, layers: int) -> str:
    """From a sequence of vectors to the last hidden state."""
    x = b.input(name, [steps, 1, width])
    for layer in range(layers):
        with b.scope(f"layer{layer}"):
            matrices = [b.weight(1, 4 * width, width, spread=width**-0.5) for _ in range(2)]
            states = b.op("LSTM", x, *matrices, b.weight(1, 8 * width, spread=0.02), hidden_size=width)
            x = b.op("Squeeze", states, b.constant([1]))
    return b.op("Gather", x, b.constant(steps - 1), axis=0)


def _two_towers(name: str, tower: Callable[[OnnxBuilder, str], str]) -> onnx.ModelProto:
    b = OnnxBuilder(name)
    vectors = []
    for side in ("query", "document"):
        with b.scope(side):
            vectors.append(tower(b, side))
    with b.scope("match"):
        b.op("ReduceSum", b.op("Mul", *vectors), b.constant([1]))
        b.output("score", [1, 1])
    return b.model


def two_tower_lstm() -> onnx.ModelProto:
    return _two_towers("two-tower-lstm", lambda b, side: _lstm(b, side, steps=200, width=128, layers=2))


def two_tower_bert() -> onnx.ModelProto:
    return _two_towers("two-tower-bert", lambda b, side: _bert(b, side, tokens=32, width=384, layers=6))


def bert_base() -> onnx.ModelProto:
    b = OnnxBuilder("bert-base")
    _bert(b, "input_ids", tokens=128, width=768, layers=12)
    b.output("pooled", [1, 768])
    return b.model
