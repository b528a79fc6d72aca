"""Train a policy on generated recurrent networks."""

from benchmarks.family_training import main

if __name__ == "__main__":
    main("recurrent", ["recurrent"], __doc__)
