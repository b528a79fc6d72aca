"""Train a policy on generated convolutional networks."""

from benchmarks.family_training import main

if __name__ == "__main__":
    main("cnn", ["cnn"], __doc__)
