"""A program whose declared size decides whether it is slow, fast, wrong or as good as hung."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import placement as pl

FILE = Path(__file__)
SLOW, FAST, WRONG, HUNG = 3000, 60, 2, 2**31 - 1
X = np.linspace(0, 1, 64, dtype=np.float32)


def settle(x, rounds=SLOW):
    """Repeated cosines reach their fixed point within 60 rounds."""
    return x + jax.lax.fori_loop(0, rounds, lambda _, y: jnp.cos(y), x)


def sized(*rounds, **keywords):
    return pl.jit(settle, sizes={"rounds": rounds}, **keywords)


def quick():
    return sized(FAST), (X,)


def slower():
    return sized(SLOW * 10), (X,)


def many():
    """All its sizes but one are slower."""
    return sized(FAST, *range(SLOW * 5, SLOW * 5 + 20)), (X,)
