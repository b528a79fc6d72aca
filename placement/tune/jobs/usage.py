"""What a job says about itself: for each program, its calls, its time, and whether an entry was applied."""

import atexit
import json
import os
import secrets
import statistics
import threading
import time
import warnings
from collections import deque
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Literal

from placement.graphs.support.errors import InputError
from placement.graphs.support.files import naming, write_atomically
from placement.tune.jobs.identity import check_fingerprint
from placement.tune.jobs.records import read_record

VERSION = 1
SAVE_EVERY_SECONDS = 30

Delivery = Literal["applied", "missed", "failed"]


@dataclass(frozen=True)
class Use:
    name: str
    program: str
    hardware: str
    compiler: str
    delivery: Delivery
    speedup: float  # of the entry that was applied, or 1
    calls: int = 0
    seconds: float = 0.0  # calls times the median of the timed ones

    def __post_init__(self) -> None:
        check_fingerprint(self.program)


@dataclass(frozen=True)
class JobRecord:
    uses: list[Use]


@dataclass
class CallCounter:
    use: Use
    calls: int = 0
    timings: deque[float] = field(default_factory=lambda: deque(maxlen=256))

    def reading(self) -> Use:
        seconds = self.calls * statistics.median(list(self.timings) or [0.0])
        return replace(self.use, calls=self.calls, seconds=seconds)


class Job:
    """This process's record in a folder. It has a file of its own, so jobs never wait for each other."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.counters: list[CallCounter] = []
        self._name = secrets.token_hex(6)
        self._saved = time.monotonic()
        self._saving = threading.Lock()
        atexit.register(self.save)

    def save_if_due(self) -> None:
        if time.monotonic() - self._saved > SAVE_EVERY_SECONDS:
            self.save()

    def save(self) -> None:
        self._saved = time.monotonic()
        if not self.counters:
            return
        path = self.folder / "jobs" / f"{self._name}-{os.getpid()}.json"
        try:
            with self._saving, naming(path):
                record = JobRecord([counter.reading() for counter in self.counters])
                path.parent.mkdir(parents=True, exist_ok=True)
                write_atomically(path, json.dumps({"version": VERSION, **asdict(record)}, indent=1) + "\n")
        except InputError as error:  # a full disk must not stop the job
            warnings.warn(f"the tuning record was not saved: {error}", stacklevel=2)


_jobs: dict[Path, Job] = {}


def job_in(folder: Path) -> Job:
    folder = folder.absolute()
    if folder not in _jobs:
        _jobs[folder] = Job(folder)
    return _jobs[folder]


def save_records() -> None:
    """Write this process's records now. That also happens every 30 s and at a normal exit."""
    for job in list(_jobs.values()):
        job.save()


def read_job(path: Path) -> list[Use]:
    return read_record(path, JobRecord, VERSION, "job record").uses
