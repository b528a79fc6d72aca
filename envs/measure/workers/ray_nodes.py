"""A worker on a Ray cluster: an actor that keeps a worker process on its node.

The extra process makes a crash, a hang and the last output look the same as on one machine.
"""

import logging
import os
import socket
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from placement.envs.measure.workers.holds import CPU
from placement.envs.measure.workers.outcome import POLL_SECONDS, Outcome, unpack, wait_until
from placement.envs.measure.workers.process import ProcessWorker
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, PlacementError, import_extra

CONNECT_SECONDS = 5
START_SECONDS = 300


def _ray() -> Any:
    return import_extra("ray", "ray")


def connect(address: str) -> None:
    """Join a running cluster, unless this process has joined one. No cluster is ever started here."""
    ray = _ray()
    if ray.is_initialized():
        return
    try:
        if address != "auto":
            _check_reachable(address)
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError) as error:
        raise InputError(f"no Ray cluster can be joined at {address!r}: {error}") from None


def _check_reachable(address: str) -> None:
    """Ray itself tries a dead address for minutes."""
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"a Ray address is HOST:PORT or 'auto', not {address!r}")
    socket.create_connection((host, port), CONNECT_SECONDS).close()


@dataclass(frozen=True)
class RayNode:
    id: str
    host: str
    cores: float


def worker_slots(resources: Mapping[str, float]) -> list[RayNode]:
    """Each live node once for every worker that it has room for, in an order that spreads workers out."""
    ranked: list[tuple[int, RayNode]] = []
    for facts in _ray().nodes():
        has = facts["Resources"]
        if facts["Alive"]:
            room = min(has.get(name, 0) / amount for name, amount in {**resources, "CPU": 1}.items())
            node = RayNode(facts["NodeID"], facts["NodeManagerHostname"], has.get("CPU", 0))
            ranked += [(turn, node) for turn in range(int(room))]
    if not ranked:
        raise InputError(f"no node of the Ray cluster has {dict(resources, CPU=1)}")
    return [node for _, node in sorted(ranked, key=lambda slot: (slot[0], slot[1].id))]


class _WorkerActor:
    def __init__(self, env: Mapping[str, str], folder: str, import_path: list[str]) -> None:
        with suppress(OSError):  # relative paths work where the node shares the caller's files
            os.chdir(folder)
        sys.path += [entry for entry in import_path if entry not in sys.path]
        # Ray sets this to 1 for an actor without cores, and PyTorch would then time its baseline on one.
        if os.environ.get("OMP_NUM_THREADS") == "1":
            del os.environ["OMP_NUM_THREADS"]
        self._worker = ProcessWorker(env)

    def ready(self) -> None:
        pass

    def call(self, call: bytes, timeout: float | None) -> bytes | Outcome:
        return self._worker.exchange(call, timeout)


class RayWorker:
    """The caller's end."""

    def __init__(self, env: Mapping[str, str], resources: Mapping[str, float], slot: int) -> None:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        choices = worker_slots(resources)
        self._node = choices[slot % len(choices)]
        self.machine = self._node.host
        self._ended = False
        others = {name: amount for name, amount in resources.items() if name != "GPU"}
        actor_class = _ray().remote(
            num_cpus=0,  # cores are reserved for each call, so an idle worker is in nobody's way
            num_gpus=resources.get("GPU", 0),
            resources=others,
            scheduling_strategy=NodeAffinitySchedulingStrategy(self._node.id, soft=False),
        )(_WorkerActor)
        self._actor = actor_class.remote(
            dict(env), os.getcwd(), [os.path.abspath(entry) for entry in sys.path]
        )
        started = self._actor.ready.remote()
        try:
            if not wait_until(lambda step: self._is_done(started, step), START_SECONDS):
                raise PlacementError(f"Ray had no room for a worker on {self.machine} in {START_SECONDS} s")
            _ray().get(started)
        except _ray().exceptions.RayError as error:
            cause = str(error).strip().rpartition("\n")[2]
            raise PlacementError(f"a Ray worker could not start on {self.machine}: {cause}") from error

    def call(self, call: bytes, timeout: float | None, hold: str | None) -> Outcome:
        try:
            with self._reserving(self._node.cores if hold == CPU else 1):
                return unpack(_ray().get(self._actor.call.remote(call, timeout)))
        except _ray().exceptions.RayError as error:
            return Outcome("lost", error=f"the Ray worker on {self.machine} was lost", details=str(error))

    def kill(self) -> None:
        self._ended = True
        if _ray().is_initialized():  # otherwise Ray would start a cluster to do it
            _ray().kill(self._actor)

    def close(self) -> None:
        self.kill()

    @contextmanager
    def _reserving(self, cores: float) -> Iterator[None]:
        """Take cores from Ray's own scheduler, which keeps out the cluster's other jobs too."""
        util = _ray().util
        group = util.placement_group(
            [{"CPU": cores}], bundle_label_selector=[{"ray.io/node-id": self._node.id}]
        )
        try:
            granted = group.ready()
            while not self._is_done(granted, 4 * POLL_SECONDS) and not self._ended:
                progress.report(f"waiting for {cores:g} free cores on {self.machine}")
                _ray().get(self._actor.ready.remote())  # raises once the node is gone
            yield
        finally:
            util.remove_placement_group(group)

    @staticmethod
    def _is_done(reference: Any, seconds: float) -> bool:
        return bool(_ray().wait([reference], timeout=seconds)[0])
