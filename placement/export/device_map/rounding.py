"""From a plan, which may cut anywhere, to the nearest placement that cuts only where accelerate can."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import Schedule, plan_from, simulate
from placement.export.device_map.borders import MAIN, Borders, ModuleTree
from placement.graphs.support.errors import InfeasibleError


@dataclass(frozen=True)
class Rounded:
    devices: dict[str, str]  # by module or tensor; MAIN gives the main device
    schedule: Schedule


def round_plan(problem: Problem, plan: Plan, preference: list[str]) -> Rounded:
    """Of the devices in use, accelerate makes the first in `preference` the main one."""
    rounding = _Rounding(problem, plan, preference)
    if len(set(plan.devices.values())) == 1:
        return Rounded({MAIN: plan.stages[0].device}, simulate(problem, plan))
    keys, _ = rounding.refine(set(rounding.tree.parts(MAIN)), list(rounding.tree.parts(MAIN)))
    borders = rounding.tree.borders(keys)
    chosen, schedule = rounding.fit(borders)
    if len(set(schedule.plan.devices.values())) == 1:
        raise InfeasibleError(
            "the plan cannot be a device map: at the module borders that are safe to cut, all of it falls on "
            f"{schedule.plan.stages[0].device}. {rounding.obstacle(keys)}"
        )
    if not schedule.feasible:
        raise InfeasibleError(
            "the plan cannot be a device map: with its cuts moved to the module borders that are safe, "
            f"{'; '.join(schedule.violations)}. {rounding.obstacle(keys)}"
        )
    return Rounded({key: chosen[group] for key, group in borders.groups.items()}, schedule)


class _Rounding:
    def __init__(self, problem: Problem, plan: Plan, preference: list[str]) -> None:
        graph = problem.graph
        self._problem, self._wanted, self._program = problem, plan.devices, graph.source.model
        self._main = next(name for name in preference if name in self._wanted.values())
        self.tree = ModuleTree(self._program)
        # An op matters by its share of the time and of the weights.
        seconds, held = problem.seconds.min(axis=1), graph.arrays.op_weight_bytes
        shares = seconds / (seconds.sum() or 1) + held / (held.sum() or 1) + 1e-6
        self._share = dict(zip(graph.position, shares.tolist(), strict=True))
        self._inside: dict[str, set[str]] = defaultdict(set)  # a module -> the devices that its ops want
        self._users: dict[str, str] = {}  # a module -> an op whose weights it prepares
        for name, step in self._program.ops.items():
            self._users |= {module: name for part in self._program.chain([step]) for module in part.modules}
            for module in step.modules:
                self._inside[module].add(self._wanted[name])

    def _votes(self, borders: Borders) -> dict[str, dict[str, float]]:
        votes: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
        for op, group in borders.ops.items():
            votes[group][self._wanted[op]] += self._share[op]
        for key, op in self._users.items():  # a module that only prepares weights has no op of its own
            if key in borders.groups:
                votes[borders.groups[key]][self._wanted[op]] += 1e-12
        return votes

    def _choose(self, borders: Borders) -> dict[str, str]:
        """Each group's device: the one that most of it wants."""
        chosen = dict.fromkeys(borders.groups.values(), self._main)
        chosen |= {group: max(votes, key=votes.__getitem__) for group, votes in self._votes(borders).items()}
        return chosen | {borders.groups[MAIN]: self._main}

    def _agreement(self, keys: set[str]) -> float:
        borders = self.tree.borders(keys)
        chosen = self._choose(borders)
        return sum(self._share[op] for op, group in borders.ops.items() if chosen[group] == self._wanted[op])

    def refine(self, keys: set[str], modules: list[str]) -> tuple[set[str], float]:
        """Open each of the modules that the plan cuts through, if that brings the map nearer to it."""
        best = self._agreement(keys)
        for module in modules:
            if len(self._inside[module]) > 1 and (parts := list(self.tree.parts(module))):
                opened, agreement = self.refine(keys - {module} | set(parts), parts)
                if agreement > best + 1e-9:
                    keys, best = opened, agreement
        return keys, best

    def _simulate(self, borders: Borders, chosen: dict[str, str]) -> Schedule:
        problem = self._problem
        devices = [problem.cluster.index(chosen[borders.ops[op]]) for op in problem.graph.position]
        return simulate(problem, replace(plan_from(problem, np.array(devices)), objective=problem.objective))

    def fit(self, borders: Borders) -> tuple[dict[str, str], Schedule]:
        """While a limit is broken, try the groups that the plan divided on their other devices."""

        def overrun(option: tuple[dict[str, str], Schedule]) -> tuple[int, int]:
            return len(option[1].violations), option[1].excess_bytes

        chosen = self._choose(borders)
        best = chosen, self._simulate(borders, chosen)
        votes = self._votes(borders)
        moves = [
            {g: device}
            for g in votes
            if len(votes[g]) > 1 and g != borders.groups[MAIN]
            for device in votes[g]
        ]
        while moves and not best[1].feasible:
            options = [(moved := best[0] | move, self._simulate(borders, moved)) for move in moves]
            if overrun(better := min(options, key=overrun)) >= overrun(best):
                break
            best = better
        return best

    def obstacle(self, keys: set[str]) -> str:
        """One reason why the plan's own cuts cannot be kept."""
        if divided := sorted(key for key in keys if len(self._inside[key]) > 1):
            return f"The plan cuts through {divided[0]!r}, and no border inside it is safe to cut."
        wanted = defaultdict(set, {**self._inside, MAIN: {self._main}})
        ties = self.tree.borders(keys).ties
        parted = [why for why, pair in ties.items() if len(wanted[pair[0]] | wanted[pair[1]]) > 1] or list(
            ties
        )
        if not parted:
            return f"accelerate gives the inputs, and so the root module's own ops, to {self._main}."
        first, second = (repr(key) if key else "the inputs" for key in ties[parted[0]])
        return f"{first} and {second} must share a device, because of {parted[0]}."
