"""What tuning has done for the recorded jobs, and what it has cost. It needs no JAX and no worker."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

from placement.tune.failures import kept_failures
from placement.tune.fleet import ProgramUsage
from placement.tune.jobs.store import CompilerSettings, Entry, Store
from placement.tune.jobs.usage import Use
from placement.tune.journal import Journal


@dataclass(frozen=True)
class ProgramStatus:
    name: str
    program: str
    hardware: str
    calls: int
    seconds: float
    tuned: bool  # whether every job that ran it would now find an entry
    failed_deliveries: int


@dataclass(frozen=True)
class SettingStatus:
    setting: str
    entries: int
    effect: float  # the geometric mean of the speedup that those entries lose without it


@dataclass(frozen=True)
class TuningStatus:
    entries: list[Entry]
    programs: list[ProgramStatus]  # most time first
    coverage: float | None  # the share of the recorded time that has an entry now
    adoption: float | None  # the share of that time in which an entry was applied
    estimated_seconds_saved: float
    seconds_spent: float
    settings: list[SettingStatus]
    failures: list[str]


def status(store: Store, usages: Sequence[ProgramUsage]) -> TuningStatus:
    entries = store.read()
    active = {key: entry for key, entry in entries.items() if entry.status == "active"}

    def is_covered(use: Use) -> bool:
        return (use.program, use.hardware, use.compiler) in active

    def describe(usage: ProgramUsage) -> ProgramStatus:
        uses, first = usage.uses, usage.first
        calls, failed = sum(use.calls for use in uses), sum(use.delivery == "failed" for use in uses)
        tuned = all(map(is_covered, uses))
        return ProgramStatus(first.name, first.program, first.hardware, calls, usage.seconds, tuned, failed)

    uses = [use for usage in usages for use in usage.uses]
    covered = list(filter(is_covered, uses))
    return TuningStatus(
        entries=list(entries.values()),
        programs=list(map(describe, usages)),
        coverage=_share(covered, uses),
        adoption=_share([use for use in covered if use.delivery == "applied"], covered),
        estimated_seconds_saved=sum(use.seconds * (use.speedup - 1) for use in uses),
        seconds_spent=sum(journal.seconds for journal in Journal.all_in(store)),
        settings=_settings(list(active.values())),
        failures=list(map(str, kept_failures(store))),
    )


def _share(part: Sequence[Use], whole: Sequence[Use]) -> float | None:
    total = sum(use.seconds for use in whole)
    return sum(use.seconds for use in part) / total if total else None


def _settings(entries: Sequence[Entry]) -> list[SettingStatus]:
    effects = defaultdict(list)
    for entry in entries:
        for name, value in {**entry.settings.sizes, **entry.settings.flags}.items():
            if entry.effects.get(name, 0) > 0:
                effects[str(CompilerSettings({name: value}))].append(entry.effects[name])
    rows = [
        SettingStatus(name, len(found), statistics.geometric_mean(found)) for name, found in effects.items()
    ]
    return sorted(rows, key=lambda row: -(row.effect**row.entries))
