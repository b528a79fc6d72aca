"""This machine's devices, and the catalogue of those that a cluster can name."""
