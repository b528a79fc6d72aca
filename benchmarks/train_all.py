"""Train one policy on every generated family."""

from benchmarks.family_training import main
from placement.graphs.families import FAMILIES

if __name__ == "__main__":
    main("all", list(FAMILIES), __doc__)
