"""A language model's plan as arguments for llama.cpp."""

import json
import re
from collections import Counter
from typing import Any

from placement.envs.problem.cluster import Cluster
from placement.envs.problem.plan import Plan
from placement.export.folder import KIND, MANIFEST, replacing
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.memory import MICRO_BATCH, padded
from placement.graphs.formats.language.model import ATTENTION, FEED_FORWARD_WEIGHTS, HEAD
from placement.graphs.support.errors import InputError, some
from placement.graphs.support.files import PathLike

VERSION = 1
FILE, HOST = "llama.cpp.json", "CPU"
USUAL_NAMES = re.compile(r"(CUDA|Vulkan|ROCm|SYCL|MTL|MUSA|CANN|RPC)\d+|Metal|GPUOpenCL")


def arguments(graph: LanguageGraph, cluster: Cluster, plan: Plan) -> list[str]:
    """Every setting that memory depends on is given, so that neither defaults nor `--fit` change it."""
    serving, placed = graph.serving, plan.devices
    names = {name: HOST if i == cluster.host_index else name for i, name in enumerate(cluster.names)}
    slots: list[str] = []
    moved: dict[str, list[int | None]] = {}
    for block in graph.model.blocks[1:]:
        device = names[placed[block.name]]
        if block.kind in (ATTENTION, HEAD):
            slots.append(device)
        elif device != slots[-1]:
            moved.setdefault(device, []).append(block.layer)
    gpus = [name for name in dict.fromkeys([*slots, *moved]) if name != HOST]
    if unfit := [name for name in gpus if re.search(r"[,=\s]|^-", name) or name.upper() in (HOST, "NONE")]:
        raise InputError(f"{some(unfit)} cannot name a GPU of llama.cpp; see llama-server --list-devices")

    counts = Counter(slots)
    words = ["-c", serving.batch * padded(serving.context), "-np", serving.batch, "-ub", MICRO_BATCH]
    words += ["-fa", "on", "-ctk", serving.cache, "-ctv", serving.cache, "-fit", "off"]
    words += ["-dev", ",".join(gpus) or "none", "-ngl", len(slots) - counts[HOST]]
    if len(gpus) > 1:
        words += ["-ts", ",".join(str(counts[name]) for name in gpus)]
    if moved:
        rules = [rf"blk\.({'|'.join(map(str, x))})\.{FEED_FORWARD_WEIGHTS}={to}" for to, x in moved.items()]
        words += ["-ot", ",".join(rules)]
    return [str(word) for word in words]


def export_llama_cpp(
    graph: LanguageGraph, cluster: Cluster, plan: Plan, folder: PathLike, predicted: dict[str, Any]
) -> dict[str, Any]:
    words = arguments(graph, cluster, plan)
    facts = {"files": [FILE, MANIFEST], "arguments": words, **predicted}
    with replacing(folder) as draft:
        document = {"version": VERSION, "model": graph.name, "arguments": words, **predicted}
        (draft / FILE).write_text(json.dumps(document, indent=2) + "\n")
        manifest = {"version": VERSION, "kind": KIND, "model": graph.name, "files": facts["files"]}
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=2) + "\n")
    gpus = words[words.index("-dev") + 1].split(",")
    odd = [name for name in gpus if name != "none" and not USUAL_NAMES.fullmatch(name)]
    note = f"{some(odd)} must be spelt as llama-server --list-devices prints them, such as CUDA0"
    return facts | {"notes": [note] if odd else []}
