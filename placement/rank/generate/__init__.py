"""Real ranking data from this machine: JAX programs timed under different layouts, flags and chunk sizes."""
