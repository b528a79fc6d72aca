"""Reaching a Bench in a worker process, where native code may crash or hang without ending ours.

One worker serves the whole process, and keeps a graph for as long as we do, so that profiling and proof pay
for starting it and for loading the model once.
"""

import gc
import importlib
import os
import secrets
import threading
import weakref
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

from placement.envs.hardware.accelerators import jax_platform
from placement.envs.measure.bench import Bench, ExecutorMaker
from placement.envs.measure.workers import Outcome, Pool
from placement.envs.measure.workers.outcome import attempt
from placement.envs.problem.cluster import Cluster
from placement.graphs.graph import Graph, Source
from placement.graphs.support.errors import InputError, PlacementError

MAX_SENT_BYTES = 2**26  # a larger model is not sent: the worker loads it again from its file
RELEASED_BYTES = 2**24  # the worker drops a larger model as soon as we do, and others at its next task
NOT_LOADED = "the worker does not have the graph"
RAY_RESOURCES = {"tpu": "TPU"} | dict.fromkeys(("gpu", "cuda", "tensorrt", "rocm", "migraphx"), "GPU")

# In this process: a token for each graph and bench that is alive, and that the worker should therefore keep.
_tokens: weakref.WeakKeyDictionary[object, str] = weakref.WeakKeyDictionary()
# In the worker: what it keeps, by token.
_graphs: dict[str, Graph] = {}
_benches: dict[str, Bench] = {}


@cache
def _shared_pool(process: int) -> Pool:
    return Pool(1)


def start_worker() -> None:
    """Have the worker load the runtimes of ONNX models now, while this process loads the model."""
    _shared_pool(os.getpid()).submit(_import_runtimes)


def _import_runtimes() -> None:
    for module in ("onnx", "openvino", "onnxruntime"):
        importlib.import_module(module)


class RemoteBench:
    """A Bench in a worker, or else in this process.

    It stays here if the model exists only here, as a function given to the Python API does, or if loading
    the model has taken an accelerator.
    """

    def __init__(self, graph: Graph, cluster: Cluster, make_executor: ExecutorMaker, ray: str | None) -> None:
        self._graph, self._setting = graph, (cluster, make_executor)
        self._loader = _loader(graph)
        if self._loader is None and ray is not None:
            raise InputError(
                f"{graph.name} exists only in this process; Ray needs it as a file or file.py:function"
            )
        stays_here = self._loader is None or (ray is None and _has_taken_accelerator(graph))
        self._local = Bench(graph, cluster, make_executor) if stays_here else None
        self._ray_pool = None if ray is None else Pool(1, ray=ray, resources=ray_resources(cluster))
        self._names = [_tokens.setdefault(owner, secrets.token_hex(8)) for owner in (graph, self)]
        self._has_compiled = False

    def call(self, method: str, *args: Any, timeout: float) -> Outcome:
        if self._local is not None:
            return attempt(partial(getattr(self._local, method), *args))
        pool = self._ray_pool or _shared_pool(os.getpid())
        request = (
            *self._names,
            set(_tokens.values()),
            self._setting,
            self._graph.source.inputs,
            method,
            args,
        )
        try:
            outcome = pool.run(_serve, None, *request, timeout=timeout, hold="cpu")
            if isinstance(outcome.value, str) and outcome.value == NOT_LOADED:
                outcome = pool.run(_serve, self._loader, *request, timeout=timeout, hold="cpu")
                if self._graph.weight_bytes > RELEASED_BYTES:
                    weakref.finalize(self._graph, _release, pool, os.getpid(), self._names[0])
        except KeyboardInterrupt:  # the worker is still busy
            pool.close()
            _shared_pool.cache_clear()
            self._has_compiled = False
            raise
        self._has_compiled = outcome.status in ("ok", "error")
        return outcome

    def close(self) -> None:
        if self._ray_pool is not None:
            self._ray_pool.close()
        elif self._has_compiled or self._local is not None:
            self.call("keep_only", (), timeout=60)


def _has_taken_accelerator(graph: Graph) -> bool:
    """A TPU has one owner, JAX takes most of a GPU's memory, and a model on a GPU may not fit there twice."""
    if graph.source.format == "torch":
        return any(getattr(weight, "is_cuda", False) for weight in graph.source.model.weights.values())
    return graph.source.format == "jax" and jax_platform() != "cpu"


def ray_resources(cluster: Cluster) -> dict[str, float]:
    """The accelerators to reserve. A worker sees only those, numbered from 0."""
    counts: dict[str, float] = {}
    for device in cluster.devices:
        kind, _, number = (device.target or "").lower().replace("executionprovider", "").partition(":")
        if device.backend != "openvino" and (name := RAY_RESOURCES.get(kind)):  # Ray hides no OpenCL device
            counts[name] = max(counts.get(name, 0), int(number) + 1 if number.isdecimal() else 1)
    return counts


def _release(pool: Pool, owner: int, graph_token: str) -> None:
    """Have the worker drop a graph that we dropped. Killed at exit, it would leave its weights' file."""
    with suppress(PlacementError, TimeoutError, CancelledError):  # the pool is closed, or busy
        if os.getpid() == owner:
            dropped = pool.submit(_drop, graph_token)
            if threading.current_thread() is threading.main_thread():
                dropped.result(timeout=2)


def _drop(graph_token: str) -> None:
    graph = _graphs.pop(graph_token, None)
    for token in [token for token, bench in _benches.items() if bench.graph is graph]:
        _benches.pop(token).keep_only(())
    del graph
    gc.collect()


def _loader(graph: Graph) -> Callable[[], Graph] | None:
    source = graph.source
    if source.format == "onnx" and (graph.weight_bytes <= MAX_SENT_BYTES or not source.origin):
        return partial(_sent, graph, os.getcwd())
    if source.origin:
        return partial(_reload, replace(source, model=None, inputs=None), graph.fingerprint, os.getcwd())
    return None


def _enter(folder: str) -> None:
    """Paths may be relative to the caller's folder, which another machine need not have."""
    with suppress(OSError):
        os.chdir(folder)


def _sent(graph: Graph, folder: str) -> Graph:
    _enter(folder)
    return graph


def _reload(source: Source, fingerprint: str, folder: str) -> Graph:
    from placement.graphs.load import load_graph

    _enter(folder)
    graph = load_graph(str(source.origin), default_dims=source.dims)
    if graph.fingerprint != fingerprint:
        raise InputError(f"{source.origin}: the model has changed since it was loaded")
    return graph


def _serve(
    load: Callable[[], Graph] | None,
    graph_token: str,
    token: str,
    alive: set[str],
    setting: tuple[Cluster, ExecutorMaker],
    inputs: Any,
    method: str,
    args: tuple[Any, ...],
) -> Any:
    for stale in _benches.keys() - alive:
        _benches.pop(stale).keep_only(())
    for stale in _graphs.keys() - alive:
        del _graphs[stale]
    if graph_token not in _graphs:
        if load is None:
            return NOT_LOADED
        _graphs[graph_token] = load()
    if token not in _benches:
        graph = _graphs[graph_token]
        graph.source = replace(graph.source, inputs=inputs)
        _benches[token] = Bench(graph, *setting)
    return getattr(_benches[token], method)(*args)
