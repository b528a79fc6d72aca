"""From parsed arguments to the problem and plan that they name."""

import argparse
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from placement.cli import language
from placement.graphs.rewrites.model_lists import SEPARATOR, listed_models
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import naming

if TYPE_CHECKING:
    from placement.envs.problem.cluster import Cluster
    from placement.envs.problem.costs import Costs
    from placement.envs.problem.plan import Plan
    from placement.envs.problem.problem import Problem
    from placement.graphs.graph import Graph
    from placement.placers.budget import Placer

_ONNX_NAME = re.compile(r"^zoo:(?!jax-)|\.onnx$")


def make_problem(
    graph: "Graph",
    cluster: "Cluster | None",
    profile: str | None,
    objective: str | None,
    costs: "Costs | None" = None,
) -> "Problem":
    from placement.cli.terminal import note
    from placement.envs.costs.costing import cost_problem

    if profile is not None:
        from placement.envs.costs.file import load_profile

        cluster, costs = load_profile(profile, graph, cluster)
    problem = cost_problem(graph, cluster, costs=costs, objective=objective)
    for remark in problem.notes:
        note(f"note: {remark}")
    return problem


def start_worker_early(args: argparse.Namespace) -> None:
    """If an ONNX model will run on this machine's devices, the worker can start while the model loads."""
    is_onnx = all(_ONNX_NAME.search(model) for model in listed_models(args.model))
    if is_onnx and args.cluster is None and getattr(args, "profile", None) is None:
        from placement.envs.measure.isolation import start_worker

        start_worker()


def with_inputs_from(graph: "Graph", path: str | None) -> "Graph":
    if path is None:
        return graph
    from placement.envs.costs.data_sizes import with_inputs
    from placement.envs.executors.values import load_inputs

    return with_inputs(graph, load_inputs(path, graph))


def _as_planned(graph: "Graph", plan: "Plan") -> "Graph":
    """With the sizes that the plan records. Noise may not suit such a model, so it gets the plan's inputs."""
    from placement.envs.costs.data_sizes import recorded, with_recorded_sizes

    graph = with_recorded_sizes(graph, plan)
    if isinstance(path := recorded(plan, "inputs"), str) and os.path.isfile(path):
        from placement.envs.executors.values import load_inputs

        with suppress(InputError):  # the file now holds something else
            graph.source = replace(graph.source, inputs=load_inputs(path, graph))
    return graph


def load_problem(args: argparse.Namespace, model: str, shared_dims: bool = False) -> "Problem":
    """For a command with options.add_model and add_cluster. A model may lack `shared_dims`."""
    from placement.envs.problem.cluster_file import load_cluster
    from placement.graphs.load import load_graph

    cluster = None if args.cluster is None else load_cluster(args.cluster)
    progress.report(f"loading {model}")
    dims = dict(args.dim)
    sizes: dict[str, Any] = {"default_dims" if shared_dims else "dims": dims}
    graph = load_graph(model, **sizes, **language.options(args))
    graph = with_inputs_from(graph, args.inputs)
    return make_problem(graph, cluster, args.profile, getattr(args, "objective", None))


def load_problems(args: argparse.Namespace) -> dict[str, "Problem"]:
    """For a command with several models: each by its short name, or as typed where those clash."""
    typed = {model: load_problem(args, model, len(args.models) > 1) for model in dict.fromkeys(args.models)}
    short = {problem.graph.name: problem for problem in typed.values()}
    return short if len(short) == len(typed) else typed


def load_methods(lists: Sequence[str]) -> dict[str, "str | Placer"]:
    """By the label of each row: a method's name, or the path of a policy."""
    from placement.learn.policy_file import load_policy
    from placement.placers.methods import METHODS, check_method

    parts = (x.strip() for text in lists for x in ([text] if os.path.exists(text) else text.split(",")))
    names = [
        x
        for part in map(os.path.expanduser, parts)
        for x in ([part] if os.path.exists(part) else part.split())
    ]
    if not names:
        raise InputError("--methods names no method")
    methods: dict[str, str | Placer] = {}
    for name in names:
        if name in METHODS or not (os.path.exists(name) or re.search(r"[./\\]", name)):
            check_method(name)
            methods[name] = name
        elif paths := sorted(map(str, Path(name).rglob("*.safetensors"))) if os.path.isdir(name) else [name]:
            methods |= {path: load_policy(path) for path in paths}
        else:
            raise InputError(f"{name}: the folder holds no policy, whose name would end in .safetensors")
    return methods


def _find_plan(args: argparse.Namespace) -> "Plan":
    """The last argument. If the plan was typed first, `args` is put in order."""
    from placement.cli.terminal import note
    from placement.envs.problem.plan import load_plan

    try:
        return load_plan(args.plan)
    except InputError as error:
        first, *rest = listed_models(args.model)
        try:
            plan = load_plan(first)
        except InputError:
            raise error from None
    args.model, args.plan = SEPARATOR.join([*rest, args.plan]), first
    note(f"note: the order is MODEL PLAN; taking {args.model} as the model and {first} as the plan")
    return plan


def load_graph_and_plan(args: argparse.Namespace) -> tuple["Graph", "Cluster", "Plan"]:
    """For a command with options.add_plan. Flags win over what the plan remembers. Nothing is profiled."""
    from placement.envs.costs.costing import default_cluster
    from placement.envs.costs.serving_cluster import for_runtime
    from placement.envs.problem.cluster_file import load_cluster
    from placement.graphs.load import load_graph

    plan = _find_plan(args)
    cluster = plan.cluster if args.cluster is None else load_cluster(args.cluster)
    progress.report(f"loading {args.model}")
    graph = load_graph(
        args.model, dims=dict(args.dim), default_dims=plan.shapes, **language.options(args, plan)
    )
    with naming(args.plan):
        plan = plan.for_model(graph)
        graph = _as_planned(graph, plan) if args.inputs is None else graph
    graph = with_inputs_from(graph, args.inputs)
    cluster = for_runtime(graph, cluster or default_cluster(graph))
    with naming(args.plan):
        return graph, cluster, plan.checked(graph, cluster)


def load_problem_and_plan(args: argparse.Namespace) -> tuple["Problem", "Plan"]:
    """The problem is the one whose ops the plan places: with shards, a rewrite of the model's."""
    from placement.envs.costs.sharded import problem_for

    graph, cluster, plan = load_graph_and_plan(args)
    objective = getattr(args, "objective", None) or plan.objective
    return problem_for(make_problem(graph, cluster, args.profile, objective), plan), plan
