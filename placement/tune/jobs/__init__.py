"""The tuner's half that runs inside jobs: naming a JAX program, looking it up, and recording its use."""
