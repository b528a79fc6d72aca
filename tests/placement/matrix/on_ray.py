"""What test_matrix.py runs inside the network namespace. It prints what it saw, as JSON."""

import json
from pathlib import Path

from tests.builders import write_task_graphs
from tests.envs.measure.workers.ray_cluster import two_nodes
from tests.envs.measure.workers.ray_scenarios import command

WORDS = "matrix", "mine", "--set", "updates=2", "--seeds", 1, "--test-budget", 2

if __name__ == "__main__":
    write_task_graphs("mine", 4)
    with two_nodes() as cluster:
        on_ray = "--ray", cluster.address, "--workers", 1, "-o", "study"
        seen = {"first": command(*WORDS, *on_ray), "again": command(*WORDS, *on_ray)}
    print(json.dumps(seen | {"files": sorted(path.name for path in Path("study").glob("runs/hsdag*/*"))}))
