"""Running plans on real devices, and timing them."""

from placement.envs.executors.backends import find_backend, make_executor, unsplit_plan
from placement.envs.executors.interface import Backend, Executor, Runnable, Values
from placement.envs.executors.stopwatch import Stopwatch
from placement.envs.executors.timer import Measurement, time_interleaved
from placement.envs.executors.values import Comparison, compare_outputs, random_inputs

__all__ = [
    "Backend",
    "Comparison",
    "Executor",
    "Measurement",
    "Runnable",
    "Stopwatch",
    "Values",
    "compare_outputs",
    "find_backend",
    "make_executor",
    "random_inputs",
    "time_interleaved",
    "unsplit_plan",
]
