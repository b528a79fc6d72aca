"""A plan as the arguments of llama.cpp's programs, and the placement that such arguments stand for."""

import re
import shlex
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from placement.envs.costs.serving import DeviceMemory
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.plan import Plan
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.llama_cpp import MIB
from placement.graphs.formats.language.memory import cache_bytes, padded
from placement.graphs.formats.language.model import ATTENTION, FEED_FORWARD_WEIGHTS, HEAD, MICRO_BATCH
from placement.graphs.support.errors import InputError, some

HOST = "CPU"
BUFFERS = {"GPUOpenCL": "OpenCL"}  # -ot names a buffer, which is otherwise called as its device is
SAVED_PROMPT_MIB, CHECKPOINTS = 8192, 32  # llama-server's defaults


def setting_words(graph: LanguageGraph) -> list[str]:
    """Every setting that memory depends on, so that no default changes it."""
    serving = graph.serving
    words = ["-c", serving.batch * padded(serving.context), "-np", serving.batch, "-ub", MICRO_BATCH]
    return [str(word) for word in (*words, "-fa", "on", "-ctk", serving.cache, "-ctv", serving.cache)]


def arguments(graph: LanguageGraph, cluster: Cluster, plan: Plan) -> list[str]:
    placed = plan.devices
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
    words = ["-fit", "off", "-dev", ",".join(gpus) or "none", "-ngl", str(len(slots) - counts[HOST])]
    if len(gpus) > 1:
        words += ["-ts", ",".join(str(counts[name]) for name in gpus)]
    if moved:
        rules = [
            rf"blk\.({'|'.join(map(str, layers))})\.{FEED_FORWARD_WEIGHTS}={BUFFERS.get(to, to)}"
            for to, layers in moved.items()
        ]
        words += ["-ot", ",".join(rules)]
    return [*setting_words(graph), *words]


def flags_of(words: list[str]) -> dict[str, str]:
    return dict(zip(words[::2], words[1::2], strict=False))


def gpus_of(words: list[str]) -> list[str]:
    return [name for name in flags_of(words).get("-dev", "none").split(",") if name != "none"]


def server_words(graph: LanguageGraph, cluster: Cluster, memory: Mapping[str, DeviceMemory]) -> list[str]:
    """They keep llama-server's saved prompts and checkpoints within what a limited host has left."""
    host = cluster.devices[cluster.host_index]
    if host.memory is None:
        return []
    room = max(0, int(host.memory - host.reserve) - memory[host.name].total)
    # A checkpoint copies what cannot be rolled back: sliding caches and recurrent states.
    lossy = [cache if cache.window else replace(cache, keys=0, values=0) for cache in graph.caches]
    each = sum(cache_bytes(cache, graph.serving) for cache in lossy)
    checkpoints = min(CHECKPOINTS, room // 2 // each) if each else CHECKPOINTS
    prompts = min(SAVED_PROMPT_MIB, (room - checkpoints * each) // MIB)
    return ["--cache-ram", str(prompts), "--ctx-checkpoints", str(checkpoints)]


def bench_words(words: list[str]) -> list[str]:
    """In llama-bench, a comma parts the values to try, and the context is just large enough."""
    separators = {"-dev": "/", "-ts": "/", "-ot": ";"}
    flags = {flag: value for flag, value in flags_of(words).items() if flag not in ("-c", "-np", "-fit")}
    pairs = (
        (flag, value.replace(",", separators.get(flag, ",")))
        for flag, value in (flags | {"-fa": "1"}).items()
    )
    return [word for pair in pairs for word in pair]


def spelt_out(graph: LanguageGraph, printed: str, free_bytes: Mapping[str, int]) -> list[str]:
    """The placement that llama-fit-params has `printed`, with a count of layers for each GPU."""
    flags = flags_of(shlex.split(printed))
    if flags.get("-ngl", "-1") == "-1":  # all fits, and it shares the layers out by free memory
        slots, borders = len(graph.caches) + 1, np.cumsum([*free_bytes.values()]) / sum(free_bytes.values())
        counts = np.bincount(
            np.searchsorted(borders, np.arange(slots) / slots, "right"), minlength=len(borders)
        )
        flags |= {"-ngl": str(slots), "-ts": ",".join(map(str, counts))}
    return [word for flag in ("-ngl", "-ts", "-ot") if flag in flags for word in (flag, flags[flag])]


def weight_devices(graph: LanguageGraph, words: list[str]) -> dict[str, Counter[str]]:
    """For each op, its bytes on each device. `words` give a count of layers to each GPU."""
    flags, gpus, slots = flags_of(words), gpus_of(words), len(graph.caches) + 1
    counts = flags.get("-ts", flags["-ngl"]).split(",")
    on_gpus = [gpu for gpu, count in zip(gpus, counts, strict=False) for _ in range(int(count))]
    homes = ([HOST] * slots + on_gpus)[-slots:]
    devices = {buffer: device for device, buffer in BUFFERS.items()}
    rules = [rule.rsplit("=", 1) for rule in flags.get("-ot", "").split(",") if rule]
    found = {graph.ops[0].name: Counter({HOST: 1})}
    for block in graph.model.blocks[1:]:
        home = homes[-1 if block.layer is None else block.layer]
        found[block.name] = Counter() if block.weights else Counter({home: 0})
        for name in block.weights:
            to = next((to for pattern, to in rules if re.search(pattern, name)), home)
            found[block.name][devices.get(to, to)] += graph.weights[name]
    return found
