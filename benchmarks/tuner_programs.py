"""A program with a declared size, for benchmarks.tuner. The zoo's programs have only flags to tune."""

import jax
import jax.numpy as jnp
import numpy as np

import placement as pl


def attention(q, k, v, chunk=64):
    """`chunk` queries at a time, so that the whole matrix of scores is never held."""

    def attend(query):
        return jax.nn.softmax(k @ query * k.shape[-1] ** -0.5) @ v

    return jax.lax.map(attend, q, batch_size=chunk)


def chunked_attention():
    q, k, v = jnp.asarray(np.random.default_rng(0).standard_normal((3, 1024, 64), dtype=np.float32))
    return pl.jit(attention, sizes={"chunk": [8, 16, 32, 128, 256, 512, 1024]}), (q, k, v)
