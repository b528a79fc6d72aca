"""Keeping the store true: carry entries over to this compiler, and retire those that are slow or wrong."""

import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal

from placement.graphs.support import progress
from placement.graphs.support.errors import PlacementError
from placement.tune.confirmation import Verdict, confirm
from placement.tune.failures import Failures
from placement.tune.jobs.identity import Target
from placement.tune.jobs.program import load_capture
from placement.tune.jobs.store import Entries, Entry, Store
from placement.tune.journal import Journal, RunSummary
from placement.tune.runner import TrialRunner
from placement.tune.workers import TuningWorkers
from placement.tune.workload import TuningWorkload

Action = Literal["kept", "carried", "retired", "undecided", "unchecked"]


@dataclass(frozen=True)
class Recheck:
    name: str
    program: str
    action: Action
    reason: str


def due_entries(entries: Entries, target: Target) -> list[Entry]:
    """For each program on this hardware: its entry for this compiler, or else its latest for another."""
    here = [entry for entry in entries.values() if entry.hardware == target.hardware]
    here.sort(
        key=lambda entry: (entry.compiler == target.compiler, entry.status == "active", entry.evidence.date)
    )
    return [entry for entry in {entry.program: entry for entry in here}.values() if entry.status == "active"]


def recheck(
    workers: TuningWorkers, store: Store, seconds: float, keep_data: bool = False
) -> Iterator[Recheck]:
    """`seconds` is the time for each entry."""
    for entry in due_entries(store.read(), workers.target):
        progress.report(f"rechecking {entry.name}")
        started = time.monotonic()
        try:
            verdict = _judge(workers, store, entry, seconds, keep_data)
        except PlacementError as error:  # no evidence against the entry
            yield Recheck(entry.name, entry.program, "unchecked", str(error))
            continue
        action = _apply(store, entry, verdict, workers.target.compiler)
        summary = RunSummary("", seconds, entry.evidence.speedup, round(time.monotonic() - started, 3))
        Journal.of(store, entry.program, workers.target).add([summary])
        yield Recheck(entry.name, entry.program, action, verdict.reason)


def _judge(workers: TuningWorkers, store: Store, entry: Entry, seconds: float, keep_data: bool) -> Verdict:
    deadline = time.monotonic() + seconds
    workload = TuningWorkload(load_capture(store.folder, entry.program))
    runner = TrialRunner(workers, workload, Failures(store, workload, workers.target, keep_data).keep)
    return confirm(runner, entry.settings, seconds, deadline)


def _apply(store: Store, entry: Entry, verdict: Verdict, compiler: str) -> Action:
    """The entry of another compiler stays as it is, for the jobs that still use that one."""
    if verdict.finding == "unsure":
        return "undecided"
    renewed = replace(entry, compiler=compiler, evidence=verdict.evidence or entry.evidence)
    if verdict.finding != "faster":
        renewed = replace(renewed, status="retired", reason=verdict.reason)

    def put_unless_retuned(entries: Entries) -> None:
        if entries.get(entry.key) == entry and entries.get(renewed.key, entry) == entry:
            entries[renewed.key] = renewed

    store.update(put_unless_retuned)
    if renewed.status == "retired":
        return "retired"
    return "kept" if entry.compiler == compiler else "carried"
