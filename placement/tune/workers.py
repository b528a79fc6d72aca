"""The tuner's workers. Some compile and others execute. An accelerator is opened by one process only."""

from collections.abc import Callable, Sequence
from concurrent.futures import wait
from contextlib import closing
from functools import cached_property
from typing import Any, Self

from placement.envs.hardware.threads import core_count
from placement.envs.measure.workers import InProcessPool, Outcome, Pool
from placement.tune import xla
from placement.tune.jobs.identity import Target
from placement.tune.jobs.internals import held_accelerator
from placement.tune.jobs.store import FlagValue
from placement.tune.measuring import warm_up

GROUP_SIZE = 6  # candidates that share one timing of the default
MAX_PRESTARTED = 4
MIN_TIMEOUT = 60.0


class TuningWorkers:
    """Workers on this machine or a Ray cluster.

    `platform` defaults to JAX's choice on this machine, and to "cpu" on Ray. `ray_resource` keeps the
    workers to the nodes that have it. `timeout` replaces the limit that follows from the default's times.
    If this process already holds the accelerator there are no workers, and `in_process` is true.
    """

    def __init__(
        self,
        platform: str | None = None,
        *,
        ray: str | None = None,
        ray_resource: str | None = None,
        timeout: float | None = None,
    ) -> None:
        self.timeout = timeout
        self._ray = ray
        self._platform = platform or (None if ray is None else "cpu")
        self._env = {"JAX_PLATFORMS": "cpu"} if self._platform == "cpu" else {}
        self._resources = {ray_resource: 0.001} if ray_resource else {}
        if self._platform in ("gpu", "tpu"):
            self._resources[self._platform.upper()] = 1
        one_a_machine = ray is None or self._platform == "cpu"  # on Ray, accelerators get one each
        self.in_process = ray is None and self._platform != "cpu" and held_accelerator() is not None
        self.executors = (
            InProcessPool()
            if self.in_process
            else Pool(ray=ray, env=self._env, resources=self._resources, spread=one_a_machine)
        )
        self._checked: dict[tuple[str, FlagValue], str] = {}
        self._prestarted: list[Pool] = []

    @cached_property
    def target(self) -> Target:
        found: Target = self.executors.run(xla.find_target, self._platform).unwrap()
        return found

    @cached_property
    def compilers(self) -> Pool | InProcessPool:
        """An accelerator's compiler needs the device, which only one process can have."""
        if self.in_process or self.target.platform != "cpu":
            return self.executors
        size = None if self._ray else min(core_count(), GROUP_SIZE)
        return Pool(size, ray=self._ray, env=self._env, resources=self._resources)

    def refusals(self, pairs: Sequence[tuple[str, FlagValue]]) -> dict[tuple[str, FlagValue], str]:
        """The flag values that the installed compiler does not take, each with its reason."""
        asked = {
            pair: self.compilers.submit(xla.check_flag, self.target, *pair, timeout=MIN_TIMEOUT)
            for pair in pairs
            if pair not in self._checked
        }
        self._checked |= {pair: raise_worker_errors(future.result()).error for pair, future in asked.items()}
        return {pair: self._checked[pair] for pair in pairs if self._checked[pair]}

    def run_in_new_process(self, function: Callable[..., Any], *args: Any, **options: Any) -> Outcome:
        """Loading JAX takes longer than a timing, so several processes load it at once, between timings."""
        if self.in_process or self.target.platform != "cpu" or self._ray is not None:
            return self.executors.run(function, *args, fresh=True, **options)
        if not self._prestarted:
            self._prestarted = [Pool(1, env=self._env) for _ in range(min(core_count(), MAX_PRESTARTED))]
            wait([pool.submit(warm_up, "cpu") for pool in self._prestarted])
        with closing(self._prestarted.pop()) as pool:
            return pool.run(function, *args, **options)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for pool in (self.executors, *self._prestarted):
            pool.close()
        if "compilers" in vars(self):
            self.compilers.close()


def raise_worker_errors(outcome: Outcome) -> Outcome:
    """A lost worker or a bad setup is raised, so that it is not recorded as the candidate's failure."""
    if outcome.status == "lost" or outcome.refusal is not None:
        outcome.unwrap()
    return outcome
