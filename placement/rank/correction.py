"""A learned correction to the simulator. A plan is a configuration of each op, so the ranker reads it as it
does a layout; what it learns is the ratio of measured to predicted time.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from placement.envs.plan import Plan
from placement.envs.problem import Problem
from placement.envs.simulator import Schedule, simulate
from placement.graphs.errors import InputError
from placement.rank.configs import ConfigGraph
from placement.rank.metrics import kendall_tau
from placement.rank.ranker import Ranker
from placement.rank.training import train_ranker

FOLDS = 4
MARGIN = 0.05  # of Kendall tau; a smaller lead on a few dozen plans is mostly chance
# Small, because it learns from a few dozen plans while `place` waits.
SETTINGS: dict[str, Any] = {
    "model": "mlp",
    "loss": "mse",
    "steps": 120,
    "batch": 16,
    "width": 16,
    "other_segments": "fresh",
}


def _op_configs(problem: Problem, schedule: Schedule) -> np.ndarray:
    """(ops, 5): its device; whether it starts a stage; whether another stage, or another device, reads it;
    and how many quarters of its stage's time are predicted to overlap with other stages.
    """
    graph, stages = problem.graph, schedule.plan.stages
    stage_of, first = np.zeros(len(graph), np.int64), np.zeros(len(graph), np.bool_)
    for number, stage in enumerate(stages):
        stage_of[[graph.position[op] for op in stage.ops]] = number
        first[graph.position[stage.ops[0]]] = True
    device = np.array([problem.cluster.index(stage.device) for stage in stages])[stage_of]
    parent, child = graph.arrays.edges
    leaves = [
        np.isin(np.arange(len(graph)), parent[part[parent] != part[child]]) for part in (stage_of, device)
    ]
    starts, ends = schedule.starts, schedule.ends
    together = (np.minimum(ends[:, None], ends) - np.maximum(starts[:, None], starts)).clip(0).sum(1)
    overlap = np.rint(4 * (together / (ends - starts).clip(1e-12) - 1).clip(0, 1))
    return np.stack([device, first, *leaves, overlap[stage_of]], 1).astype(np.uint8).view(np.int8)


def describe_plans(problem: Problem, plans: Sequence[Plan]) -> tuple[ConfigGraph, np.ndarray]:
    """The plans as configurations, and the simulator's prediction for each."""
    arrays = problem.graph.arrays
    schedules = [simulate(problem, plan) for plan in plans]
    seconds = np.where(np.isfinite(problem.seconds), problem.seconds, 0)
    shares = len(seconds) * seconds / seconds.sum(0).clip(1e-12)  # 1 for an op of average cost
    _, types = np.unique([op.type for op in problem.graph.ops], return_inverse=True)
    graph = ConfigGraph(
        name=problem.graph.name,
        node_features=np.column_stack([shares, arrays.op_output_bytes]).astype(np.float32),
        opcodes=types.clip(max=255),
        edges=arrays.edges[::-1].T.astype(np.int64),
        configs=np.stack([_op_configs(problem, schedule) for schedule in schedules]),
        config_nodes=np.arange(len(seconds)),
        columns="placement-plans-1",
    )
    return graph, np.array([schedule.seconds for schedule in schedules]).clip(1e-12)


@dataclass(frozen=True)
class _Fit:
    ranker: Ranker | None  # None if the ratio never varied
    mean: float
    spread: float

    def log_ratios(self, graph: ConfigGraph) -> np.ndarray:
        return self.mean + self.spread * (self.ranker.score(graph) if self.ranker else np.zeros(len(graph)))


def _fit(graph: ConfigGraph, seed: int) -> _Fit:
    logs = np.log(graph.distinct().timed())
    ranker = train_ranker(graph, seed=seed, **SETTINGS) if np.ptp(logs) > 0 else None
    return _Fit(ranker, logs.mean(), logs.std())


@dataclass(frozen=True, eq=False)
class Correction:
    problem: Problem
    fits: list[_Fit]  # one for each fold; they are averaged
    measured: np.ndarray
    simulated: np.ndarray
    held_out: np.ndarray  # each measured plan's corrected time, from the fit that did not see it

    @property
    def proved(self) -> bool:
        """Whether it orders held-out measurements clearly better than the simulator alone."""
        alone = kendall_tau(self.simulated, self.measured)
        return kendall_tau(self.held_out, self.measured) > max(alone, 0) + MARGIN

    def predict(self, plans: Sequence[Plan]) -> np.ndarray:
        """Predicted seconds."""
        graph, simulated = describe_plans(self.problem, plans)
        return simulated * np.exp(np.mean([fit.log_ratios(graph) for fit in self.fits], 0))


def learn_correction(
    problem: Problem, plans: Sequence[Plan], seconds: Sequence[float], seed: int = 0
) -> Correction:
    """Cross-validate on measured plans."""
    if len(plans) != len(seconds) or len(plans) < 2 * FOLDS:
        raise InputError(f"a correction needs {2 * FOLDS} plans or more, each with its measured time")
    measured = np.array(seconds, np.float64)
    graph, simulated = describe_plans(problem, plans)
    graph = replace(graph, runtimes=measured / simulated)
    fold = np.random.default_rng(seed).permutation(len(plans)) % FOLDS
    fits, held_out = [], simulated.copy()
    for number in range(FOLDS):
        held = np.flatnonzero(fold == number)
        fits.append(_fit(graph.take(np.flatnonzero(fold != number)), seed))
        held_out[held] *= np.exp(fits[-1].log_ratios(graph.take(held)))
    return Correction(problem, fits, measured, simulated, held_out)
