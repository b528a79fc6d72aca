"""The Numba side of loops.py. A loop's first call imports binding.py, and with it Numba."""
