"""A route is one way to run the model. The Runner picks one for each request, by its sizes."""

import copy
import ctypes
import os
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Self

from .cores import usable_cores
from .errors import RunError
from .inputs import Inputs
from .scheduler import Scheduler
from .stage import Bounds, CompiledStage, Entry, Values
from .streams import pipelined

MAX_COMPILES_AT_ONCE = 4
SHAPES_KEPT = 4096
ONE_LANE = {"name": "", "cores": ()}  # the device of stages that must not overlap
_ROUTES: "weakref.WeakSet[Route]" = weakref.WeakSet()


class Route:
    """One way to run the model: stages, which are compiled on first use and again if a fork needs it."""

    def __init__(self, steps: Sequence[tuple[Callable[[], CompiledStage], Entry]], manifest: Entry) -> None:
        """Each step is what compiles a stage, and its device."""
        self._loaders, self._devices = [load for load, _ in steps], [device for _, device in steps]
        if manifest.get("execution") == "sequential":
            self._devices = [ONE_LANE] * len(steps)
        self._outputs = {name: manifest.get("output_types", {}).get(name) for name in manifest["outputs"]}
        self._stateful = manifest.get("stateful", False)
        self._loading = threading.Lock()
        self._scheduler: Scheduler | None = None
        self._inherited: Scheduler | None = None  # from the parent, after a fork
        self._was_idle = True
        _ROUTES.add(self)

    def scheduler(self) -> Scheduler:
        if self._scheduler is None:
            with self._loading:
                if self._scheduler is None:
                    scheduler = self._compile() if self._inherited is None else self._revive(self._inherited)
                    # Also at exit, where a thread that is still inside a runtime would abort the process.
                    self._finalizer = weakref.finalize(self, scheduler.stop)
                    self._scheduler = scheduler
        return self._scheduler

    def stop(self) -> None:
        if self._scheduler is not None:
            self._scheduler.stop()

    def _compile(self) -> Scheduler:
        if len(self._loaders) == 1:
            stages = [self._loaders[0]()]
        else:
            with ThreadPoolExecutor(min(len(usable_cores()), MAX_COMPILES_AT_ONCE)) as threads:
                stages = list(threads.map(lambda load: load(), self._loaders))
        return Scheduler(stages, self._devices, self._outputs, self._stateful)

    def _revive(self, old: Scheduler) -> Scheduler:
        """In a forked child: keep the parent's stages that still work, and compile the others again."""
        kept = [self._was_idle and stage.survives_fork for stage in old.stages]
        if not all(keep or stage.reloads_after_fork for keep, stage in zip(kept, old.stages, strict=True)):
            raise RunError(
                "OpenVINO's threads and accelerators do not survive a fork; load the model only after the "
                "fork, or start processes with multiprocessing's 'spawn' method"
            )
        stages = [
            x if keep else load() for x, keep, load in zip(old.stages, kept, self._loaders, strict=True)
        ]
        return Scheduler(
            stages, self._devices, self._outputs, self._stateful, old.idle if all(kept) else None
        )

    def after_fork(self) -> None:
        self._loading = threading.Lock()
        if self._scheduler is not None:
            self._finalizer.detach()
            self._inherited, self._was_idle, self._scheduler = self._scheduler, self._scheduler.is_idle, None
            # Never freed: a runtime would wait for threads that the child does not have.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self._inherited))


def _after_fork() -> None:
    for route in list(_ROUTES):
        route.after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


class Choice(NamedTuple):
    """A route, and the requests that take it."""

    route: Route
    sizes: Mapping[str, Bounds]
    work: Bounds | None = None  # of the product of the ranged sizes
    is_spare: bool = False  # compiled only if a request comes for it


class Runner:
    """Gives each request to the first choice that holds its sizes. Any number of threads may use it."""

    def __init__(self, manifest: Entry, choices: Sequence[Choice], overlaps: bool = True) -> None:
        """Unless it `overlaps` them, a stream runs one request at a time."""
        choices = choices[-1:] if manifest.get("stateful") else choices  # state cannot be in two copies
        self._inputs, self._choices = Inputs(manifest), choices
        self._known: dict[tuple, Route] = {}
        self._routes = list(dict.fromkeys(choice.route for choice in choices if not choice.is_spare))
        schedulers = [route.scheduler() for route in self._routes]
        # How many requests a stream keeps in flight.
        self.depth = max((each.depth for each in schedulers if overlaps and each.width > 1), default=1)

    @property
    def stages(self) -> Sequence[CompiledStage]:
        """The plan's own, and not those of a fallback."""
        return self._routes[-1].scheduler().stages

    def __call__(self, inputs: Mapping[str, Any], /) -> Values:
        """One request, from and to arrays by name. The outputs are the caller's to keep."""
        values, shapes = self._inputs.arrays(inputs)
        return (self._known.get(shapes) or self._route_for(shapes)).scheduler().call(values)

    def _route_for(self, shapes: tuple) -> Route:
        """Kept by shapes: checking them on each call is slow once a model has emptied the CPU's caches."""
        if len(self._known) >= SHAPES_KEPT:
            self._known.clear()
        self._known[shapes] = route = self._choose(self._inputs.sizes(shapes))
        return route

    def _choose(self, sizes: Mapping[str, int]) -> Route:
        for route, bounds, work, _ in self._choices[:-1]:
            inside = all(low <= sizes.get(name, low) <= high for name, (low, high) in bounds.items())
            if inside and (work is None or work[0] <= self._inputs.work(sizes) <= work[1]):
                return route
        return self._choices[-1].route

    def stream(self, requests: Iterable[Mapping[str, Any]]) -> Iterator[Values]:
        """Many requests as a pipeline, with their outputs in order. It reads up to `depth` requests ahead."""
        if self.depth == 1:
            yield from map(self, requests)
        else:
            yield from pipelined(self._start, requests, self.depth)

    def _start(self, inputs: Mapping[str, Any]) -> Callable[[], Values]:
        values, shapes = self._inputs.arrays(inputs)
        route = self._known.get(shapes) or self._route_for(shapes)
        return route.scheduler().start(copy.deepcopy(values)).result  # the caller may refill its buffers

    def reset(self) -> None:
        """Put the model's state, if it has any, back to its start."""
        for route in self._routes:
            route.scheduler().reset()

    def close(self) -> None:
        """End the threads. Requests in flight still finish."""
        for choice in self._choices:
            choice.route.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
