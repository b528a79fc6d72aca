"""Plans that cut the batch into shards, with a share for each device that follows its speed."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from placement.envs.costs.data_sizes import sized_by
from placement.envs.costs.sharded import ShardedProblem
from placement.envs.executors.backends import is_accelerator
from placement.envs.problem.plan import Plan, Stage
from placement.envs.problem.problem import Problem
from placement.graphs.formats.dims import top_of
from placement.graphs.ops import RUN
from placement.graphs.support.errors import InputError

DEVICE_SETS = 2  # the most that are tried
FINEST_SHARES = 16  # finer ones suit too few of a range's sizes
EVEN_SPEEDS = 1.1
UNEVEN = 1.04  # once a shard is this much larger than its share, most of the gain is gone


def shard_plans(problem: Problem, limit: float) -> Iterator[tuple[ShardedProblem, Plan]]:
    """A shard on each device, for the best few sets of devices that are predicted to take under `limit`."""
    cluster = problem.cluster
    named_ops = any(rule.ops or rule.pattern for rule in (*cluster.pins, *cluster.together))
    overlaps = problem.objective == "latency" and cluster.execution == "concurrent"
    if problem.graph.source.format != "onnx" or named_ops or not overlaps:
        return
    if problem.tables.has_memory_limit and sized_by(problem.graph, RUN):  # a shard's sizes would be guesses
        return
    from placement.graphs.rewrites.shards import batch_dim, shard_sizes

    if (dim := batch_dim(problem.graph)) is None:
        return
    batch = top_of(problem.graph.source.dims)[dim]
    whole = np.where(problem.allowed, problem.seconds, np.inf).sum(axis=0)
    predicted: dict[tuple[tuple[int, int], ...], float] = {}
    for members in _device_sets(problem, np.isfinite(whole) & (whole > 0)):
        shares = {
            device: n for device, n in zip(members, apportion(batch, 1 / whole[members]), strict=True) if n
        }
        if len(shares) > 1:
            rows = shard_sizes(batch, list(shares.values()))
            predicted[tuple(shares.items())] = max(whole[list(shares)] * rows / batch)
    for chosen in sorted(predicted, key=predicted.__getitem__)[:DEVICE_SETS]:
        if predicted[chosen] <= limit:
            rewrite = {"kind": "shards", "dim": dim, "shares": [share for _, share in chosen]}
            try:
                sharded = ShardedProblem(problem, [rewrite])
            except InputError:  # the graph does not show that the rows are independent
                return
            yield sharded, _one_each(sharded, [cluster.names[device] for device, _ in chosen])


def _device_sets(problem: Problem, able: np.ndarray) -> Iterator[list[int]]:
    """The accelerators alone; then, for each runtime and number of cores, with CPU devices added.

    Those have at most that many cores and share none, the widest first.
    """
    devices = {number: device for number, device in enumerate(problem.cluster.devices) if able[number]}
    apart = [number for number, device in devices.items() if is_accelerator(device) or not device.cores]
    yield apart
    core_sets = sorted(devices.keys() - apart, key=lambda number: (-len(devices[number].cores), number))
    for backend, width in dict.fromkeys((devices[n].backend, len(devices[n].cores)) for n in core_sets):
        members: list[int] = []
        for number in core_sets:
            cores = set(devices[number].cores)
            is_free = all(cores.isdisjoint(devices[member].cores) for member in members)
            if devices[number].backend == backend and len(cores) <= width and is_free:
                members.append(number)
        yield members + apart


def apportion(batch: int, speeds: np.ndarray) -> list[int]:
    """Whole shares of a batch, in lowest terms. A device that would only delay the others gets 0."""
    if not len(speeds) or (len(speeds) <= batch and speeds.max() <= EVEN_SPEEDS * speeds.min()):
        return [1] * len(speeds)
    shares = np.zeros(len(speeds), int)
    for _ in range(min(batch, FINEST_SHARES)):
        shares[np.argmin((shares + 1) / speeds)] += 1
    return (shares // math.gcd(*shares)).tolist()


def _one_each(sharded: Problem, devices: Sequence[str]) -> Plan:
    """Slicing and joining are stages of their own, so that equal shards can share one session."""
    from placement.graphs.rewrites.shards import JOIN, TAKE, shard_of

    runs: list[list[str]] = [[] for _ in range(len(devices) + 2)]
    for op in sharded.graph.position:
        found = shard_of(op)
        if found and not found[1].startswith(TAKE):
            runs[1 + found[0]].append(op)
        else:
            runs[-1 if op.startswith(JOIN) else 0].append(op)
    places = zip([devices[0], *devices, devices[0]], runs, strict=True)
    stages = [Stage(device, tuple(ops)) for device, ops in places if ops]
    return Plan(stages, rewrites=sharded.graph.source.rewrites)


def cuts_evenly(rewrite: Mapping[str, Any], batch: int) -> bool:
    """Whether each shard gets about its share. Three rows on two cores take as long as four."""
    from placement.graphs.rewrites.shards import shard_sizes

    rows, shares = np.array(shard_sizes(batch, rewrite["shares"])), np.array(rewrite["shares"])
    return bool(rows.all() and (rows <= UNEVEN * batch * shares / shares.sum()).all())


def uneven_batches(rewrite: Mapping[str, Any], low: int, high: int) -> list[tuple[int, int]]:
    """The runs of sizes from `low` to `high` that do not cut evenly."""
    always_even = math.ceil(sum(rewrite["shares"]) / (UNEVEN - 1))
    runs: list[tuple[int, int]] = []
    for batch in range(low, min(high, always_even) + 1):
        if not cuts_evenly(rewrite, batch):
            runs.append((runs.pop()[0] if runs and runs[-1][1] == batch - 1 else batch, batch))
    return runs
