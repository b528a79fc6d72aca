"""A language model's plan as a device map in whole layers, for `from_pretrained`."""

from typing import Any

from placement.envs.problem.cluster import Cluster
from placement.envs.problem.plan import Plan
from placement.export.device_map.files import MAP, accelerate_names, write_map
from placement.export.folder import MANIFEST
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.support.files import PathLike


def export_layer_map(
    graph: LanguageGraph, cluster: Cluster, plan: Plan, folder: PathLike, predicted: dict[str, Any]
) -> dict[str, Any]:
    """The keys are in running order, since accelerate computes "cpu" layers on the first GPU listed."""
    placed, model = plan.devices, graph.model
    targets = accelerate_names(cluster, set(placed.values()))
    device_map = {
        module: targets[placed[block.name]]
        for block in model.blocks
        for module in model.modules.get(block.name, ())
    }
    if len(targets) == 1:
        device_map = dict.fromkeys([""], *targets.values())
    facts = {"files": [MAP, MANIFEST], "devices": targets, **predicted}
    write_map(folder, graph.name, device_map, facts)
    notes = []
    if "cpu" in device_map.values() and len(targets) > 1:
        notes.append(
            "each 'cpu' layer is copied to a GPU for every token, as predicted; try --runtime llama.cpp"
        )
    return facts | {"notes": notes}
