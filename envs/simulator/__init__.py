"""The one simulator that scores every plan. docs/formats.md states the cost model."""

from placement.envs.simulator.batch import Scores, evaluate, plan_from, plan_to_arrays
from placement.envs.simulator.schedule import Schedule, Transfer, simulate

__all__ = ["Schedule", "Scores", "Transfer", "evaluate", "plan_from", "plan_to_arrays", "simulate"]
