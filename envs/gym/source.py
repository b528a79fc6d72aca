"""Where an environment's problems come from, and what it works out once for each."""

from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np

from placement.envs.gym.construct.state import Openings, Sweeper
from placement.envs.gym.nodes import TINY_SECONDS, Nodes
from placement.envs.gym.observation import ObservationLayout, edge_seconds, observe_problem
from placement.envs.gym.options import STRUCTURAL_FEATURES, EnvOptions
from placement.envs.gym.problems import Problems
from placement.envs.gym.problems import problems as default_problems
from placement.envs.gym.scoring import check_measurable
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import evaluate, plan_from
from placement.envs.simulator.growing.state import Direction, directions
from placement.graphs.support.errors import InputError, unknown

ProblemsLike = Problem | Sequence[Problem] | Callable[[np.random.Generator], Problem] | None

USUAL_MAX_DEVICES = 16  # when problems come from a function with no `max_devices`
KEPT_PROBLEMS = 16


class Prepared:
    """A problem as one environment shows and scores it."""

    def __init__(
        self, problem: Problem, nodes: Nodes, options: EnvOptions, layout: ObservationLayout
    ) -> None:
        self.problem, self.nodes, self._options, self._layout = problem, nodes, options, layout
        self._edges = edge_seconds(nodes)
        # Every op on its slowest device and every edge cut: no placement that fits is much slower.
        self.ceiling_seconds = nodes.seconds.max(axis=1).sum() + 2 * self._edges[0].sum() + nodes.work

    @cached_property
    def observation(self) -> dict[str, Any]:
        return observe_problem(self.nodes, self._edges, self._layout)

    @cached_property
    def openings(self) -> Openings:
        coarse = self.nodes.coarse
        if self._options.order == "sweep":
            return Openings(self.problem)
        order = np.arange(len(coarse.node_of))
        order = np.argsort(coarse.node_of, kind="stable") if self._options.order != "graph" else order
        return Openings(self.problem, Sweeper(self.problem, order, coarse.last_ops[coarse.node_of]))

    @cached_property
    def forward(self) -> Direction:
        return directions(self.problem)[0]

    @cached_property
    def _unsplit(self) -> tuple[np.ndarray, float]:
        """The best single device, as far as support and pins allow, whether or not the model fits."""
        count, width = self.problem.seconds.shape
        devices = self.nodes.keep_allowed(np.repeat(np.arange(width, dtype=np.int32)[:, None], count, axis=1))
        seconds = evaluate(self.problem, devices, threads=1).seconds
        return devices[seconds.argmin()], max(float(seconds.min()), TINY_SECONDS)

    @property
    def unsplit_seconds(self) -> float:
        return self._unsplit[1]

    @cached_property
    def unsplit_plan(self) -> Plan:
        return plan_from(self.problem, self._unsplit[0])


class ProblemSource:
    """`pads_nodes` says that the spaces have a place for each node. They are then made as small as can be."""

    def __init__(self, source: ProblemsLike, options: EnvOptions, pads_nodes: bool) -> None:
        source = default_problems() if source is None else source
        self.options = options
        self._function = source if callable(source) else None
        self.problems = [] if callable(source) else list(source) if isinstance(source, Sequence) else [source]
        if self._function is None and not self.problems:
            raise InputError("an environment needs one Problem or more, and the list is empty")
        for problem in self.problems:
            self._check(problem)
        self._first_nodes: Nodes | None = None
        most = options.max_nodes
        if pads_nodes and len(self.problems) == 1:
            self._first_nodes = self._make_nodes(self.problems[0], most)
            most = self._first_nodes.count
        elif pads_nodes and self.problems:
            most = min(most, max(len(problem.graph) for problem in self.problems))
        needed = max((len(problem.cluster) for problem in self.problems), default=None)
        devices = options.max_devices or needed or getattr(source, "max_devices", USUAL_MAX_DEVICES)
        self.layout = ObservationLayout(most, devices, self._features())
        known = source.count if isinstance(source, Problems) else len(self.problems)
        self._room = max(KEPT_PROBLEMS, known or 0)
        self._prepared: dict[Problem, Prepared] = {}

    @property
    def name(self) -> str:
        if self._function is None:
            return ", ".join(dict.fromkeys(problem.graph.name for problem in self.problems))
        return str(getattr(self._function, "__name__", None) or getattr(self._function, "name", "a function"))

    def _check(self, problem: object) -> None:
        if not isinstance(problem, Problem):
            raise InputError(f"an environment needs a Problem, not {type(problem).__name__}")
        if self.options.measure is True:
            check_measurable(problem)

    def _features(self) -> tuple:
        found = sorted(
            {name for problem in self.problems for op in problem.graph.ops for name in op.attributes}
        )
        if self.options.features is None:
            taken = {
                *STRUCTURAL_FEATURES,
                *ObservationLayout(1, USUAL_MAX_DEVICES, STRUCTURAL_FEATURES).columns["nodes"],
            }
            return (*STRUCTURAL_FEATURES, *(name for name in found if name not in taken))
        known = [*STRUCTURAL_FEATURES, *found]
        for name in self.options.features if self.problems else ():
            if isinstance(name, str) and name not in known:
                raise InputError(unknown("feature or node attribute", name, known))
        return tuple(self.options.features)

    def _make_nodes(self, problem: Problem, most: int) -> Nodes:
        return Nodes(problem, self.options.coarsening, most)

    def prepare(self, problem: Problem) -> Prepared:
        if problem not in self._prepared:
            if len(self._prepared) == self._room:
                del self._prepared[next(iter(self._prepared))]
            self._prepared[problem] = self._prepare(problem)
        return self._prepared[problem]

    def _prepare(self, problem: Problem) -> Prepared:
        if len(problem.cluster) > self.layout.devices:
            raise InputError(
                f"a problem has {len(problem.cluster)} devices, and the environment's spaces have room for "
                f"{self.layout.devices}; make it with a larger max_devices"
            )
        nodes = self._first_nodes
        if nodes is None or nodes.problem is not problem:
            nodes = self._make_nodes(problem, self.options.max_nodes)
        if nodes.count > self.layout.nodes:
            nodes = self._make_nodes(problem, self.layout.nodes)
        return Prepared(problem, nodes, self.options, self.layout)

    def draw(self, rng: np.random.Generator, wanted: Problem | int | None = None) -> Prepared:
        """`wanted` is a problem, or a place in the list."""
        problem: Any = wanted
        if isinstance(wanted, Integral):
            if not 0 <= int(wanted) < len(self.problems):
                raise InputError(f"there is no problem {wanted} in a list of {len(self.problems)}")
            problem = self.problems[wanted]
        elif wanted is None and self._function is not None:
            problem = self._function(rng)
        elif wanted is None:
            problem = self.problems[rng.integers(len(self.problems)) if len(self.problems) > 1 else 0]
        self._check(problem)
        return self.prepare(problem)
