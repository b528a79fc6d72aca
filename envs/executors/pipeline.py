"""Many requests in flight: each passes from stage to stage while the devices work on the others."""

import threading
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from typing import Any

from placement.envs.cluster import Device
from placement.envs.executors.cores import pin
from placement.envs.executors.interface import Runnable, Values
from placement.envs.executors.runner import CompiledStage, StageCall, lane_mask, lane_of
from placement.envs.executors.values import InputChecker
from placement.graphs.graph import Graph


class Pipeline(Runnable):
    def __init__(self, graph: Graph, stages: Sequence[CompiledStage], devices: Sequence[Device]) -> None:
        self.precisions = {name: kind for stage in stages for name, kind in stage.precisions.items()}
        self._check, self._outputs = InputChecker(graph), graph.outputs
        widths = {lane_of(device): stage.width for stage, device in zip(stages, devices, strict=True)}
        threads = {
            lane: ThreadPoolExecutor(width, initializer=pin, initargs=(lane_mask(devices, lane),))
            for lane, width in widths.items()
        }
        self._threads = [threads[lane_of(device)] for device in devices]
        # Devices in different lanes may still share a core. Locks are taken in core order, against deadlock.
        locks: dict[int, threading.Lock] = defaultdict(threading.Lock)
        self._locks = [[locks[core] for core in sorted(set(d.cores)) if len(widths) > 1] for d in devices]
        # A request that carries state on from the last must wait for it.
        depth = 1 if any(op.state_bytes for op in graph.ops) else 2 * sum(widths.values())
        self._slots = [[stage.new_call() for stage in stages] for _ in range(depth)]
        self._one_at_a_time = threading.RLock()

    def __call__(self, inputs: Values, /) -> Values:
        (outputs,) = self.stream([inputs])
        return outputs

    def stream(self, requests: Iterable[Values]) -> Iterator[Values]:
        flying: deque[Future[Values]] = deque()
        with self._one_at_a_time:
            try:
                for number, inputs in enumerate(requests):
                    calls, values = self._slots[number % len(self._slots)], self._check(inputs)
                    done: Future[Values] = Future()
                    self._threads[0].submit(self._advance, 0, calls, values, done)
                    flying.append(done)
                    if len(flying) == len(self._slots):
                        yield flying[0].result()
                        flying.popleft()
                while flying:
                    yield flying[0].result()
                    flying.popleft()
            finally:
                wait(flying)  # their buffers are for the next stream

    def _advance(
        self, stage: int, calls: Sequence[StageCall], values: dict[str, Any], done: Future[Values]
    ) -> None:
        try:
            with ExitStack() as held:
                for lock in self._locks[stage]:
                    held.enter_context(lock)
                calls[stage](values)
            if stage + 1 < len(calls):
                self._threads[stage + 1].submit(self._advance, stage + 1, calls, values, done)
            else:
                done.set_result({name: values[name] for name in self._outputs})
        except Exception as error:
            done.set_exception(error)

    def reset(self) -> None:
        for call in self._slots[0]:
            call.reset()

    def close(self) -> None:
        for threads in self._threads:
            threads.shutdown()
