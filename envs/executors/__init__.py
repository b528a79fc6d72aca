"""Running plans on real devices."""

from placement.envs.executors.backends import find_backend, make_executor, unsplit_plan
from placement.envs.executors.interface import Backend, Executor, Runnable, Values
from placement.envs.executors.values import random_inputs

__all__ = [
    "Backend",
    "Executor",
    "Runnable",
    "Values",
    "find_backend",
    "make_executor",
    "random_inputs",
    "unsplit_plan",
]
