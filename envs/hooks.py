"""What `placement` lends to `envs`, which may not import it. Each is a name, so that it loads when used."""

# Compiles a JAX stage. `placement` puts the tuner's `jit` here, so that stages get their tuned flags.
stage_jit = "jax:jit"
