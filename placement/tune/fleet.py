"""The records of many jobs, merged, so that what uses the most time is tuned first."""

import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from placement.graphs.support.errors import InputError, PlacementError, some
from placement.graphs.support.files import PathLike
from placement.tune.jobs.program import load_capture
from placement.tune.jobs.store import Store
from placement.tune.jobs.usage import Use, read_job
from placement.tune.search import Search, TuneOptions, Tuning
from placement.tune.workers import TuningWorkers
from placement.tune.workload import TuningWorkload

Warn = Callable[[str], object]


@dataclass(frozen=True)
class ProgramUsage:
    """One program on one kind of hardware, over all jobs."""

    uses: tuple[Use, ...]
    folder: Path  # where the program is recorded

    @property
    def first(self) -> Use:
        return self.uses[0]

    @property
    def seconds(self) -> float:
        return sum(use.seconds for use in self.uses)


def usage_by_time(folders: Sequence[PathLike], warn: Warn) -> list[ProgramUsage]:
    """Most time first. A damaged record is left out; one that was copied to two folders counts once."""
    jobs: dict[str, Path] = {}
    for folder in map(Path, folders):
        if not (folder / "jobs").is_dir():
            raise InputError(f"{folder}: no job has recorded here; see `record` in placement.jit")
        jobs |= {path.name: path for path in sorted(folder.glob("jobs/*.json"))}
    uses: dict[tuple[str, str], list[Use]] = defaultdict(list)
    homes = {}
    for path in jobs.values():
        try:
            for use in read_job(path):
                uses[use.program, use.hardware].append(use)
                homes[use.program] = path.parent.parent
        except InputError as error:
            warn(f"left out {error}")
    usages = [ProgramUsage(tuple(found), homes[program]) for (program, _), found in uses.items()]
    return sorted(usages, key=lambda usage: -usage.seconds)


def tune_recorded(
    workers: TuningWorkers, store: Store, usages: Sequence[ProgramUsage], options: TuneOptions, warn: Warn
) -> Iterator[Tuning | PlacementError]:
    """In order, those that ran on the workers' hardware. A program that cannot be tuned stops no other."""
    here = [usage for usage in usages if usage.first.hardware == workers.target.hardware]
    if others := {usage.first.hardware for usage in usages} - {workers.target.hardware}:
        warn(f"left out what ran on {some(sorted(others))}; the workers have {workers.target.hardware!r}")
    for usage in here:
        try:
            workload = TuningWorkload(load_capture(usage.folder, usage.first.program))
            yield Search(workers, store, workload, options, time.monotonic()).run()
        except PlacementError as error:
            yield error
