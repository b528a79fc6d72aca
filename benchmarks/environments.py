"""Steps a CPU second of the native vector environments: 64 environments, about 200 ops, random actions."""

import argparse
import time

import gymnasium as gym
import numpy as np

import placement as pl
from benchmarks.common import cluster_file, print_table

ENVIRONMENTS = 64


def rate(name, problem, seconds):
    """The resets between episodes count as time, and not as steps."""
    envs = gym.make_vec(f"placement/{name}", ENVIRONMENTS, problem=problem)
    actions = np.random.default_rng(0).integers(4, size=(16, *envs.action_space.shape))
    envs.reset(seed=0)
    while not envs.step(actions[0])[2].any():  # loads the compiled loops
        pass
    steps, turn, over, started = 0, 0, np.ones(ENVIRONMENTS, bool), time.process_time()
    while (taken := time.process_time() - started) < seconds:
        steps, turn = steps + int((~over).sum()), turn + 1
        over = envs.step(actions[turn % 16])[2]
    return f"{steps / taken:,.0f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3.0)
    args = parser.parse_args()
    cluster = pl.load_cluster(cluster_file("four-gpus"))
    sources = (
        pl.Problem(pl.load_graph("family:inception/test/0/200"), cluster),
        pl.problems(ops=200, cluster=cluster),
    )
    print_table(
        ("Environment", "One problem", "A new problem at each reset"),
        (
            (name, *(rate(name, source, args.seconds) for source in sources))
            for name in ("Construct-v0", "Schedule-v0", "Refine-v1", "OneShot-v1")
        ),
    )


if __name__ == "__main__":
    main()
