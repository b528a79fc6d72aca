"""Worker processes, on this machine or a Ray cluster, for work that may crash or hang or must be timed."""

from placement.envs.measure.workers.outcome import Outcome
from placement.envs.measure.workers.pool import InProcessPool, Pool

__all__ = ["InProcessPool", "Outcome", "Pool"]
