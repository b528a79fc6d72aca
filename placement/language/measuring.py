"""From the search's plan to the one kept: llama.cpp confirms its memory, and times it against rivals."""

import json
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, replace
from statistics import median
from typing import Any

import numpy as np

from placement.envs.costs.serving import predict
from placement.envs.hardware.catalogue import DeviceModel, find_model
from placement.envs.hardware.serving_devices import FoundGpu
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import plan_from
from placement.graphs.formats.language import llama_cpp
from placement.graphs.formats.language.gguf_names import first_shard
from placement.graphs.formats.language.llama_cpp import LlamaCppError
from placement.graphs.formats.language.model import DECODE
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, some
from placement.language.arguments import (
    HOST,
    arguments,
    bench_words,
    gpus_of,
    setting_words,
    spelt_out,
    weight_devices,
)
from placement.language.counting import Counted, confirm, count, excess, listed_gpus
from placement.language.planning import graph_of
from placement.placers.layers import LayerSearch

OWN_ARGUMENTS = "llama_cpp_arguments"  # in a plan's results: a placement that its stages cannot state
FIT, TENSOR_SPLIT = "llama.cpp's own fit", "llama.cpp's tensor split"
OTHER_PLANS = 2  # each costs a load of the model
WORTH_TIMING = 1.5  # times the best plan's predicted seconds
TOKENS, REPEATS = 16, 3


@dataclass
class BenchEntry:
    name: str
    words: list[str]
    plan: Plan | None  # None if stages cannot state it within our own count
    counted: Counted | None = None
    seconds: float | None = None
    error: str | None = None


def checked_by_runtime(problem: Problem, plan: Plan, measure: bool | None, has_others: bool) -> Plan:
    """By default it measures where it can. `has_others` allows more of our plans than the one given."""
    graph, notes = graph_of(problem), list[str]()
    try:
        gpus = listed_gpus(problem)
        absent = (
            [x for x in gpus_of(arguments(graph, problem.cluster, plan)) if x not in gpus]
            if gpus is not None
            else []
        )
        obstacle = _obstacle(problem, gpus, is_asked=bool(measure))
        if measure and obstacle:
            raise InputError(f"the plan cannot be measured: {obstacle}")
        if gpus is None or absent:
            unchecked = f"llama.cpp has not confirmed the plan, since it lists no {some(absent)} here"
            return replace(plan, results={"notes": [unchecked]}) if absent else plan
        plan, counted = confirm(problem, plan)
    except LlamaCppError as error:
        return replace(plan, results={"notes": [f"llama.cpp could not confirm the plan: {error}"]})
    kept, results = BenchEntry("", [], plan, counted), dict[str, Any]()
    if measure is not False and obstacle:
        notes.append(f"nothing was measured, since {obstacle}")
    elif measure is not False:
        kept, results, notes = _race(problem, _entry(problem, plan, counted), gpus, has_others)
    assert kept.counted is not None
    results["counted_memory"] = {name: asdict(use) for name, use in kept.counted.items()}
    return replace(kept.plan or plan, results=results | ({"notes": notes} if notes else {}))


def _obstacle(problem: Problem, gpus: Mapping[str, FoundGpu] | None, is_asked: bool) -> str | None:
    graph, cluster = graph_of(problem), problem.cluster
    if gpus is None or not llama_cpp.is_installed(llama_cpp.BENCH):
        return f"that needs a GGUF file, and a llama.cpp that loads it on PATH, with {llama_cpp.BENCH}"
    if not graph.model.has_weights:
        return "the file holds zeros in place of weights"
    if graph.serving.batch > 1 or problem.objective != "latency":
        return f"{llama_cpp.BENCH} times one sequence at a time"

    def is_here(name: str, model: str | None) -> bool:
        found = gpus[name].model if name in gpus else None
        is_alike = model is None or (found is not None and _same_card(found, find_model(model)))
        return name in gpus and (is_asked or is_alike)

    others = [
        x.name
        for i, x in enumerate(cluster.devices)
        if i != cluster.host_index and not is_here(x.name, x.model)
    ]
    return f"the devices {some(others)} are not this machine's" if others else None


