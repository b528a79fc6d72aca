"""Version 1 policies of the design `sweeps`: a head for each regime, on some columns and with no encoder."""

from dataclasses import dataclass

import numpy as np

from placement.budget import Budget
from placement.envs.gym.construct.state import (
    OP_COLUMNS,
    OPTION_COLUMNS,
    PRIORITY_TERMS,
    Openings,
    Sweep,
    Sweeper,
)
from placement.envs.gym.construct.sweep import begin
from placement.envs.plan import Plan
from placement.envs.problem import Problem
from placement.envs.simulator.growing.state import REGIMES
from placement.graphs.errors import InputError
from placement.graphs.files import PathLike
from placement.graphs.loops import compiled
from placement.learn.compiled import HeadWeights, new_walk, play_episodes
from placement.learn.policy_file import PolicyFile
from placement.placers.sweep import sweeps_in_runs

READ_OPTIONS = [
    OPTION_COLUMNS.index(name)
    for name in (
        *OPTION_COLUMNS[: OPTION_COLUMNS.index("join_moved") + 1],
        *OPTION_COLUMNS[OPTION_COLUMNS.index("was_here") : OPTION_COLUMNS.index("worst_path_tie") + 1],
    )
]
READ_STEPS = list(range(OP_COLUMNS.index("is_tied") + 1))
UNITS = 16
# A regime's weights are one vector: linear, from options, from steps, to the score, and the priority's.
SIZES = len(READ_OPTIONS), len(READ_OPTIONS) * UNITS, len(READ_STEPS) * UNITS, UNITS, 2 * PRIORITY_TERMS
RUN_LENGTH = 6
NOISE = 0.04  # on the weights, after the first run


@compiled
def _begin(s: Sweep, opening: bool) -> None:
    begin(s, opening)


def _unpack(weights: np.ndarray) -> tuple[HeadWeights, np.ndarray]:
    """Its scores are costs, so their signs turn."""
    linear, from_option, from_step, to_score, priority = np.split(weights, np.cumsum(SIZES)[:-1])
    shapes = (
        (len(OPTION_COLUMNS), UNITS),
        (len(OP_COLUMNS), UNITS),
        UNITS,
        (1, len(OPTION_COLUMNS)),
        (1, UNITS),
        (2, UNITS),
    )
    head = HeadWeights(*(np.zeros(shape, np.float32) for shape in shapes))
    head.from_option[READ_OPTIONS], head.from_step[READ_STEPS] = (
        from_option.reshape(-1, UNITS),
        from_step.reshape(-1, UNITS),
    )
    head.to_logit[:], head.linear[0, READ_OPTIONS] = -to_score, -linear
    return head, priority.reshape(2, -1)


@dataclass(frozen=True, eq=False)
class SweepPolicy:
    """A Placer. It scores each of its sweeps once, and returns the best."""

    stored: PolicyFile

    method = "pretrained"

    def __call__(self, problem: Problem, budget: Budget) -> Plan:
        rng, (count, width) = np.random.default_rng(budget.seed), problem.seconds.shape
        ops = np.arange(count)
        for s, run, opening in sweeps_in_runs(budget, Openings(problem, Sweeper(problem)), RUN_LENGTH):
            noise = rng.standard_normal(sum(SIZES), np.float32) * (NOISE if run else 0)
            head, s.priority[:] = _unpack(self.stored.tensors[REGIMES[s.grown.regime]] + noise)
            _begin(s, opening)
            walk = new_walk(ops, ops[None], 0 * ops[None], np.zeros((1, count)), width, 0, 0)
            play_episodes(s, np.array([s.address]), head, walk)
        return budget.best_plan()

    def save(self, path: PathLike) -> None:
        self.stored.save(path)


def restore(stored: PolicyFile, **parts: object) -> SweepPolicy:
    if parts:
        raise InputError(f"a policy of this design takes no {min(parts)}")
    rows = stored.take(dict.fromkeys(REGIMES, (sum(SIZES),)))
    if any(row.dtype != np.float32 for row in rows.values()):
        raise InputError("the policy is damaged: its weights are not float32")
    return SweepPolicy(stored)
