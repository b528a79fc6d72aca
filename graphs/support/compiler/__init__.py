"""The Numba side of loops.py. Only `binding` and the two types import Numba."""
