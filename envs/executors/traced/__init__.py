"""Running the plans of JAX and PyTorch models."""
