"""Decide which op of a neural network runs on which device, run it that way, and measure the gain."""

import importlib
import os
from typing import Any

from placement.envs import hooks
from placement.envs.gym.registration import register_environments

# These libraries report usage unless told otherwise before their import. Subprocesses inherit the choice.
os.environ.setdefault("OPENVINO_TELEMETRY_OPTOUT", "1")
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")

__version__ = "0.1.0"

# The whole public surface. Each name loads on first use, which keeps `import placement` light.
_HOMES = {
    "Budget": "placement.placers.budget",
    "Placer": "placement.placers.budget",
    "Cluster": "placement.envs.problem.cluster",
    "Device": "placement.envs.problem.cluster",
    "Link": "placement.envs.problem.cluster",
    "Rule": "placement.envs.problem.cluster",
    "load_cluster": "placement.envs.problem.cluster_file",
    "Plan": "placement.envs.problem.plan",
    "Stage": "placement.envs.problem.plan",
    "load_plan": "placement.envs.problem.plan",
    "Problem": "placement.envs.costs.costing:AutoProblem",
    "load_problem": "placement.envs.costs.costing",
    "Schedule": "placement.envs.simulator",
    "simulate": "placement.figures:simulate_plan",
    "evaluate": "placement.envs.simulator",
    "plan_from": "placement.envs.simulator",
    "Graph": "placement.graphs.graph",
    "Op": "placement.graphs.graph",
    "Tensor": "placement.graphs.graph",
    "load_graph": "placement.graphs.load",
    "place": "placement.api",
    "jit": "placement.tune.jobs.jit",
    "autotune": "placement.tune.api",
    "predict_from_stages": "placement.envs.costs.stages",
    "place_model": "placement.placed",
    "compile_plan": "placement.proof",
    "measure": "placement.proof",
    "Measurement": "placement.envs.measure.timer",
    "trace": "placement.graphs.in_memory",
    "problems": "placement.envs.gym.problems",
    "train": "placement.learn.training",
    "load_policy": "placement.learn.policy_file",
    "run_matrix": "placement.matrix.runs",
    "Contender": "placement.matrix.jobs",
    "paired_ratio": "placement.matrix.ratios",
    "load_configs": "placement.rank.dataset",
    "train_ranker": "placement.rank.training",
    "evaluate_ranker": "placement.rank.evaluation",
    "load_ranker": "placement.rank.checkpoint",
    "InfeasibleError": "placement.graphs.support.errors",
    "InputError": "placement.graphs.support.errors",
    "PlacementError": "placement.graphs.support.errors",
}
__all__ = list(_HOMES)

register_environments()
hooks.stage_jit = "placement.tune.jobs.jit:jit"


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'placement' has no attribute {name!r}")
    module, _, known_as = _HOMES[name].partition(":")
    return getattr(importlib.import_module(module), known_as or name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
