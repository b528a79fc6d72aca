"""One call from a model and an example to a callable that runs it across devices."""

import inspect
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, Self

import numpy as np

from placement.api import place
from placement.envs.costs.costing import cost_problem, default_cluster
from placement.envs.costs.data_sizes import sized_by, with_inputs
from placement.envs.executors import make_executor, unsplit_plan
from placement.envs.executors.values import InputChecker
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.cluster_file import load_cluster
from placement.envs.problem.plan import Plan, load_plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.graphs.formats.dims import Sizes, ranges_in
from placement.graphs.formats.traced.jax_devices import VARIABLE
from placement.graphs.formats.traced.program import TracedProgram
from placement.graphs.graph import Graph
from placement.graphs.in_memory import name_inputs, trace
from placement.graphs.ops import GUESS
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike
from placement.language.generating import can_generate, first_tensor, place_generator, uses_cache
from placement.placers.budget import Placer


class PlacedCallable:
    """Call it as the model itself. An ONNX or OpenVINO model returns its outputs by name."""

    def __init__(self, graph: Graph, plan: Plan, runnable: Any) -> None:
        self.graph, self.plan, self._runnable = graph, plan, runnable
        self._by_layers: Callable[[], tuple[Graph, Plan, Any]] | None = None
        if isinstance(program := graph.source.model, TracedProgram):
            self.__signature__: inspect.Signature = program.signature.python

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if hasattr(self._runnable, "call_model"):
            return self._runnable.call_model(args, kwargs)
        return dict(self._runnable(name_inputs(self.graph.inputs, args, kwargs)))

    def generate(self, /, *args: Any, **kwargs: Any) -> Any:
        """As the `generate` of a transformers model."""
        if self._by_layers is not None:
            warnings.warn("a trace has no cache, so the model is placed again by its layers", stacklevel=2)
            traced = self._runnable
            self.graph, self.plan, self._runnable = self._by_layers()
            self._by_layers = None
            traced.close()
        if not hasattr(self._runnable, "generate"):
            raise InputError(f"{self.graph.name} is not a transformers model that can generate")
        return self._runnable.generate(args, kwargs)

    def __repr__(self) -> str:
        devices = ", ".join(dict.fromkeys(stage.device for stage in self.plan.stages))
        return f"<PlacedCallable {self.graph.name!r} on {devices}>"

    def reset(self) -> None:
        """Put the model's state back to what it was when it was placed. A PyTorch module's is its buffers."""
        self._runnable.reset()

    def close(self) -> None:
        self._runnable.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def place_model(
    model: Any,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    cluster: Cluster | PathLike | None = None,
    plan: Plan | PathLike | None = None,
    method: str | Placer = "auto",
    budget: int | None = None,
    seconds: float | None = None,
    seed: int = 0,
    measure: bool | None = None,
    dims: Sizes | None = None,
) -> PlacedCallable:
    """Trace `model(*args, **kwargs)`, place it as `place` does, and return it ready to call.

    `cluster` defaults to the devices of this machine. With a `plan`, nothing is profiled or searched.
    A later call with shapes outside `dims`, or other values of a setting that the trace fixed, is refused.

    A transformers model that can generate is split by layers instead, unless `use_cache` is off. It needs no
    example, and its `dims` are context, prompt and batch.
    """
    plan = load_plan(plan) if isinstance(plan, str | os.PathLike) else plan
    cluster = load_cluster(cluster) if isinstance(cluster, str | os.PathLike) else cluster
    cluster = cluster or (None if plan is None else plan.cluster)
    search = partial(place, budget=budget, seconds=seconds, seed=seed)
    example = first_tensor(args, kwargs or {})
    by_layers = partial(
        _by_layers, model, partial(place_generator, model, example, method=method, search=search)
    )
    if can_generate(model) and (example is None or (kwargs or {}).get("use_cache", uses_cache(model))):
        if measure:
            raise InputError("a model that generates is placed on estimated costs, and cannot be measured")
        return PlacedCallable(*by_layers(dims or {}, cluster, plan))

    graph = trace(model, args, kwargs, dims=dims or (None if plan is None else ranges_in(plan.shapes)))
    if not isinstance(graph.source.model, TracedProgram) and (type(args) is not tuple or args or kwargs):
        given = name_inputs(graph.inputs, args if type(args) is tuple else (args,), kwargs or {})
        given = InputChecker(graph)(given)
        graph = with_inputs(graph, given) if plan is None and sized_by(graph, GUESS) else graph
    for note in graph.source.notes if graph.source.format == "torch" else ():
        warnings.warn(note, stacklevel=2)  # each says where the split model may differ from the module
    cluster = cluster or _own_devices(graph)
    executor: Any = make_executor(graph, cluster)  # before the search, in case the devices cannot run it
    if plan is None and graph.source.format == "torch":
        plan = _unsplit_if_needed(graph, cluster, executor)
    plan = (plan or search(cost_problem(graph, cluster), method, measure=measure)).checked(graph, cluster)
    runnable: Any = executor(plan)
    if graph.source.format == "torch":
        from placement.envs.executors.traced.torch_calls import PlacedModule

        runnable = PlacedModule(runnable, plan, executor.sites)
    placed = PlacedCallable(graph, plan, runnable)
    if can_generate(model):
        placed._by_layers = partial(by_layers, {}, cluster, None)
    return placed


def _by_layers(
    model: Any,
    place_layers: Callable[..., tuple[Graph, Plan, Any]],
    dims: Sizes,
    cluster: Cluster | None,
    plan: Plan | None,
) -> tuple[Graph, Plan, Any]:
    from placement.envs.executors.traced.torch_calls import CurrentCopy

    graph, chosen, split = place_layers(dims, cluster, plan)
    return graph, chosen, CurrentCopy(model, split, lambda: place_layers(dims, cluster, chosen)[2])


def _unsplit_if_needed(graph: Graph, cluster: Cluster, executor: Any) -> Plan | None:
    """A module that does more than its trace can only be called itself, on a device that holds it."""
    from placement.envs.executors.traced.torch_stages import check_splittable, home_of

    try:
        check_splittable(graph.source.model)
    except InputError as refusal:
        problem = Problem(graph, cluster, costs=np.ones((len(graph), len(cluster))))
        for plan in (unsplit_plan(graph, name) for name in cluster.names):
            if home_of(graph.source.model, plan, executor.sites) and not simulate(problem, plan).violations:
                warnings.warn(f"the module is left unsplit: {refusal}", stacklevel=3)
                return replace(plan, cluster=cluster, shapes=graph.source.dims)
        raise
    return None


def _own_devices(graph: Graph) -> Cluster:
    cluster = default_cluster(graph)
    if graph.source.format == "jax" and len(cluster) == 1:
        warnings.warn(
            f"JAX has started with one device, so nothing can be split; set {VARIABLE}=2 or more, or call "
            "jax.config.update('jax_num_cpu_devices', 2) before making any array",
            stacklevel=3,
        )
    return cluster
