"""The programs to time: the zoo's JAX models, and small functions that are mapped over a batch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from placement.graphs.zoo.jax_models import MODELS


class TimedProgram(NamedTuple):
    run: Callable[..., Any]  # run(chunk, *arrays); a chunk of None is the whole batch at once
    arrays: list[np.ndarray]
    batch: int  # 1 if it cannot be chunked


def _convolve(x: Array, filters: Array, stride: int = 1, dilation: int = 1, groups: int = 1) -> Array:
    axes = "HW"[: x.ndim - 1]
    spelling = (f"N{axes}C", f"{axes}IO", f"N{axes}C")
    steps, gaps = (stride,) * len(axes), (dilation,) * len(axes)
    return lax.conv_general_dilated(x[None], filters, steps, "SAME", None, gaps, spelling, groups)[0]


def _standardise(x: Array, axes: int | tuple[int, ...]) -> Array:
    return (x - x.mean(axes, keepdims=True)) * lax.rsqrt(x.var(axes, keepdims=True) + 1e-5)


def _attention(x: Array, keys: Array, values: Array) -> Array:
    weights = jax.nn.softmax(jnp.einsum("qhd,khd->hqk", x, keys))
    return jnp.einsum("hqk,khd->qhd", weights, values)


def _recurrence(x: Array, inward: Array, onward: Array) -> Array:
    def step(state: Array, item: Array) -> tuple[Array, Array]:
        state = jnp.tanh(item @ inward + state @ onward / 4)
        return state, state

    return lax.scan(step, jnp.zeros(len(onward)), x)[1]


def _experts(x: Array, gate: Array, experts: Array) -> Array:
    return jnp.einsum("te,teo->to", jax.nn.softmax(x @ gate), jnp.einsum("ti,eio->teo", x, experts))


def _pool(x: Array, scale: Array) -> Array:
    return lax.reduce_window(x * scale, -np.inf, lax.max, (3, 3, 1), (2, 2, 1), "SAME")


def _stencil(x: Array, rate: Array) -> Array:
    return x + rate * (sum(jnp.roll(x, shift, axis) for shift in (-1, 1) for axis in (0, 1)) - 4 * x)


def _rotary(x: Array, angles: Array) -> Array:
    left, right = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles)[:, None], jnp.sin(angles)[:, None]
    return jnp.concatenate([left * cos - right * sin, right * cos + left * sin], -1)


def _patches(x: Array, embed: Array) -> Array:
    return x.reshape(8, 8, 8, 8, 3).transpose(0, 2, 1, 3, 4).reshape(64, -1) @ embed


def _squeeze_excite(x: Array, down: Array, up: Array) -> Array:
    return x * jax.nn.sigmoid(jax.nn.relu(x.mean((0, 1)) @ down) @ up)


# name -> the function of one example, then the shapes of the batch of examples and of the weights
_FUNCTIONS: dict[str, tuple[Callable[..., Array], list[tuple[int, ...]]]] = {
    "attention": (_attention, [(32, 16, 4, 32), (128, 4, 32), (128, 4, 32)]),
    "bilinear": (
        lambda x, w, v: jnp.einsum("ti,oij,tj->to", x, w, x @ v),
        [(64, 8, 32), (16, 32, 48), (32, 48)],
    ),
    "conv-1d": (lambda x, k: jnp.tanh(_convolve(x, k, dilation=2)), [(32, 128, 32), (5, 32, 32)]),
    "conv-depthwise": (
        lambda x, k, w: jax.nn.relu(_convolve(x, k, groups=16)) @ w,
        [(16, 16, 16, 16), (3, 3, 1, 16), (16, 48)],
    ),
    "conv-strided": (lambda x, k: jax.nn.relu(_convolve(x, k, stride=2)), [(16, 32, 32, 16), (3, 3, 16, 32)]),
    "distances": (lambda x, y: ((x[:, None] - y) ** 2).sum(-1).min(-1), [(64, 16, 24), (96, 24)]),
    "experts": (_experts, [(32, 16, 64), (64, 8), (8, 64, 48)]),
    "gated-mlp": (
        lambda x, a, b, c: (jax.nn.silu(x @ a) * (x @ b)) @ c,
        [(64, 4, 128), (128, 256), (128, 256), (256, 128)],
    ),
    "instance-norm": (lambda x, s: _standardise(x, (0, 1)) * s, [(16, 32, 32, 24), (32, 32, 24)]),
    "layer-norm": (lambda x, s: _standardise(x + s, -1), [(64, 32, 192), (32, 192)]),
    "log-sum-exp": (lambda x, w: jax.nn.logsumexp(x @ w, -1), [(128, 4, 32), (32, 768)]),
    "max-pool": (_pool, [(16, 32, 32, 16), (32, 32, 16)]),
    "mixer": (lambda x, a, b: jax.nn.gelu(x.T @ a).T @ b, [(32, 48, 96), (48, 48), (96, 96)]),
    "patches": (_patches, [(32, 64, 64, 3), (192, 48)]),
    "recurrence": (_recurrence, [(32, 48, 64), (64, 96), (96, 96)]),
    "rotary": (_rotary, [(32, 64, 4, 64), (64, 32)]),
    "squeeze-excite": (_squeeze_excite, [(32, 16, 16, 64), (64, 16), (16, 64)]),
    "stencil": (_stencil, [(32, 96, 128), (96, 128)]),
}

NAMES = (*_FUNCTIONS, *MODELS)


def build(name: str) -> TimedProgram:
    if name in MODELS:
        model, arguments = MODELS[name]()
        leaves, tree = jax.tree.flatten(arguments)
        return TimedProgram(
            lambda _, *arrays: jax.tree.leaves(model(*jax.tree.unflatten(tree, arrays))), leaves, 1
        )
    function, shapes = _FUNCTIONS[name]

    def run(chunk: int | None, examples: Array, *weights: Array) -> list[Array]:
        def one(example: Array) -> Array:
            return function(example, *weights)

        return [jax.vmap(one)(examples) if chunk is None else lax.map(one, examples, batch_size=chunk)]

    random = np.random.default_rng(0)
    return TimedProgram(
        run, [random.standard_normal(shape, np.float32) / 4 for shape in shapes], shapes[0][0]
    )
