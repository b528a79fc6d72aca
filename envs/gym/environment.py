"""The two forms of an environment: one episode at a time, and a native vector of them."""

import copy
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple

import gymnasium
import numpy as np
from gymnasium import spaces
from gymnasium.utils import seeding
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from placement.envs.gym.episodes import Episodes
from placement.envs.gym.options import EnvOptions
from placement.envs.gym.rendering import RENDER_MODES, as_pixels, as_text
from placement.envs.gym.scoring import ScoredPlacement
from placement.envs.gym.source import Prepared, ProblemsLike
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import plan_from
from placement.graphs.support.errors import InputError, PlacementError, unknown

FIRST = np.zeros(1, np.int64)
METADATA = {"render_modes": list(RENDER_MODES), "render_fps": 8}


class EnvDescription(NamedTuple):
    """What a trainer needs to know of an environment, besides its observations and rewards."""

    id: str
    options: EnvOptions
    columns: dict[str, tuple[str, ...]]
    problems: str


class _Form:
    """What a user may ask of either form. A vector answers for its first row, unless one is named."""

    kind: ClassVar[type[Episodes]]
    episodes: Episodes
    render_mode: str | None

    def _open(
        self, count: int, problem: ProblemsLike, render_mode: str | None, options: dict[str, Any]
    ) -> None:
        if render_mode is not None and render_mode not in RENDER_MODES:
            raise InputError(unknown("render_mode", render_mode, RENDER_MODES))
        self.render_mode, self.episodes = render_mode, self.kind(count, problem, options)

    def _prepared(self, row: int = 0) -> Prepared:
        if self.episodes.prepared:
            return self.episodes.prepared[row]
        if len(self.episodes.source.problems) != 1:
            raise PlacementError("no problem has been drawn yet; call reset()")
        return self.episodes.source.prepare(self.episodes.source.problems[0])

    def _scored(self, row: int = 0) -> ScoredPlacement:
        if (placed := self.episodes.scored[row]) is None:
            raise PlacementError("nothing has been placed yet")
        return placed

    @property
    def problem(self) -> Problem:
        return self._prepared().problem

    @property
    def node_of(self) -> np.ndarray:
        """(ops,) each op's node."""
        return self._prepared().nodes.coarse.node_of

    @property
    def columns(self) -> dict[str, tuple[str, ...]]:
        """The names along the last axis of each table of an observation."""
        return self.episodes.columns

    @property
    def description(self) -> EnvDescription:
        episodes = self.episodes
        # The user's functions are left out, since it may have to be pickled in another process.
        options = replace(episodes.options, measure=bool(episodes.options.measure), features=None)
        return EnvDescription(episodes.id, options, episodes.columns, episodes.source.name)

    def placement(self, row: int = 0) -> tuple[np.ndarray, np.ndarray]:
        """The devices and the order that were scored last, as `pl.evaluate` takes them."""
        return self._scored(row).devices.copy(), self._scored(row).order.copy()

    def plan(self, row: int = 0) -> Plan:
        """The plan of the placement that was scored last."""
        return plan_from(self._prepared(row).problem, *self.placement(row))

    def _checked(self, actions: Any, space: spaces.Space, *count: int) -> np.ndarray:
        values = np.asarray(actions)
        width = space.nvec if isinstance(space, spaces.MultiDiscrete) else self.episodes.layout.devices
        is_shaped = values.dtype.kind in "iu" and values.shape == (*count, *(space.shape or ()))
        if not (is_shaped and values.min() >= 0 and (values < width).all()):
            raise InputError(f"an action needs {self.episodes.action_words()}, not {actions!r}")
        return values.astype(np.int64)

    def _rows_to_reset(self, options: dict[str, Any] | None) -> tuple[np.ndarray, dict[str, Any]]:
        """Those that Gymnasium's `reset_mask` marks, or else all; and the other options."""
        others, count = dict(options or {}), self.episodes.count
        if "reset_mask" not in others:
            return np.arange(count), others
        mask = np.atleast_1d(others.pop("reset_mask"))
        if mask.dtype != np.bool_ or mask.shape != (count,):
            raise InputError(f"reset_mask needs a boolean for each of the {count} environments, not {mask!r}")
        if not (self.episodes.prepared or mask.all()):
            raise InputError("the first reset must begin every environment, and reset_mask leaves some out")
        return np.flatnonzero(mask), others

    def _frame(self, row: int) -> Any:
        if not self.episodes.prepared:
            raise PlacementError("call reset() before render()")
        problem, gantt = self.episodes.prepared[row].problem, self.episodes.gantt(row)
        if self.render_mode == "ansi":
            return as_text(problem, gantt)
        return as_pixels(problem, gantt, self.episodes.layout.devices)