def _same_card(a: DeviceModel, b: DeviceModel) -> bool:
    """In any size of memory."""
    return (a.generation, a.multiprocessors) == (b.generation, b.multiprocessors)


def _entry(problem: Problem, plan: Plan, counted: Counted | None = None) -> BenchEntry:
    graph = graph_of(problem)
    words = arguments(graph, problem.cluster, plan)
    host_works = sum(device == plan.stages[0].device for device in plan.devices.values()) > 1
    return BenchEntry(
        "our plan on " + " + ".join([*gpus_of(words), *[HOST] * host_works]), words, plan, counted
    )


def _other_plans(problem: Problem, first: BenchEntry) -> list[BenchEntry]:
    """The best for other sets of devices. Where a GPU's speed is a guess, so is that it beats the host."""
    cluster, host, ops = problem.cluster, problem.cluster.host_index, len(problem.graph)
    alone = [np.array([host, *[device] * (ops - 1)]) for device in range(len(cluster))]
    by_devices: dict[frozenset[int], np.ndarray] = {}
    for devices in [*alone, *(x for score, x in LayerSearch(problem).best(lambda: False) if score.fits)]:
        by_devices.setdefault(frozenset(devices[1:].tolist()), devices)
    is_guess = any(i != host and not (x.model or x.memory_bandwidth) for i, x in enumerate(cluster.devices))
    assert first.plan is not None
    best, ranked = predict(problem, first.plan).seconds, dict[tuple[bool, float], BenchEntry]()
    for used, devices in by_devices.items():
        prediction, is_due = (
            predict(problem, plan := plan_from(problem, devices)),
            is_guess and used == {host},
        )
        is_near = is_due or prediction.seconds <= WORTH_TIMING * best
        if is_near and not prediction.violations and prediction.seconds != best:  # equal GPUs are timed once
            ranked.setdefault((not is_due, prediction.seconds), _entry(problem, plan))
    others = [ranked[key] for key in sorted(ranked)]
    return [each for each in others if set(each.name.split()) != set(first.name.split())][:OTHER_PLANS]


