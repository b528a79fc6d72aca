"""Placing a transformers model by its layers, so that it can generate."""

import sys
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from placement.envs.costs.estimate import estimate_costs
from placement.envs.hardware.threads import core_count
from placement.envs.problem.cluster import Cluster, Device
from placement.envs.problem.costs import Costs
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.graphs.formats.dims import Sizes
from placement.graphs.formats.language.settings import DEFAULT_CONTEXT, read_sizes
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InfeasibleError, InputError, some
from placement.placers.budget import Placer
from placement.placers.layers import layers

if TYPE_CHECKING:
    from placement.envs.executors.traced.generating import SplitGenerator

SHORTEST_CONTEXT = 32


def can_generate(model: Any) -> bool:
    transformers = sys.modules.get("transformers")
    return (
        transformers is not None and isinstance(model, transformers.PreTrainedModel) and model.can_generate()
    )


def uses_cache(model: Any) -> bool:
    return bool(getattr(model.config.get_text_config(decoder=True), "use_cache", True))


def place_generator(
    model: Any,
    example: Any,
    dims: Sizes,
    cluster: Cluster | None,
    plan: Plan | None,
    method: str | Placer,
    search: Callable[[Problem, str | Placer], Plan],
) -> tuple[Graph, Plan, "SplitGenerator"]:
    """With no context given, the default one is halved until the model fits."""
    from placement.envs.executors.traced.generating import SplitGenerator
    from placement.envs.executors.traced.torch_backend import find_devices
    from placement.graphs.formats.language.module import ModelParts

    parts, cluster = ModelParts(model), cluster or Cluster(find_devices())
    if others := [device.name for device in cluster.devices if device.backend != "torch"]:
        raise InputError(f'to run a PyTorch model, the devices {some(others)} need backend = "torch"')
    defaults = {"batch": 1 if example is None else len(example), **({} if plan is None else plan.shapes)}
    wanted, prompt, batch = read_sizes(dims, defaults, parts.trained_context or DEFAULT_CONTEXT)
    is_chosen = "context" in dims or plan is not None
    if not is_chosen and example is not None and example.ndim == 2:
        wanted = max(wanted, example.shape[1])
    context = wanted
    while True:
        sizes = {"context": context, "prompt": prompt if "prompt" in {**dims, **defaults} else context}
        graph = parts.graph(batch=batch, **sizes)
        problem = Problem(graph, cluster, costs=_costs(graph, cluster))
        try:
            plan = (
                search(problem, layers if method == "auto" else method)
                if plan is None
                else _checked(problem, plan)
            )
            break
        except InfeasibleError:
            if is_chosen or context // 2 < max(SHORTEST_CONTEXT, prompt * ("prompt" in dims)):
                raise
            context //= 2
    if context < wanted:
        warnings.warn(f"the devices have room for a context of {context} tokens, not {wanted}", stacklevel=4)
    is_limited = problem.tables.has_memory_limit
    return graph, plan, SplitGenerator(parts, cluster, plan, sizes | {"batch": batch} if is_limited else {})


def _checked(problem: Problem, plan: Plan) -> Plan:
    if violations := (schedule := simulate(problem, plan)).violations:
        raise InfeasibleError(f"the plan does not fit: {'; '.join(violations)}")
    return schedule.plan


def _costs(graph: Graph, cluster: Cluster) -> Costs:
    """Estimated, since a model that needs splitting cannot be profiled on one device."""

    def is_plain_cpu(device: Device) -> bool:
        is_described = device.model or device.flop_rate or device.memory_bandwidth
        return (device.target or "cpu").lower() == "cpu" and not is_described

    described = [
        replace(device, model="CPU") if is_plain_cpu(device) else device for device in cluster.devices
    ]
    costs = estimate_costs(graph, replace(cluster, devices=described))
    shares = [len(device.cores) / core_count() or 1.0 for device in cluster.devices]
    return replace(costs, seconds=costs.seconds / shares)


def first_tensor(args: Any, kwargs: Mapping[str, Any]) -> Any:
    values = (*(args if type(args) is tuple else (args,)), *kwargs.values())
    return next((value for value in values if getattr(value, "ndim", 0) >= 2), None)
