"""Train a policy on generated recommenders."""

from benchmarks.family_training import main

if __name__ == "__main__":
    main("recommender", ["recommender"], __doc__)
