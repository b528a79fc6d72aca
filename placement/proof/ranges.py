"""A plan for a range of sizes: finals at both ends and between them, and what runs at which size."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import groupby, pairwise

from placement.envs.executors.backends import unsplit_device, unsplit_plan
from placement.envs.measure.workload import Workload
from placement.envs.problem.plan import Fallback, Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.graphs.formats.dims import Range, ranges_in
from placement.proof.final import Final, hold_final
from placement.proof.race import Race
from placement.proof.sharding import cuts_evenly, uneven_batches

HALVINGS = 2  # of the stretch between a size at which the split wins and one at which it does not
SWITCH_GAIN = 1.03  # a smaller one does not pay for loading the model on another device too


def work_of(workload: Workload) -> int:
    """The product of the sizes, which puts workloads of several dimensions in one order."""
    return math.prod(max(1, size) for _, size in workload.sizes)


def middle_of(ranges: Mapping[str, Range]) -> Workload:
    return Workload(
        tuple((name, (low + high) // 2 + (low + high) % 2) for name, (low, high) in ranges.items())
    )


def heat_workload(problem: Problem) -> Workload:
    """The top of a range can take seconds a call, so checks and heats run at its middle."""
    return middle_of(ranges_in(problem.graph.source.dims))


def suited_to(split: Plan | None, workload: Workload, ranges: Mapping[str, Range]) -> Workload:
    """The same sizes, but with the nearest batch that the split's shards cut evenly, if there is one."""
    sizes = dict(workload.sizes)
    for rewrite in split.rewrites if split else ():
        if (dim := rewrite["dim"]) in sizes:
            (low, high), reach = ranges[dim], sum(rewrite["shares"])
            near = range(max(low, sizes[dim] - reach), min(high, sizes[dim] + reach) + 1)
            even = [batch for batch in near if cuts_evenly(rewrite, batch)]
            sizes[dim] = min(even, key=lambda batch: abs(batch - sizes[dim]), default=sizes[dim])
    return replace(workload, sizes=tuple(sizes.items()))


def serves(split: Plan | None, workload: Workload) -> bool:
    sizes = dict(workload.sizes)
    rewrites = [] if split is None else [rewrite for rewrite in split.rewrites if rewrite["dim"] in sizes]
    return split is not None and all(cuts_evenly(rewrite, sizes[rewrite["dim"]]) for rewrite in rewrites)


def hold_finals(race: Race, split: Plan | None, options: Sequence[Plan]) -> list[Final] | None:
    """From the smallest size to the largest. None if a finalist fails."""
    ranges, step = ranges_in(race.problem.graph.source.dims), race.step
    low, high = (Workload(tuple((name, ends[end]) for name, ends in ranges.items())) for end in (0, 1))
    waiting = [low, suited_to(split, middle_of(ranges), ranges), high]
    if not serves(split, high):
        waiting.append(suited_to(split, high, ranges))
    finals: dict[Workload, Final] = {}
    for _ in range(1 + HALVINGS):
        for workload in waiting:
            if workload not in finals:
                race.step = f"{step}, at {', '.join(f'{name}={size}' for name, size in workload.sizes)}"
                final = hold_final(race, split if serves(split, workload) else None, options, workload)
                race.step = step
                if final is None:
                    return None
                finals[workload] = final
        ordered = sorted(finals.values(), key=lambda final: work_of(final.workload))
        changes = [(a.workload, b.workload) for a, b in pairwise(ordered) if a.has_split != b.has_split]
        waiting = [suited_to(split, _between(*pair), ranges) for pair in changes]
    return ordered


def _between(first: Workload, second: Workload) -> Workload:
    pairs = zip(first.sizes, second.sizes, strict=True)
    return Workload(tuple((name, round(math.sqrt(max(a, min(b, 1)) * b))) for (name, a), (_, b) in pairs))


def settle(problem: Problem, finals: Sequence[Final]) -> tuple[Plan, list[Final]]:
    """The plan for the whole range, and the finals with the winners that it really runs."""
    usual = _usual_unsplit(finals)
    finals = [_with_fewer_devices(final, usual) for final in finals]
    plan = _with_fallbacks(problem, finals)
    if usual is None or _fits(problem, plan):
        return plan, finals
    split = next((final.winner for final in finals if final.has_split), None)
    gains = split and not split.rewrites and math.prod(final.gain(split) for final in finals) > 1
    only = split if split and gains else usual
    return only, [replace(final, winner=only) for final in finals]


def _usual_unsplit(finals: Sequence[Final]) -> Plan | None:
    """The one that is fastest over all sizes."""
    options = dict.fromkeys(final.unsplit for final in finals if final.unsplit)
    return max(options, key=lambda plan: math.prod(final.gain(plan) for final in finals), default=None)


def _with_fewer_devices(final: Final, usual: Plan | None) -> Final:
    if usual is None or final.gain(usual) * SWITCH_GAIN < 1:
        return final
    return replace(final, unsplit=usual, winner=final.winner if final.has_split else usual)


def _with_fallbacks(problem: Problem, finals: Sequence[Final]) -> Plan:
    """A split runs only from one size at which it won to the next. Other sizes go to the nearest's best."""
    main = next((final.winner for final in finals if final.has_split), finals[-1].winner)
    if finals[0].unsplit is None:
        return main
    ranges = ranges_in(problem.graph.source.dims)
    uneven = [
        {rewrite["dim"]: run}
        for rewrite in main.rewrites
        if rewrite["dim"] in ranges
        for run in uneven_batches(rewrite, *ranges[rewrite["dim"]])
    ]
    fallbacks = []
    for (unsplit, is_main), group in groupby(_stretches(finals, main), key=lambda stretch: stretch[1]):
        works = [work for work, _ in group]
        device, work = unsplit_device(unsplit), (works[0][0], works[-1][1])
        for sizes in uneven if is_main else [{}]:
            fallbacks.append(Fallback(device, sizes, work=work))
    return replace(main, fallbacks=fallbacks)


def _stretches(finals: Sequence[Final], main: Plan) -> list[tuple[Range, tuple[Plan, bool]]]:
    """For each final: the range of work that it decides, its best unsplit plan, and whether `main` won."""
    starts = [work_of(finals[0].workload)]
    for before, after in pairwise(finals):
        small, large = work_of(before.workload), work_of(after.workload)
        if before.has_split == after.has_split:
            starts.append(math.isqrt(small * large) + 1)
        else:
            starts.append(small + 1 if before.has_split else large)
    ends = [*(start - 1 for start in starts[1:]), work_of(finals[-1].workload)]
    return [
        ((start, end), (final.unsplit or main, final.winner == main))
        for final, start, end in zip(finals, starts, ends, strict=True)
        if start <= end
    ]


def _fits(problem: Problem, plan: Plan) -> bool:
    """A fallback's weights stay loaded beside the plan's."""
    peaks = Counter(simulate(problem, plan).peak_memory)
    for name in {fallback.device for fallback in plan.fallbacks}:
        peaks.update(simulate(problem, unsplit_plan(problem.graph, name)).peak_memory)
    return all(d.memory is None or peaks[d.name] <= d.memory - d.reserve for d in problem.cluster.devices)
