"""Version 1 policies of the design `sweeps`: a head for each regime, on some columns and with no encoder."""

from dataclasses import dataclass

import numpy as np

from placement.envs.gym.construct.player import Player, PlayerWeights, new_player
from placement.envs.gym.construct.state import OP_COLUMNS, OPTION_COLUMNS, PRIORITY_TERMS, Openings, Sweeper
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator.growing.state import REGIMES, regime_of
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike
from placement.learn.policy_file import PolicyFile
from placement.placers.budget import Budget
from placement.placers.sweep import best_of_runs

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


def _unpack(weights: np.ndarray) -> tuple[PlayerWeights, np.ndarray]:
    """The player's weights and the priority's. The stored scores are costs, so a logit is minus a score."""
    linear, from_option, from_step, to_score, priority = np.split(weights, np.cumsum(SIZES)[:-1])
    head = PlayerWeights(
        from_option=np.zeros((len(OPTION_COLUMNS), UNITS), np.float32),
        from_step=np.zeros((len(OP_COLUMNS), UNITS), np.float32),
        to_logit=-to_score,
        linear=np.zeros((1, len(OPTION_COLUMNS)), np.float32),
        hidden=np.zeros((1, UNITS), np.float32),
    )
    head.from_option[READ_OPTIONS] = from_option.reshape(-1, UNITS)
    head.from_step[READ_STEPS] = from_step.reshape(-1, UNITS)
    head.linear[0, READ_OPTIONS] = -linear
    return head, priority.reshape(2, -1)


@dataclass(frozen=True, eq=False)
class SweepPolicy:
    """A Placer. It scores each of its sweeps once, and returns the best."""

    stored: PolicyFile

    method = "pretrained"

    def __call__(self, problem: Problem, budget: Budget) -> Plan:
        rng, (count, width) = np.random.default_rng(budget.seed), problem.seconds.shape
        weights = self.stored.tensors[REGIMES[regime_of(problem.tables)]]
        # Each op is a group of its own, all read row 0 of the weights, and each takes its likeliest device.
        leader, row_of, uniforms = np.arange(count)[None], np.zeros((1, count)), np.zeros((1, count))

        def with_noise(run: int) -> tuple[np.ndarray, Player]:
            noise = rng.standard_normal(sum(SIZES), np.float32) * (NOISE if run else 0)
            head, priority = _unpack(weights + noise)
            return priority, new_player(head, leader, row_of, uniforms, width, temperature=0, sure=0)

        return best_of_runs(budget, Openings(problem, Sweeper(problem)), RUN_LENGTH, with_noise)

    def save(self, path: PathLike) -> None:
        self.stored.save(path)


def restore(stored: PolicyFile, **parts: object) -> SweepPolicy:
    if parts:
        raise InputError(f"a policy of this design takes no {min(parts)}")
    rows = stored.take(dict.fromkeys(REGIMES, (sum(SIZES),)))
    if any(row.dtype != np.float32 for row in rows.values()):
        raise InputError("the policy is damaged: its weights are not float32")
    return SweepPolicy(stored)
