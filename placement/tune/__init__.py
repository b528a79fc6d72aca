"""The compiler autotuner: search XLA's settings for a JAX program, confirm the best, and keep it current."""
