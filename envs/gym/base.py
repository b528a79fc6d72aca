"""What the two environments share."""

from typing import Any

import gymnasium
import numpy as np
from gymnasium import spaces

from placement.envs.gym.nodes import MOST_NODES, Nodes
from placement.envs.gym.scoring import Scorer, Timer, Trials
from placement.envs.plan import Plan
from placement.envs.problem import Problem
from placement.envs.simulator import Scores, plan_from
from placement.graphs.errors import InputError, PlacementError
from placement.graphs.features import structural_features

PLACETO_MEMORY_PENALTY = 2.0  # seconds for each GB over the limits


def penalised_seconds(nodes: Nodes, scores: Scores, memory_penalty: float) -> np.ndarray:
    """Seconds, plus the memory penalty, plus the whole model's time for each broken stage cap or failure."""
    return scores.seconds + memory_penalty * scores.excess_bytes / 1e9 + nodes.work * scores.violations


class PlacementEnv(gymnasium.Env[dict[str, Any], Any]):
    """A coarsened problem, its fixed observation, and the scoring of a device for each node."""

    def __init__(
        self,
        problem: Problem,
        *,
        coarsening: str = "cuts",
        max_nodes: int = MOST_NODES,
        memory_penalty: float = PLACETO_MEMORY_PENALTY,
        measure: bool | Timer = False,
    ) -> None:
        if not isinstance(problem, Problem):
            raise InputError(f"an environment needs a Problem, not {type(problem).__name__}")
        if not 0 <= memory_penalty < np.inf:
            raise InputError(f"memory_penalty must be finite and 0 or more, not {memory_penalty}")
        self.problem = problem
        self._nodes = nodes = Nodes(problem, coarsening, max_nodes)
        self._scorer = Scorer(problem, measure)
        self._memory_penalty = memory_penalty
        self._latest: tuple[np.ndarray, Trials] | None = None
        self.node_of = nodes.coarse.node_of  # (ops,)
        self._fixed = {
            "features": structural_features(nodes.coarse),
            "seconds": nodes.seconds.astype(np.float32),
            "output_bytes": nodes.output_bytes.astype(np.float32),
            "held_bytes": nodes.held_bytes.astype(np.float32),
            "allowed": nodes.allowed.astype(np.int8),
            # Gymnasium's checker cannot read an empty array, so a graph with no edge shows a loop on node 0.
            "edges": nodes.coarse.edges if nodes.coarse.edges.size else np.zeros((2, 1), np.int64),
        }
        self.observation_space = spaces.Dict({name: _space_of(value) for name, value in self._fixed.items()})

    def _observe(self) -> dict[str, Any]:
        return {name: value.copy() for name, value in self._fixed.items()}

    def _score(self, choices: np.ndarray) -> float:
        devices = self._nodes.expand(choices[None])
        self._latest = devices[0], self._scorer(devices)
        return float(penalised_seconds(self._nodes, self._latest[1].scores, self._memory_penalty)[0])

    def _last_trial(self) -> tuple[np.ndarray, Trials]:
        if self._latest is None:
            raise PlacementError("nothing has been placed yet")
        return self._latest

    def _info(self) -> dict[str, Any]:
        scores = self._last_trial()[1].scores
        feasible = bool(scores.feasible[0])
        key = "measured_seconds" if self._scorer.measures and feasible else "predicted_seconds"
        excess = float(scores.excess_bytes[0])
        return {key: float(scores.seconds[0]), "excess_bytes": excess, "feasible": feasible}

    def plan(self) -> Plan:
        """The plan of the placement that was scored last."""
        devices, trials = self._last_trial()
        return plan_from(self.problem, devices, trials.orders[0])

    def close(self) -> None:
        self._scorer.close()


def _space_of(value: np.ndarray) -> spaces.Space:
    if value.dtype == np.int8:
        return spaces.MultiBinary(value.shape)
    return spaces.Box(min(0, value.min()), max(1, value.max()), value.shape, value.dtype.type)
