"""The files of a device-map export."""

import json
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from placement.envs.costs.costing import cost_problem
from placement.envs.costs.estimate import estimate_costs
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.export.device_map.borders import MAIN
from placement.export.device_map.rounding import round_plan
from placement.export.folder import KIND, MANIFEST, replacing
from placement.graphs.graph import Graph
from placement.graphs.support.errors import InfeasibleError, InputError, some
from placement.graphs.support.files import PathLike

VERSION = 1
MAP, LOADER = "device_map.json", "load_device_map.py"
CPU_NOTE = (
    f"load it with {LOADER}, which computes the 'cpu' modules on the CPU as planned; "
    "from_pretrained(device_map=...) would store them there and compute them on a GPU"
)


def export_device_map(graph: Graph, cluster: Cluster, plan: Plan, folder: PathLike) -> dict[str, Any]:
    """Write a checked plan with its cuts moved to safe module borders, and return facts to tell the user."""
    if graph.source.format != "torch":
        raise InputError(
            f"a device map needs a PyTorch model; {graph.name} is of the format {graph.source.format}"
        )
    targets = accelerate_names(cluster, set(plan.devices.values()))
    problem, notes = _problem(graph, cluster, plan)
    by_preference = sorted(targets, key=lambda name: -1 if targets[name] == "cpu" else int(targets[name]))
    rounded = round_plan(problem, plan, by_preference)
    keys = sorted(rounded.devices.keys() - {MAIN}) or [MAIN]
    device_map = {key: targets[rounded.devices[key]] for key in keys}
    before, after = plan.devices, rounded.schedule.plan.devices
    facts = {
        "files": [MAP, LOADER, MANIFEST],
        "devices": targets,
        "moved_ops": sum(before[op] != after[op] for op in before),
        "predicted_seconds": rounded.schedule.seconds,
        "plan_predicted_seconds": simulate(problem, plan).seconds,
        "predicted_peak_bytes": {name: rounded.schedule.peak_memory[name] for name in targets},
    }
    write_map(folder, graph.name, device_map, facts)
    if "cpu" in device_map.values() and len(set(device_map.values())) > 1:
        notes.append(CPU_NOTE)
    if written := [name for name in graph.source.model.updates if name in graph.source.model.examples]:
        main = targets[rounded.devices[MAIN]]
        notes.append(f"the model writes to {some(written)}: pass that on device {main}, or a copy is written")
    return facts | {"notes": notes}


def write_map(
    folder: PathLike, model: str, device_map: Mapping[str, int | str], facts: Mapping[str, Any]
) -> None:
    with replacing(folder) as draft:
        (draft / MAP).write_text(json.dumps(device_map, indent=2) + "\n")
        if LOADER in facts["files"]:
            shutil.copyfile(Path(__file__).with_name("loader.py"), draft / LOADER)
        manifest = {"version": VERSION, "kind": KIND, "model": model, **facts}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")


def accelerate_names(cluster: Cluster, used: set[str]) -> dict[str, int | str]:
    """Described devices other than the host are GPUs, numbered in order unless all are named as CUDA1 is."""
    described = [name for position, name in enumerate(cluster.names) if position != cluster.host_index]
    numbers = [re.fullmatch(r"cuda[: ]?(\d+)", name, re.IGNORECASE) for name in described]
    named = {match.string: int(match[1]) for match in numbers if match} if all(numbers) else {}
    targets: dict[str, int | str] = {}
    gpus = 0
    for position, device in enumerate(cluster.devices):
        if device.backend == "torch":
            kind, _, number = (device.target or "cpu").lower().partition(":")
            if kind not in ("cpu", "cuda") or not (number or "0").isdecimal():
                raise InputError(f"device {device.name!r}: a PyTorch target is 'cpu' or 'cuda:N'")
            targets[device.name] = "cpu" if kind == "cpu" else int(number or 0)
        elif position == cluster.host_index:
            targets[device.name] = "cpu"
        else:
            targets[device.name], gpus = named.get(device.name, gpus), gpus + 1
    targets = {name: target for name, target in targets.items() if name in used}
    for target in targets.values():
        if len(same := [name for name in targets if targets[name] == target]) > 1:
            raise InfeasibleError(
                f"the plan cannot be a device map: to accelerate, {some(same)} are one device"
            )
    return targets


def _problem(graph: Graph, cluster: Cluster, plan: Plan) -> tuple[Problem, list[str]]:
    try:
        return cost_problem(graph, cluster, objective=plan.objective), []
    except InputError as error:
        if not any(device.backend for device in cluster.devices):
            raise
        problem = cost_problem(graph, cluster, costs=estimate_costs(graph, cluster), objective=plan.objective)
        return problem, [f"the predictions rest on estimated costs, since profiling failed: {error}"]