def _rivals(problem: Problem, gpus: Mapping[str, FoundGpu]) -> Iterator[BenchEntry]:
    """llama.cpp's own placements, within the same limits of memory. They know of no other rules."""
    graph, cluster = graph_of(problem), problem.cluster
    limits = zip(cluster.names, problem.tables.capacity, strict=True)
    room = {name: int(min(limit, gpus[name].free)) // llama_cpp.MIB for name, limit in limits if name in gpus}
    if cluster.pins or cluster.together or any(cluster.device(name).unsupported for name in room):
        return
    common = [*setting_words(graph), "-fit", "off", "-dev", ",".join(room) or "none"]
    try:
        words = common + (
            _fitted_words(problem, {name: gpus[name].free for name in room}, room) if room else ["-ngl", "0"]
        )
        yield BenchEntry(FIT, words, _plan_of(problem, words))
    except LlamaCppError as error:
        yield BenchEntry(FIT, common, None, error=str(error))
    if len(room) > 1:
        shares = ",".join(str(max(mib, 1)) for mib in room.values())
        yield BenchEntry(
            TENSOR_SPLIT, [*common, "-ngl", str(len(graph.caches) + 1), "-sm", "tensor", "-ts", shares], None
        )


def _fitted_words(problem: Problem, free_bytes: Mapping[str, int], room_mib: Mapping[str, int]) -> list[str]:
    graph = graph_of(problem)
    margins = ",".join(str(free_bytes[name] // llama_cpp.MIB - mib) for name, mib in room_mib.items())
    asked = ["-m", first_shard(graph.model.origin), *setting_words(graph), "-dev", ",".join(room_mib)]
    return spelt_out(graph, llama_cpp.run(llama_cpp.FIT, *asked, "-fitt", margins).stdout, free_bytes)


def _plan_of(problem: Problem, words: list[str]) -> Plan | None:
    cluster, shares = problem.cluster, weight_devices(graph_of(problem), words).values()
    if any(len(share) > 1 or not {*share} <= {HOST, *cluster.names} for share in shares):
        return None
    plan = plan_from(problem, [cluster.host_index if x == HOST else cluster.index(x) for (x,) in shares])
    return None if predict(problem, plan).violations else plan


def _time(problem: Problem, entry: BenchEntry) -> None:
    """The prompt, or a step of decoding after it. Filling a long context would take too long."""
    graph = graph_of(problem)
    entry.counted = entry.counted or count(problem, entry.words)
    if excess(problem, entry.counted):
        raise LlamaCppError("it does not fit")
    decodes, prompt = graph.serving.phase == DECODE, graph.serving.prompt
    work = ["-p", 0, "-n", TOKENS, "-d", _depth(problem)] if decodes else ["-p", prompt, "-n", 0]
    file = first_shard(graph.model.origin)
    with llama_cpp.without_commas(file) as path:
        done = llama_cpp.run(
            llama_cpp.BENCH, "-m", path, *bench_words(entry.words), *work, "-r", REPEATS, "-o", "json"
        )
    try:
        entry.seconds = median(json.loads(done.stdout)[0]["samples_ns"]) / 1e9 / (TOKENS if decodes else 1)
    except (ValueError, LookupError, TypeError):
        raise LlamaCppError(f"{llama_cpp.BENCH} printed no timings") from None


def _depth(problem: Problem) -> int:
    serving = graph_of(problem).serving
    return max(0, min(serving.prompt, serving.context - TOKENS))


def _race(
    problem: Problem, first: BenchEntry, gpus: Mapping[str, FoundGpu], has_others: bool
) -> tuple[BenchEntry, dict[str, Any], list[str]]:
    """The fastest, its results and notes. Each different placement is loaded once."""
    entries, results = [first], dict[str, Any]()
    try:
        entries += [*(_other_plans(problem, first) if has_others else ()), *_rivals(problem, gpus)]
        for number, each in enumerate(entries):
            progress.report(f"timing {each.name} with {llama_cpp.BENCH} ({number + 1} of {len(entries)})")
            if same := [
                x for x in entries[:number] if x.plan and each.plan and x.plan.devices == each.plan.devices
            ]:
                each.counted, each.seconds, each.error = same[0].counted, same[0].seconds, same[0].error
            elif each.error is None:
                try:
                    _time(problem, each)
                except LlamaCppError as error:
                    each.error = str(error)
    except KeyboardInterrupt:
        results["interrupted"] = True
    notes = [f"{each.name} was not timed: {each.error}" for each in entries if each.error]
    if not (timed := [each for each in entries if each.seconds is not None]):
        return first, results, notes
    kept, decodes = min(timed, key=lambda each: each.seconds or 0), graph_of(problem).serving.phase == DECODE
    results |= {
        "measured_seconds": kept.seconds,
        "measured_token_seconds" if decodes else "measured_first_token_seconds": kept.seconds,
        "baseline": FIT,
        "baseline_measured_seconds": next((each.seconds for each in timed if each.name == FIT), None),
        "llama_bench": {
            "kept": kept.name,
            "depth": _depth(problem) if decodes else 0,
            "trials": [
                {"plan": x.name, "arguments": x.words, "measured_seconds": x.seconds, "error": x.error}
                for x in entries
            ],
        },
    }
    if kept.name in (FIT, TENSOR_SPLIT):
        notes.append(f"{kept.name} measured fastest, so it was kept")
    if kept.plan is None:
        results[OWN_ARGUMENTS] = kept.words
        notes.append(
            "the export will have its arguments; the stages and predictions are of our own best plan"
        )
    return kept, results, notes