class PlacementEnv(_Form, gymnasium.Env[Any, Any]):
    metadata = METADATA

    def __init__(
        self, problem: ProblemsLike = None, *, render_mode: str | None = None, **options: Any
    ) -> None:
        self._open(1, problem, render_mode, options)
        self.action_space = self.episodes.action_space()
        self.observation_space = self.episodes.observation_space()

    def action_masks(self) -> np.ndarray:
        """The observation's mask, flat and as booleans, as sb3-contrib's MaskablePPO asks for it.

        In Schedule-v0 it is the op's mask followed by the device's.
        """
        return self.episodes.flat_masks()[0]

    def _observe(self) -> Any:
        observation = self.episodes.observe()
        if not isinstance(observation, dict):
            return observation[0]
        return {name: copy.deepcopy(values[0]) for name, values in observation.items()}

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Any, dict]:
        rows, options = self._rows_to_reset(options)
        if len(rows):
            super().reset(seed=seed)
            self.episodes.begin(FIRST, [self.np_random], options)
        return self._observe(), {}

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        actions = self._checked(action, self.action_space)[None]
        if self.episodes.done[0]:
            raise PlacementError("the episode is over; call reset()")
        reward, done = float(self.episodes.step(FIRST, actions)[0]), bool(self.episodes.done[0])
        return self._observe(), reward, done, False, self.episodes.info(0) if done else {}

    def render(self) -> Any:
        """A Gantt chart of the schedule so far."""
        return self._frame(0) if self.render_mode else None

    def close(self) -> None:
        self.episodes.close()


class PlacementVectorEnv(_Form, VectorEnv):
    """Rows that are given the same seed draw the same problem. A finished one resets at its next step."""

    metadata = METADATA | {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int = 1,
        problem: ProblemsLike = None,
        *,
        render_mode: str | None = None,
        **options: Any,
    ) -> None:
        if num_envs < 1:
            raise InputError(f"num_envs must be 1 or more, not {num_envs}")
        self.num_envs = num_envs
        self._open(num_envs, problem, render_mode, options)
        self.single_action_space = self.episodes.action_space()
        self.single_observation_space = self.episodes.observation_space()
        self._rngs: list[np.random.Generator] = []

    # Batching a space takes longer than a short episode, and our own policies never ask for it.
    @cached_property
    def action_space(self) -> spaces.Space:  # type: ignore[override]
        return batch_space(self.single_action_space, self.num_envs)

    @cached_property
    def observation_space(self) -> spaces.Space:  # type: ignore[override]
        return batch_space(self.single_observation_space, self.num_envs)

    @property
    def problems(self) -> list[Problem]:
        return [self._prepared(row).problem for row in range(self.num_envs)]

    def action_masks(self) -> np.ndarray:
        return self.episodes.flat_masks()

    def reset(
        self, *, seed: int | Sequence[int | None] | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Any, dict]:
        if seed is None or isinstance(seed, int):
            seed = [None if seed is None else seed + row for row in range(self.num_envs)]
        if len(seed) != self.num_envs:
            raise InputError(f"give one seed, or one for each of the {self.num_envs} environments")
        rows, options = self._rows_to_reset(options)
        self._rngs = self._rngs or [self.np_random] * self.num_envs  # rows that were never seeded share it
        for row in rows.tolist():
            if seed[row] is not None:
                self._rngs[row] = seeding.np_random(seed[row])[0]
        if len(rows):
            self.episodes.begin(rows, [self._rngs[row] for row in rows.tolist()], options)
        return self.episodes.observe(), {}

    def step(self, actions: Any) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        actions, episodes = self._checked(actions, self.single_action_space, self.num_envs), self.episodes
        if not self._rngs:
            raise PlacementError("call reset() before step()")
        over, live = np.flatnonzero(episodes.done), np.flatnonzero(~episodes.done)
        rewards = np.zeros(self.num_envs)
        if len(live):
            rewards[live] = episodes.step(live, actions[live])
        if len(over):
            episodes.begin(over, [self._rngs[row] for row in over], {})
        return self._outcome(rewards)

    def _outcome(self, rewards: np.ndarray) -> tuple[Any, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]:
        """What `step` returns."""
        truncated = np.zeros(self.num_envs, np.bool_)
        return self.episodes.observe(), rewards, self.episodes.done.copy(), truncated, self._infos()

    def _infos(self) -> dict[str, Any]:
        """Of the episodes that have just finished, in Gymnasium's form: `_name` marks the rows with a `name`.

        Its own `_add_info` gives the same, and takes a fifth of a step of OneShot-v1.
        """
        infos: dict[str, Any] = {}
        for row in np.flatnonzero(self.episodes.done).tolist():
            for name, value in self.episodes.info(row).items():
                if name not in infos:
                    infos[name] = np.zeros(self.num_envs, type(value))
                    infos[f"_{name}"] = np.zeros(self.num_envs, np.bool_)
                infos[name][row], infos[f"_{name}"][row] = value, True
        return infos

    def render(self) -> Any:
        """A Gantt chart for each environment."""
        return tuple(map(self._frame, range(self.num_envs))) if self.render_mode else None

    def close_extras(self, **_: Any) -> None:
        if hasattr(self, "episodes"):  # Gymnasium also closes one whose arguments were refused
            self.episodes.close()
