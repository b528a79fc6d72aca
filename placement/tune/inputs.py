"""Values for a program's inputs: the user's example as plain bytes, or made up from the shapes."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from placement.tune.jobs.program import Input
from placement.tune.jobs.stablehlo import numpy_type


def from_bytes(inputs: Sequence[Input], example: Sequence[bytes]) -> list[np.ndarray]:
    pairs = zip(inputs, example, strict=True)
    return [np.frombuffer(raw, numpy_type(kind.dtype)).reshape(kind.shape) for kind, raw in pairs]


def random_inputs(inputs: Sequence[Input]) -> Iterator[list[np.ndarray]]:
    """The same in every process: signed values, then positive ones, for programs with roots and logs."""
    for signed in (True, False):
        rng = np.random.default_rng(0)
        yield [_draw(kind, rng, signed) for kind in inputs]


def _draw(kind: Input, rng: np.random.Generator, signed: bool) -> np.ndarray:
    dtype = numpy_type(kind.dtype)
    if kind.dtype.startswith(("i", "ui")):  # 0 and 1 index any table; a lone number may be a divisor
        return np.array(rng.integers(2, size=kind.shape) if math.prod(kind.shape) > 1 else 1, dtype).reshape(
            kind.shape
        )
    # Scaled as weights are. Larger values make a deep network chaotic, and rounding would look like a bug.
    fan_in = max(math.prod(kind.shape[:-1]), 1)
    values = rng.standard_normal(kind.shape) / fan_in**0.5 if signed else rng.random(kind.shape) / fan_in
    if dtype.kind == "c":
        values = values * np.exp(1j * rng.random(kind.shape))
    return np.array(values, dtype)
