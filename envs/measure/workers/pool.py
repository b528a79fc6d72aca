"""The pool: a queue of tasks, and one thread for each worker that feeds it and replaces it when it dies."""

import queue
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, Self

from placement.envs.hardware.threads import core_count
from placement.envs.measure.workers import ray_nodes
from placement.envs.measure.workers.holds import holding
from placement.envs.measure.workers.outcome import Outcome, attempt, pack
from placement.envs.measure.workers.process import ProcessWorker
from placement.graphs.support.errors import InputError, PlacementError


class Worker(Protocol):
    machine: str

    def call(self, call: bytes, timeout: float | None, hold: str | None) -> Outcome: ...

    def kill(self) -> None:
        """End the worker, from any thread. A call in progress returns as a failure."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class _Task:
    call: bytes
    timeout: float | None
    hold: str | None
    fresh: bool
    future: Future[Outcome]


class Pool:
    """Run functions in other processes, and get each failure back as an `Outcome`.

    Workers start on first use and live until they fail or the pool closes, so what a task keeps in its
    module (`functools.cache`, say) serves that worker's later tasks. They die with this process.

    `workers` defaults to one for each usable core, or with `spread` one for each machine. `env` is added to
    their environment. With `ray`, the address of a running cluster, they run on its nodes and each reserves
    `resources`, such as {"GPU": 1}. A task whose Ray worker is taken away, as when its node goes down, runs
    once more on another.
    """

    def __init__(
        self,
        workers: int | None = None,
        *,
        ray: str | None = None,
        env: Mapping[str, str] | None = None,
        resources: Mapping[str, float] | None = None,
        spread: bool = False,
    ) -> None:
        if workers is not None and workers < 1:
            raise InputError(f"a pool needs 1 worker or more, not {workers}")
        self._on_ray, self._env, self._resources = ray is not None, env or {}, resources or {}
        if ray is not None:
            ray_nodes.connect(ray)
        hosts = (
            [node.host for node in ray_nodes.worker_slots(self._resources)]
            if self._on_ray
            else [""] * core_count()
        )
        self.size = workers or len(set(hosts) if spread else hosts)
        self._tasks: queue.SimpleQueue[_Task | None] = queue.SimpleQueue()
        self._workers: dict[int, Worker] = {}
        self._closed = False
        self._feeders = [
            threading.Thread(target=self._feed, args=(slot,), daemon=True) for slot in range(self.size)
        ]
        for feeder in self._feeders:
            feeder.start()

    def submit(
        self,
        function: Callable[..., Any],
        *args: Any,
        timeout: float | None = None,
        hold: str | None = None,
        fresh: bool = False,
    ) -> Future[Outcome]:
        """Queue `function(*args)`.

        `timeout` counts the seconds from the task's own start. `hold` names a device that the task has to
        itself on its machine; "cpu" keeps out every other task of every pool of this process, and on Ray
        every other job's too. `fresh` asks for a process that has run nothing yet.
        """
        if self._closed:
            raise PlacementError("the pool is closed")
        task = _Task(pack(function, args), timeout, hold, fresh, Future())
        self._tasks.put(task)
        return task.future

    def run(self, function: Callable[..., Any], *args: Any, **options: Any) -> Outcome:
        """`submit`, and wait."""
        return self.submit(function, *args, **options).result()

    def map(self, function: Callable[[Any], Any], items: Iterable[Any], **options: Any) -> Iterator[Outcome]:
        """Queue `function(item)` for every item now, and give the outcomes in the items' order."""
        futures = [self.submit(function, item, **options) for item in items]
        return (future.result() for future in futures)

    def close(self) -> None:
        """End the workers at once. Tasks that have not started are cancelled."""
        self._closed = True
        for _ in self._feeders:
            self._tasks.put(None)
        for worker in list(self._workers.values()):
            worker.kill()
        for feeder in self._feeders:
            feeder.join(timeout=2)  # one that waits behind another pool's hold ends by itself later

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _feed(self, slot: int) -> None:
        while (task := self._tasks.get()) is not None:
            if self._closed:
                task.future.cancel()
            if task.future.set_running_or_notify_cancel():
                try:
                    outcome = self._attempt(slot, task)
                    if outcome.status == "lost" and not self._closed:  # no fault of the task's
                        outcome = self._attempt(slot, task)
                    task.future.set_result(outcome)
                except Exception as error:  # no worker could start, or its answer cannot be read here
                    task.future.set_exception(error)
        self._retire(slot)

    def _attempt(self, slot: int, task: _Task) -> Outcome:
        if task.fresh:
            self._retire(slot)
        if slot not in self._workers:
            self._workers[slot] = self._start(slot)
        worker = self._workers[slot]
        with holding(worker.machine, task.hold):
            if self._closed:
                worker.kill()
            outcome = worker.call(task.call, task.timeout, task.hold)
            if outcome.status in ("crash", "timeout", "lost"):
                self._retire(slot)
        return outcome

    def _start(self, slot: int) -> Worker:
        if not self._on_ray:
            return ProcessWorker(self._env)
        with suppress(PlacementError):  # Ray lists a node for some seconds after it has gone down
            return ray_nodes.RayWorker(self._env, self._resources, slot)
        return ray_nodes.RayWorker(self._env, self._resources, slot)

    def _retire(self, slot: int) -> None:
        if slot in self._workers:
            self._workers.pop(slot).close()


class InProcessPool:
    """A pool for a process that holds the device, which no worker could open. A crash ends this process."""

    size = 1

    def run(self, function: Callable[..., Any], *args: Any, **_: Any) -> Outcome:
        return attempt(lambda: function(*args))

    def submit(self, function: Callable[..., Any], *args: Any, **_: Any) -> Future[Outcome]:
        future: Future[Outcome] = Future()
        future.set_result(self.run(function, *args))
        return future

    def close(self) -> None:
        pass
