"""A batch of episodes: the state, the legal actions and the reward, behind both forms of an environment."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import numpy as np
from gymnasium import spaces

from placement.envs.gym.nodes import TINY_SECONDS
from placement.envs.gym.observation import box, flatten, fold_delays
from placement.envs.gym.options import EnvOptions
from placement.envs.gym.ordering import ORDERINGS
from placement.envs.gym.rendering import Gantt, empty_gantt, placed_gantt
from placement.envs.gym.scoring import Measurer, ScoredPlacement
from placement.envs.gym.source import Prepared, ProblemsLike, ProblemSource
from placement.envs.problem.problem import Problem
from placement.envs.simulator import Scores, evaluate
from placement.envs.simulator.growing import Growing
from placement.graphs.support.errors import InputError, unknown

SHARED = ("devices", "links", "problem")


class Episodes(ABC):
    """Each row has a problem of its own. A subclass gives the actions and the state.

    The reward is the same for all: `step` pays the change in a plan's value, which `score` works out.
    """

    id: ClassVar[str]
    defaults: ClassVar[EnvOptions] = EnvOptions()
    pads_nodes: ClassVar[bool] = True
    reset_options: ClassVar[tuple[str, ...]] = ("problem",)
    step_columns: ClassVar[Mapping[str, tuple[str, ...]]] = {}

    def __init__(self, count: int, source: ProblemsLike, options: Mapping[str, Any]) -> None:
        self.count, self.options = count, self.defaults.changed(options)
        if self.options.order == "sweep" and self.defaults.order != "sweep":
            raise InputError("only Construct-v0 has the order 'sweep'")
        self.source = self._make_source(source, options)
        self.layout = self.source.layout
        self.columns = {**self.layout.columns, **self.step_columns}
        # From a problem, devices and orders to their scores. A budget puts its own here, to count them.
        self.evaluate: Callable[[Problem, np.ndarray, np.ndarray], Scores] = partial(evaluate, threads=1)
        self.prepared: list[Prepared] = []  # by row
        self.scored: list[ScoredPlacement | None] = [None] * count  # the placement that was scored last
        self.done = np.ones(count, np.bool_)
        self.evaluations = np.zeros(count, np.int64)  # in this episode
        self._paid = np.zeros(count)  # the episode's rewards so far
        self._shown: dict[str, Any] = {}
        self._measurer = Measurer(self.options.measure if callable(self.options.measure) else None)

    def _make_source(self, source: ProblemsLike, given: Mapping[str, Any]) -> ProblemSource:
        """`given` are the options that the user named."""
        return ProblemSource(source, self.options, self.pads_nodes)

    @abstractmethod
    def action_space(self) -> spaces.Space: ...

    def action_words(self) -> str:
        """The action space, for a message."""
        return f"a device from 0 to {self.layout.devices - 1}"

    def flat_masks(self) -> np.ndarray:
        """(rows, choices) booleans: the masks of an action's parts, one after another."""
        return self.state()["action_mask"].astype(np.bool_).reshape(self.count, -1)

    def gantt(self, row: int) -> Gantt:
        """The row's schedule as it stands. Drawing it counts as no evaluation."""
        problem, placed = self.prepared[row].problem, self.scored[row]
        return empty_gantt(problem) if placed is None else placed_gantt(problem, placed.devices, placed.order)

    @abstractmethod
    def step_spaces(self) -> dict[str, spaces.Space]:
        """Of the part of an observation that `state` gives."""

    @abstractmethod
    def state(self) -> dict[str, np.ndarray]:
        """New arrays, with a row for each episode. `action_mask` is among them."""

    @abstractmethod
    def _begin(
        self, rows: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]
    ) -> None: ...

    @abstractmethod
    def _advance(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """Take the rows' actions and set `done`. Returns each episode's rewards so far, NaN if unchanged."""

    def begin(
        self, rows: np.ndarray, rngs: Sequence[np.random.Generator], options: Mapping[str, Any]
    ) -> None:
        """`rngs` has a generator for each of the rows."""
        for name in options:
            if name not in self.reset_options:
                raise InputError(unknown("reset option", name, self.reset_options))
        if (followed := self.followed(rows, options)) is None:
            drawn = self._draw(rngs, options.get("problem"))
        else:
            drawn = [self.prepared[row] for row in followed]
        before = self.prepared
        self.prepared = list(before or drawn)
        for row, prepared in zip(rows, drawn, strict=True):
            self.prepared[row] = prepared
        if self.prepared != before:
            self._shown = {}
        self.evaluations[rows], self._paid[rows] = 0, 0.0
        self._begin(rows, rngs, options)
        self.done[rows] = False

    def followed(self, rows: np.ndarray, options: Mapping[str, Any]) -> np.ndarray | None:
        """The row whose finished episode each of the rows goes on from, under the reset option `follow`."""
        follow = options.get("follow")
        if follow is None or follow is False:
            return None
        if "problem" in options or not (follow is True or self.count == 1 or follow in range(self.count)):
            raise InputError("follow must be True or the number of an environment, and keeps the problem")
        followed = rows if follow is True or self.count == 1 else np.full(len(rows), follow)
        if not (self.prepared and self.done[followed].all()):
            raise InputError("only a finished episode can be followed")
        return followed

    def _draw(self, rngs: Sequence[np.random.Generator], wanted: Any) -> list[Prepared]:
        """Generators in the same state draw the same problem, which is made once."""
        if wanted is not None:
            return [self.source.draw(rngs[0], wanted)] * len(rngs)
        if self.source.problems:
            return [self.source.draw(rng) for rng in rngs]
        made: dict[str, tuple[Prepared, Any]] = {}
        drawn = []
        for rng in rngs:
            if (key := str(rng.bit_generator.state)) not in made:
                made[key] = self.source.draw(rng), rng.bit_generator.state
            prepared, rng.bit_generator.state = made[key]
            drawn.append(prepared)
        return drawn

    def step(self, rows: np.ndarray, actions: np.ndarray) -> np.ndarray:
        """The rows' rewards. Dense or not, those of an episode sum to the value of its plan."""
        earned = self._advance(rows, actions)
        earned = np.where(np.isnan(earned), self._paid[rows], earned)
        rewards, self._paid[rows] = earned - self._paid[rows], earned
        return rewards

    def score(self, rows: np.ndarray, devices: np.ndarray, orders: np.ndarray | None = None) -> np.ndarray:
        """The values of placements of one problem: simulated, and with `measure` also timed."""
        prepared = self.prepared[rows[0]]
        if self.options.order in ORDERINGS:
            orders = ORDERINGS[self.options.order](prepared.problem, devices)
        elif orders is None:
            orders = np.arange(devices.shape[1])[None]  # one for all rows, so that it is checked once
        scores = self.evaluate(prepared.problem, devices, orders)
        columns = devices, np.broadcast_to(orders, devices.shape), *(column.tolist() for column in scores)
        unsplit = prepared.unsplit_seconds
        scored = [
            ScoredPlacement(own, order, seconds, excess, violations, False, unsplit)
            for own, order, seconds, excess, violations in zip(*columns, strict=True)
        ]
        if self.options.measure:
            scored = self._measurer.retime(prepared.problem, scored, prepared.unsplit_plan)
        for row, placed in zip(rows.tolist(), scored, strict=True):
            self.scored[row] = placed
        self.evaluations[rows] += 1
        seconds = np.array([self._with_penalties(prepared, placed) for placed in scored])
        return self.value(seconds, np.array([placed.unsplit_seconds for placed in scored]))

    def score_grown(self, rows: np.ndarray, schedules: Mapping[int, Growing]) -> np.ndarray:
        """The values of the rows' finished schedules, which ends their episodes."""
        values = np.zeros(len(rows))
        for _, places in self.by_problem(rows):
            grown = [schedules[row] for row in rows[places].tolist()]
            devices = np.stack([one.placement for one in grown])
            values[places] = self.score(rows[places], devices, np.stack([one.order for one in grown]))
        self.done[rows] = True
        return values

    def _with_penalties(self, prepared: Prepared, placed: ScoredPlacement) -> float:
        """Seconds. With no `memory_penalty`, a placement that breaks a limit is worse than all that fit."""
        if placed.feasible:
            return placed.seconds
        if (penalty := self.options.memory_penalty) is not None:
            return (
                placed.seconds + penalty * placed.excess_bytes / 1e9 + prepared.nodes.work * placed.violations
            )
        over = placed.excess_bytes / max(prepared.problem.tables.capacity.min(), 1.0)
        return placed.seconds + prepared.ceiling_seconds * (1 + over + placed.violations)

    def value(self, seconds: np.ndarray, unsplit: np.ndarray | float) -> np.ndarray:
        """What the rewards of a plan this slow sum to: by default, the unsplit time over its own.

        Near the unsplit time the three forms change at the same rate, so the same settings train under all.
        """
        relative = np.maximum(seconds, TINY_SECONDS) / unsplit
        if self.options.reward == "inverse":
            return 1 / relative
        return -relative if self.options.reward == "linear" else -2 * np.sqrt(relative)

    def by_problem(self, rows: np.ndarray) -> Iterator[tuple[Prepared, np.ndarray]]:
        """Each distinct problem of the rows, and its places among them."""
        places: dict[Prepared, list[int]] = {}
        for place, row in enumerate(rows.tolist()):
            places.setdefault(self.prepared[row], []).append(place)
        return ((prepared, np.array(found)) for prepared, found in places.items())

    def info(self, row: int) -> dict[str, Any]:
        """Of a finished episode."""
        placed = self.scored[row]
        assert placed is not None
        return {
            "measured_seconds" if placed.is_measured else "predicted_seconds": placed.seconds,
            "speedup": placed.unsplit_seconds / max(placed.seconds, TINY_SECONDS),
            "excess_bytes": placed.excess_bytes,
            "feasible": placed.feasible,
            "evaluations": int(self.evaluations[row]),
        }

    def observation_space(self) -> spaces.Space:
        every = self.layout.spaces() | self.step_spaces()
        if not self.options.flat:
            return spaces.Dict(every)
        rows = 1 if "node" in every else self.layout.nodes
        sizes = [int(np.prod(space.shape or 0)) for space in every.values()]
        return box(rows * len(self.columns["nodes"]) + sum(sizes) - 1)  # see `fold_delays`

    def observe(self) -> Any:
        """For all rows. The arrays that show the problems are read-only, so that steps can share them."""
        if not self._shown:
            shown = [prepared.observation for prepared in self.prepared]
            self._shown = {"graph": tuple(one["graph"] for one in shown)}
            for name in SHARED:
                self._shown[name] = np.stack([one[name] for one in shown])
                self._shown[name].flags.writeable = False
        observation = self._shown | self.state()
        return self._flatten(observation) if self.options.flat else observation

    def _flatten(self, observation: dict[str, Any]) -> np.ndarray:
        """One vector a row: every table, with the columns of the node in hand, or else of all nodes."""
        observation["problem"] = fold_delays(observation["problem"])
        tables = [values for name, values in observation.items() if name != "graph" and values.ndim > 1]
        rows = []
        for row, graph in enumerate(observation["graph"]):
            if "node" in observation:
                nodes = graph.nodes[observation["node"][row]]
            else:
                nodes = np.pad(graph.nodes, ((0, self.layout.nodes - len(graph.nodes)), (0, 0)))
            rows.append(flatten([nodes, *(table[row] for table in tables)]))
        return np.stack(rows)

    def close(self) -> None:
        self._measurer.close()
