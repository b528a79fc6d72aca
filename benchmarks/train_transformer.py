"""Train a policy on generated transformers."""

from benchmarks.family_training import main

if __name__ == "__main__":
    main("transformer", ["transformer"], __doc__)
