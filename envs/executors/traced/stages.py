"""What the JAX and PyTorch executors share: passing values between stages, and state."""

import os
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from placement.envs.executors.interface import Runnable, Values
from placement.envs.executors.runner.scheduler import IN_FLIGHT_PER_LANE, lane_key
from placement.envs.executors.runner.streams import pipelined
from placement.envs.executors.values import our_errors
from placement.envs.problem.plan import Plan
from placement.graphs.formats.traced.program import TracedPiece, TracedProgram
from placement.graphs.support.errors import InputError, PlacementError, some

Call = Callable[[Sequence[Any], Sequence[Any]], Sequence[Any]]  # (weights, inputs) -> outputs
Result = TypeVar("Result")


class Site(ABC):
    """One device, as its framework sees it."""

    name: str
    device: Any
    cores: Collection[int] = ()
    precision = "f32"

    @abstractmethod
    def put(self, values: Sequence[Any]) -> list[Any]:
        """The values on this device. Those that are here already are not copied."""

    @abstractmethod
    def compile(self, piece: TracedPiece) -> Call: ...

    @abstractmethod
    def wait(self, values: Sequence[Any]) -> None: ...

    def call(self, work: Callable[[], Result]) -> Result:
        """Do the work where this device's stages run."""
        return work()

    def keep(self, value: Any) -> Any:
        """A value to hold as state, which nothing outside can change."""
        return value


Boxes = dict[Site | None, dict[str, Any]]  # one request's values, by device; under None, its outputs


@dataclass
class Task:
    """One stage, with where its values come from and go to."""

    site: Site
    piece: TracedPiece
    call: Call
    weights: list[Any]
    arrivals: list[str]  # inputs that no earlier stage has brought to this device
    spent: list[str]  # inputs that no later stage of this device reads
    routes: list[list[Site | None]]  # for each output

    def run(self, boxes: Boxes) -> None:
        box = boxes[self.site]
        if self.arrivals:
            box.update(zip(self.arrivals, self.site.put([box[name] for name in self.arrivals]), strict=True))
        made = self.call(self.weights, [box[name] for name in self.piece.inputs])
        for name in self.spent:
            del box[name]
        for name, value, places in zip(self.piece.outputs, made, self.routes, strict=True):
            for place in places:
                boxes[place][name] = value


class TracedRunnable(Runnable):
    program: TracedProgram

    @abstractmethod
    def deliver(self, inputs: Values, outputs: Values) -> list[Any]:
        """The leaves of the model's result, on the device where its caller expects them."""

    def call_model(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """Take and return what the model itself does."""
        inputs = self.program.signature.bind(args, kwargs)
        return self.program.assemble(self.deliver(inputs, self(inputs)))


class Stages(TracedRunnable):
    """A plan of a traced program. Subclasses say how a request's tasks are started."""

    def __init__(
        self, program: TracedProgram, plan: Plan, sites: Mapping[str, Site], sequential: bool
    ) -> None:
        if described := sorted({stage.device for stage in plan.stages} - sites.keys()):
            raise InputError(f"the devices {some(described)} are described and have no backend to run on")
        self.program, self._sequential = program, sequential
        cuts = [(sites[stage.device], program.cut(stage.ops)) for stage in plan.stages]
        self.sites = list(dict.fromkeys(site for site, _ in cuts))
        self.precisions = {site.name: site.precision for site in self.sites}
        self._readers: dict[str, list[Site]] = {}
        for name, site in dict.fromkeys((name, site) for site, piece in cuts for name in piece.inputs):
            self._readers.setdefault(name, []).append(site)
        self.tasks = self._tasks(cuts)
        lanes = 1 if sequential else len({lane_key(site.name, site.cores) for site in self.sites})
        takes_turns = program.state or lanes == 1 < len(self.sites)
        self.process, self.depth = os.getpid(), 1 if takes_turns else IN_FLIGHT_PER_LANE * lanes
        self.hold(program.weights, program.placed)
        self._turn = threading.RLock()  # calls that change state, and the starts of all, go one at a time
        self.reset()

    def _tasks(self, cuts: Sequence[tuple[Site, TracedPiece]]) -> list[Task]:
        final = {*self.program.outputs, *self.program.updates.values()}
        last = {(site, name): i for i, (site, piece) in enumerate(cuts) for name in piece.inputs}
        here: set[tuple[Site, str]] = set()
        tasks = []
        for i, (site, piece) in enumerate(cuts):
            arrivals = [name for name in piece.inputs if (site, name) not in here]
            here.update((site, name) for name in (*piece.inputs, *piece.outputs))
            spent = [name for name in piece.inputs if last[site, name] == i]
            routes = [[*self._readers.get(name, ()), *[None] * (name in final)] for name in piece.outputs]
            tasks.append(Task(site, piece, site.compile(piece), [], arrivals, spent, routes))
        return tasks

    def hold(self, weights: Mapping[str, Any], placed: MutableMapping[Any, Any] | None = None) -> None:
        """Put these weights on the devices that use them, once on each. `placed` has copies to share."""
        placed = {} if placed is None else placed
        for site in self.sites:
            tasks = [task for task in self.tasks if task.site is site]
            names = list({name for task in tasks for name in task.piece.weights if name in weights})
            keys = {name: (site.device, id(weights[name])) for name in names}
            copies = site.put([placed.get(keys[name], weights[name]) for name in names])
            placed.update(zip(keys.values(), copies, strict=True))
            held = dict(zip(names, copies, strict=True))
            for task in tasks:
                before = task.weights or [None] * len(task.piece.weights)
                task.weights = [held.get(n, old) for n, old in zip(task.piece.weights, before, strict=True)]

    def reset(self) -> None:
        self.state = dict(self.program.state)

    @abstractmethod
    def launch(self, boxes: Boxes) -> Callable[[], None]:
        """Start every task, and give a function that waits until the outputs are finished."""

    def start(self, inputs: Values) -> Callable[[], Values]:
        check_process(self.process)
        boxes: Boxes = {place: {} for place in (*self.sites, None)}
        for source, names in ((inputs, self.program.examples), (self.state, self.state)):
            for name in names:
                for site in self._readers.get(name, ()):
                    boxes[site][name] = source[name]
        with self._turn:
            wait = self.launch(boxes)

        def finish() -> Values:
            wait()
            made = boxes[None]
            self.state = {old: self.sites[0].keep(made[self.program.updates[old]]) for old in self.state}
            return {name: made[name] if name in made else inputs[name] for name in self.program.outputs}

        return finish

    def __call__(self, inputs: Values, /) -> Values:
        if not self.state:
            return self.start(inputs)()
        with self._turn:
            return self.start(inputs)()

    def stream(self, requests: Iterable[Values]) -> Iterator[Values]:
        return map(self, requests) if self.depth == 1 else stream_through(self.start, requests, self.depth)


def stream_through(
    start: Callable[[Values], Callable[[], Values]], requests: Iterable[Values], depth: int
) -> Iterator[Values]:
    owned = ({name: _own(value) for name, value in inputs.items()} for inputs in requests)
    with our_errors():
        yield from pipelined(start, owned, depth)


def _own(value: Any) -> Any:
    """The caller may refill its buffers while a request runs. JAX's arrays cannot change."""
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if hasattr(value, "clone") and not hasattr(value, "sharding") else value


def check_process(process: int) -> None:
    if os.getpid() != process:
        raise PlacementError(
            "the threads of JAX and PyTorch do not survive a fork; place the model only after the fork, "
            "or start processes with multiprocessing's 'spawn' method"
        )
