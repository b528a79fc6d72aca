"""Seeded clusters of many sizes, speeds and links, for training and testing policies."""

import random
from dataclasses import replace

from placement.envs.problem.cluster import Cluster, Device, Link

MOST_DEVICES = 8


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    return low * (high / low) ** rng.random()


def random_cluster(seed: int | str, devices: int | None = None, slowest: float | None = None) -> Cluster:
    """Two to eight accelerators, equal or not, on one bus or on faster islands within it."""
    rng = random.Random(f"cluster/{seed}")

    count = devices or rng.choice([2, 2, 3, 4, 4, 4, 4, 5, 6, MOST_DEVICES])
    slowest = slowest or rng.choice([1.0, 1.0, 0.4, 0.15, 0.05])
    speeds = [1.0] + [log_uniform(rng, slowest, 1.0) for _ in range(count - 1)]
    rng.shuffle(speeds)
    members = [Device(f"gpu{i}", speed=speed) for i, speed in enumerate(speeds)]
    link = Link(bandwidth=log_uniform(rng, 2e9, 100e9), latency=log_uniform(rng, 2e-6, 100e-6))
    pairs = {}
    if count > 2 and rng.random() < 0.15:
        island, fast = (
            rng.randint(2, count - 1),
            replace(link, bandwidth=link.bandwidth * log_uniform(rng, 2, 10)),
        )
        for i, source in enumerate(members):
            for j, target in enumerate(members):
                if i != j and i // island == j // island:
                    pairs[source.name, target.name] = fast
    return Cluster(members, link, pairs)
