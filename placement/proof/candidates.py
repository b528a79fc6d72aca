"""Which further problems are worth a search, and which of the searches' splits are worth measuring."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from placement.envs.executors.state import gather_state
from placement.envs.measure.workload import Workload
from placement.envs.problem.plan import Plan
from placement.envs.problem.problem import Problem
from placement.envs.simulator import simulate
from placement.graphs.formats.dims import ranges_in
from placement.graphs.support import progress
from placement.proof import ranges
from placement.proof.baselines import unsplit_options
from placement.proof.earlier_runs import Losers
from placement.proof.final import LEAST_GAIN
from placement.proof.sharding import shard_plans
from placement.proof.variety import on_one_runtime, varied, with_overheads_times

SPLITS_PER_SEARCH = 2
SPLITS_OF_ONLY_SEARCH = 4  # when the search cannot be repeated
FEW_STAGES = 4
OVERHEAD_ERROR = 3.0  # how far off the overheads may be, either way
MAX_PREDICTED_RATIO = 1.15  # a plan is not measured if its prediction is this far above the best one
# Cuts cost more than a profile shows, so a plan of many stages must promise a larger gain.
MARGIN_PER_STAGE, MAX_MARGIN = 0.005, 0.2
BETTER_THAN_PLAIN_SHARDS = 1.05
START_AFRESH = "`placement profile` starts afresh"


class Variant(NamedTuple):
    """Another problem whose plans serve the model too: with other overheads, or with the batch in shards."""

    problem: Problem
    plain: Plan | None = None  # for shards: one on each device
    start: Plan | None = None  # the same, if it is good enough to measure and to search from
    is_searched: bool = True


class Candidates(NamedTuple):
    splits: list[Plan]
    workload: Workload  # that all of them can run
    notes: tuple[str, ...]


def variants_of(problem: Problem, best: Plan, shards: bool, mixes: bool) -> Iterator[Variant]:
    """`best` is the first search's plan. Only a method that `mixes` may return a plan that it did not find.

    Overheads are known only roughly. They are raised after a plan of many stages, and lowered after no split.
    """
    if not 1 < len(best.stages) <= FEW_STAGES:
        factor = OVERHEAD_ERROR if len(best.stages) > 1 else 1 / OVERHEAD_ERROR
        yield Variant(with_overheads_times(problem, factor))
    if shards:
        progress.report("looking for a batch to cut into shards")
        limit = _shard_limit(problem)
        for number, (sharded, plain) in enumerate(shard_plans(problem, limit)):
            schedule = simulate(sharded, plain)
            is_good = mixes and schedule.feasible and schedule.seconds <= limit
            yield Variant(sharded, plain, plain if is_good else None, is_searched=number == 0)


def choose_candidates(
    problem: Problem,
    plans: Sequence[Plan],
    found: Sequence[tuple[Variant, Sequence[Plan]]],
    repeats: bool,
    mixes: bool,
) -> Candidates:
    """The best splits among the first search's `plans`, and among those `found` for the variants."""
    count = SPLITS_PER_SEARCH if repeats else SPLITS_OF_ONLY_SEARCH
    splits = worth_measuring(problem, plans, keep_first=not mixes)[:count]
    sharded: list[Plan] = []
    for variant, others in found:
        if variant.plain is None:
            splits = [*splits[:1], *worth_measuring(variant.problem, others, splits[:1])[:1]]
        else:
            sharded += _good_shards(problem, variant, variant.plain, others)
    workload = ranges.heat_workload(problem)
    dims = ranges_in(problem.graph.source.dims)
    if sharded and sharded[0].rewrites[0]["dim"] in dims:
        # Over a range of batches, shards need an unsplit plan for the sizes that they cannot cut.
        has_fallback = any(simulate(problem, plan).feasible for plan in unsplit_options(problem))
        workload = ranges.suited_to(sharded[0], workload, dims)
        sharded = [plan for plan in sharded if has_fallback and ranges.serves(plan, workload)]
    losers = Losers(problem)
    kept = [plan for plan in (*splits, *sharded) if plan not in losers]
    skipped = len(splits) + len(sharded) - len(kept)
    note = f"{skipped} of the splits lost in an earlier run and were not timed; {START_AFRESH}"
    return Candidates(kept, workload, (note,) * bool(skipped))


def worth_measuring(
    problem: Problem, plans: Sequence[Plan], known: Sequence[Plan] = (), keep_first: bool = False
) -> list[Plan]:
    """The splits that are predicted to gain, less those that resemble an earlier or a `known` plan."""
    schedules = [simulate(problem, plan) for plan in plans]
    unsplit = [simulate(problem, plan) for plan in unsplit_options(problem)]
    to_beat = min((schedule.seconds for schedule in unsplit if schedule.feasible), default=math.inf)
    limit = MAX_PREDICTED_RATIO * min((schedule.seconds for schedule in schedules), default=0.0)
    chosen = list(plans[: int(keep_first)])
    for schedule in schedules:
        margin = min(MAX_MARGIN, MARGIN_PER_STAGE * len(schedule.plan.stages))
        if schedule.seconds <= min(limit, to_beat / (LEAST_GAIN + margin)):
            chosen.append(schedule.plan)
    runnable = (gather_state(problem.graph, on_one_runtime(problem, plan)) for plan in chosen)
    return varied(
        problem, [p for p in runnable if len(p.stages) > 1 and simulate(problem, p).feasible], known
    )


def _shard_limit(problem: Problem) -> float:
    """Smaller batches suit the caches, so shards are measured even if they are predicted to lose a little."""
    unsplit = [simulate(problem, plan).seconds for plan in unsplit_options(problem)]
    return MAX_PREDICTED_RATIO * min(unsplit, default=math.inf)


def _good_shards(problem: Problem, variant: Variant, plain: Plan, searched: Sequence[Plan]) -> list[Plan]:
    found, to_beat = [], _shard_limit(problem)
    if variant.start is not None:
        found, to_beat = [plain], simulate(variant.problem, plain).seconds / BETTER_THAN_PLAIN_SHARDS
    for plan in (replace(plan, rewrites=plain.rewrites) for plan in searched[:1]):
        if len(plan.stages) > 1 and simulate(variant.problem, plan).seconds <= to_beat:
            found.append(plan)
    return found
