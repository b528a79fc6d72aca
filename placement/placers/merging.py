"""Fewer stages, where that is no slower. Staging cuts wherever it may overlap, and a search scatters the ops
that cost nothing; but on real devices each stage has a price, whatever the cluster says.
"""

from collections.abc import Iterator

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.problem.tables import Tables
from placement.envs.simulator.batch import (
    count_violations,
    objective_seconds,
    read_plan,
    steps_of,
    write_plan,
)
from placement.envs.simulator.memory import measure_memory
from placement.envs.simulator.staging import make_stages, sort_by_stage
from placement.envs.simulator.state import State, new_state
from placement.graphs.arrays import GraphArrays
from placement.graphs.support.loops import compiled, sized
from placement.placers.budget import Budget, Candidate, rounded

SIMULATED_OPS = 4e6
TRIALS_PER_STAGE = 4


def merge_trials(problem: Problem) -> int:
    """The most evaluations that merging spends."""
    return int(SIMULATED_OPS / (len(problem.graph) + 1000))


def merge_stages(problem: Problem, budget: Budget) -> None:
    """Improve the budget's best plan: empty the devices that add nothing, then join stages."""
    if not (budget.candidates and budget.candidates[0].feasible and budget.candidates[0].stages > 1):
        return
    _empty_devices(problem, budget)
    best, trials = budget.candidates[0], min(merge_trials(problem), budget.evaluations_left)
    if best.stages == 1 or budget.exhausted:
        return
    stages = _Stages(problem, best, min(trials, TRIALS_PER_STAGE * best.stages))
    for trial, (stage, target) in enumerate(stages.joins(), 1):
        stages.try_join(stage, target)
        budget.count(1)
        if trial == trials or budget.exhausted:
            break
    if stages.count < best.stages:
        budget.keep(stages.candidate())


def _empty_devices(problem: Problem, budget: Budget) -> None:
    """Try each device's ops on the busiest device, those of the least busy first."""
    devices = budget.candidates[0].devices
    load = np.bincount(devices, problem.seconds[np.arange(len(devices)), devices])
    *others, busiest = sorted(np.unique(devices).tolist(), key=load.__getitem__)
    for here in others:
        best = budget.candidates[0]
        if budget.exhausted:
            return
        budget.evaluate(np.where(best.devices == here, busiest, best.devices), best.order)


@compiled
def _score_stages(
    g: GraphArrays, t: Tables, s: State, device: np.ndarray, order: np.ndarray, count: int
) -> float:
    """The seconds of the plan that `s.stage_of` gives; inf if it breaks a rule or a cap."""
    sort_by_stage(s, device, order, count)
    return np.inf if count_violations(t, s, count, device) else objective_seconds(g, t, s, count)


def compile_merging(problem: Problem) -> None:
    g, t, ops = problem.graph.arrays, problem.tables, np.arange(len(problem.graph), dtype=np.int32)
    _score_stages(g, t, new_state(g, t), np.zeros_like(ops), ops, 1)


class _Stages:
    """A plan as a stage number for each op."""

    def __init__(self, problem: Problem, start: Candidate, trials: float) -> None:
        self.problem, self.g, self.t = problem, problem.graph.arrays, problem.tables
        self.steps = trials * steps_of(self.g)
        self.state = write_plan(problem, start.plan) if start.plan else new_state(self.g, self.t)
        if not start.plan:
            sized(make_stages, steps_of(self.g) / 3)(self.g, self.t, self.state, start.devices, start.order)
        self.stage_of, self.order = self.state.stage_of.copy(), self.state.ops.copy()
        self.devices, self.seconds, self.count = start.devices, start.seconds, int(self.stage_of.max()) + 1
        self.edges = self.g.edges

    def joins(self) -> Iterator[tuple[int, int]]:
        """Pairs of a stage and its target to try, until a whole pass has joined none."""
        before = None
        while self.count != before:
            before = self.count
            for stage in reversed(range(before)):  # a join renumbers only the stages after it
                count = self.count
                for target in self._targets(stage):
                    yield stage, target
                    if self.count < count:
                        break

    def _targets(self, stage: int) -> Iterator[int]:
        """The stages that could take this one's ops: those beside it on its device, or in the data flow."""
        makers, readers = self.stage_of[self.edges]
        earliest = makers[(readers == stage) & (makers != stage)].max(initial=-1)
        latest = readers[(makers == stage) & (readers != stage)].min(initial=self.count)
        same_device = self.stage_of[self.devices == self.devices[np.argmax(self.stage_of == stage)]]
        previous, following = (
            same_device[same_device < stage].max(initial=-1),
            same_device[same_device > stage].min(initial=self.count),
        )
        for target in dict.fromkeys(map(int, (previous, following, earliest, latest))):
            if max(earliest, 0) <= target <= min(latest, self.count - 1):
                yield target

    def try_join(self, stage: int, target: int) -> None:
        moved = self.stage_of == stage
        devices = np.where(moved, self.devices[np.argmax(self.stage_of == target)], self.devices)
        stage_of = np.where(moved, np.int32(target), self.stage_of)
        stage_of -= stage_of > stage
        self.state.stage_of[:] = stage_of
        arrays = self.g, self.t, self.state
        seconds = sized(_score_stages, self.steps)(*arrays, devices, self.order, self.count - 1)
        if rounded(seconds) > rounded(self.seconds):
            return
        if self.state.may_overflow and sized(measure_memory, steps_of(self.g))(*arrays):
            return
        self.stage_of, self.devices, self.seconds, self.count = (
            stage_of,
            devices,
            float(seconds),
            self.count - 1,
        )
        self.order = self.state.ops.copy()

    def candidate(self) -> Candidate:
        self.state.stage_of[:] = self.stage_of
        sized(_score_stages, self.steps)(self.g, self.t, self.state, self.devices, self.order, self.count)
        plan = read_plan(self.problem, self.state, self.count)
        return Candidate(self.seconds, 0.0, 0, self.devices, self.order, plan, self.count)
