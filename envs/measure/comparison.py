"""Whether two runs gave the same outputs, element by element."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass

import numpy as np

QUANTISED = "quantised"
# The error allowed, as a share of each element's scale, by the coarsest precision behind an output.
# Runtimes round quantised ops differently, and both are right.
TOLERANCES = {"f32": 1e-3, "tf32": 1e-2, "f16": 2e-2, "bf16": 6e-2, QUANTISED: 0.25}
PRECISION_OF_TYPE = {"float16": "f16", "bfloat16": "bf16"}
LEAST_SCALE = 1e-3  # of the largest element, up to 1: approximations such as a sigmoid's are no finer
SMALL_BESIDE = 100  # an element this many times under the usual size may be of another kind


@dataclass(frozen=True)
class Comparison:
    """By output."""

    errors: Mapping[str, float]  # of its worst element
    tolerances: Mapping[str, float]

    @property
    def mismatched(self) -> list[str]:
        return [name for name, error in self.errors.items() if not error <= self.tolerances[name]]

    @property
    def matches(self) -> bool:
        return not self.mismatched

    @property
    def worst(self) -> str | None:
        """The output that uses most of its tolerance."""
        return max(self.errors, key=lambda name: self.errors[name] / self.tolerances[name], default=None)

    @property
    def largest_error(self) -> float:
        return 0.0 if self.worst is None else self.errors[self.worst]

    @property
    def tolerance(self) -> float:
        return TOLERANCES["f32"] if self.worst is None else self.tolerances[self.worst]


def compare_outputs(
    found: Mapping[str, np.ndarray],
    expected: Mapping[str, np.ndarray],
    precisions: Iterable[str] = (),
    behind: Mapping[str, Collection[str]] | None = None,
) -> Comparison:
    """Floats may differ by what their precision allows; all else must be equal.

    `precisions` hold for every output. `behind` has further ones for single outputs.
    """
    errors, tolerances, common = {}, {}, ["f32", *precisions]
    for name, array in expected.items():
        own = [*common, PRECISION_OF_TYPE.get(array.dtype.name, "f32"), *(behind or {}).get(name, ())]
        tolerances[name] = max(TOLERANCES.get(precision, TOLERANCES["f32"]) for precision in own)
        errors[name] = _error(found[name], array, tolerances[name]) if name in found else math.inf
    return Comparison(errors, tolerances)


def _error(found: np.ndarray, expected: np.ndarray, tolerance: float) -> float:
    if found.shape != expected.shape:
        return math.inf
    if expected.dtype.kind in "iubOSU":
        return 0.0 if np.array_equal(found, expected) else math.inf
    wide = np.complex128 if expected.dtype.kind == "c" else np.float64
    found, expected = found.astype(wide), expected.astype(wide)
    finite = np.isfinite(expected)
    if not np.array_equal(found[~finite], expected[~finite], equal_nan=True):
        return math.inf
    found, expected = found[finite], expected[finite]
    error = (np.abs(found - expected) / _scales(np.abs(expected), tolerance)).max(initial=0.0)
    return float(error) if np.isfinite(error) else math.inf


def _scales(sizes: np.ndarray, tolerance: float) -> np.ndarray:
    """Each element's own size, or the output's usual one where a sum may have cancelled to nearly nothing.

    The usual size is capped for each element, so that large values never hide a wrong small one.
    """
    largest = sizes.max(initial=0.0) or 1e-3
    if tolerance == TOLERANCES[QUANTISED]:  # a step of quantisation is a share of the largest value
        usual = largest
    else:
        usual = max(np.median(sizes[sizes > 0]) if sizes.any() else 0, LEAST_SCALE * min(largest, 1))
    cap = np.maximum(1, SMALL_BESIDE * sizes) * tolerance / TOLERANCES["f32"]
    return np.maximum(sizes, np.minimum(usual, cap))
