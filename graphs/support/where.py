"""A choice that rules can make both on arrays, from Python, and on numbers, in compiled loops."""

from typing import Any

import numpy as np


def where(condition: Any, chosen: Any, otherwise: Any) -> Any:
    """Numba's `np.where` would allocate, so compiler/binding.py gives this a form of its own."""
    return np.where(condition, chosen, otherwise)[()]
