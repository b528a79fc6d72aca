"""Small JAX programs with seeded weights. Each builder returns `(function, example_args)`.

The weights are the first argument, as in a training job, so that they are no part of the compiled program.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any

import numpy as np

from placement.graphs.support.errors import import_extra

Example = tuple[Callable[..., Any], tuple[Any, ...]]


def _jax() -> ModuleType:
    return import_extra("jax", "jax")


class _Draw:
    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    def data(self, *shape: int) -> np.ndarray:
        return self._random.standard_normal(shape, dtype=np.float32)

    def weights(self, *shape: int) -> np.ndarray:
        """Scaled so that a layer keeps its input's variance; the last axis is the output."""
        return self.data(*shape) * np.float32(np.prod(shape[:-1]) ** -0.5)

    def cell(self, width: int) -> dict[str, np.ndarray]:
        return {"kernel": self.weights(2 * width, 4 * width), "bias": self.data(4 * width) / 10}


def _run_lstm(cell: dict[str, Any], sequence: Any) -> Any:
    """(steps, batch, width) in and out."""
    jax = _jax()
    jnp, sigmoid = jax.numpy, jax.nn.sigmoid

    def step(state: tuple[Any, Any], x: Any) -> tuple[tuple[Any, Any], Any]:
        hidden, memory = state
        gates = jnp.concatenate([x, hidden], axis=-1) @ cell["kernel"] + cell["bias"]
        admit, forget, candidate, emit = jnp.split(gates, 4, axis=-1)
        memory = sigmoid(forget) * memory + sigmoid(admit) * jnp.tanh(candidate)
        hidden = sigmoid(emit) * jnp.tanh(memory)
        return (hidden, memory), hidden

    blank = jnp.zeros(sequence.shape[1:], sequence.dtype)
    return jax.lax.scan(step, (blank, blank), sequence)[1]


def _normalise(x: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred * _jax().lax.rsqrt((centred**2).mean(-1, keepdims=True) + 1e-5)


def lstm() -> Example:
    """One LSTM layer of width 128 over 200 steps, batch 8."""
    draw = _Draw()

    def lstm(cell: dict[str, Any], sequence: Any) -> Any:
        return _run_lstm(cell, sequence)

    return lstm, (draw.cell(128), draw.data(200, 8, 128))


def two_branch() -> Example:
    """Two independent LSTM scans, joined by one dense layer."""
    jnp, draw = _jax().numpy, _Draw()
    params = {"left": draw.cell(128), "right": draw.cell(128), "head": draw.weights(256, 10)}

    def two_branch(params: dict[str, Any], left: Any, right: Any) -> Any:
        ends = [_run_lstm(params["left"], left)[-1], _run_lstm(params["right"], right)[-1]]
        return jnp.concatenate(ends, axis=-1) @ params["head"]

    return two_branch, (params, draw.data(400, 1, 128), draw.data(400, 1, 128))


def transformer() -> Example:
    """Two encoder layers of width 256 with four heads, over 128 tokens."""
    jax, draw = _jax(), _Draw()
    jnp, tokens, width, heads = jax.numpy, 128, 256, 4
    sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
    layers = [{k: draw.weights(m * width, n * width) for k, (m, n) in sizes.items()} for _ in range(2)]

    def transformer(layers: list[dict[str, Any]], x: Any) -> Any:
        for layer in layers:
            q, k, v = jnp.split((_normalise(x) @ layer["qkv"]).reshape(tokens, heads, -1), 3, axis=-1)
            attention = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", q, k) * q.shape[-1] ** -0.5)
            x = x + jnp.einsum("hqk,khd->qhd", attention, v).reshape(tokens, width) @ layer["out"]
            x = x + jax.nn.gelu(_normalise(x) @ layer["up"]) @ layer["down"]
        return x

    return transformer, (layers, draw.data(tokens, width))


def convnet() -> Example:
    """Three blocks of convolution, normalisation and pooling on four 64 x 64 images."""
    jax, draw = _jax(), _Draw()
    kernels = [draw.weights(3, 3, m, n) for m, n in ((3, 32), (32, 64), (64, 128))]

    def convnet(params: dict[str, Any], x: Any) -> Any:
        for kernel in params["kernels"]:
            x = jax.lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))
            x = jax.nn.relu(_normalise(x))
            x = jax.lax.reduce_window(x, -np.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return x.mean((1, 2)) @ params["head"]

    return convnet, ({"kernels": kernels, "head": draw.weights(128, 10)}, draw.data(4, 64, 64, 3))


def mlp_train() -> Example:
    """One gradient step of a three-layer classifier, batch 128."""
    jax, draw = _jax(), _Draw()
    layers = [draw.weights(m, n) for m, n in ((256, 512), (512, 512), (512, 10))]

    def loss(layers: list[Any], x: Any, labels: Any) -> Any:
        for layer in layers[:-1]:
            x = jax.nn.gelu(_normalise(x @ layer))
        return -(jax.nn.log_softmax(x @ layers[-1]) * jax.nn.one_hot(labels, 10)).sum(-1).mean()

    def mlp_train(layers: list[Any], x: Any, labels: Any) -> Any:
        value, slopes = jax.value_and_grad(loss)(layers, x, labels)
        return value, [layer - 0.1 * slope for layer, slope in zip(layers, slopes, strict=True)]

    return mlp_train, (layers, draw.data(128, 256), np.arange(128, dtype=np.int32) % 10)


def nbody() -> Example:
    """Four steps of 512 bodies under softened gravity."""
    jax, draw = _jax(), _Draw()

    def step(_: Any, state: tuple[Any, Any]) -> tuple[Any, Any]:
        position, velocity = state
        offset = position[None] - position[:, None]
        pull = offset * jax.lax.rsqrt((offset**2).sum(-1, keepdims=True) + 0.1) ** 3
        velocity = velocity + 0.01 * pull.mean(1)
        return position + 0.01 * velocity, velocity

    def nbody(position: Any, velocity: Any) -> Any:
        return jax.lax.fori_loop(0, 4, step, (position, velocity))

    return nbody, (draw.data(512, 3), draw.data(512, 3))


MODELS: dict[str, Callable[[], Example]] = {
    "jax-convnet": convnet,
    "jax-lstm": lstm,
    "jax-mlp-train": mlp_train,
    "jax-nbody": nbody,
    "jax-transformer": transformer,
    "jax-two-branch": two_branch,
}
