"""Crashes, hangs and wrong outputs, kept with what reproduces them. Each may be a bug in the compiler."""

import io
import json
import math
import zipfile
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, naming, write_atomically
from placement.tune.jobs.identity import Target, check_fingerprint, digest
from placement.tune.jobs.program import load_capture
from placement.tune.jobs.records import read_record
from placement.tune.jobs.stablehlo import numpy_type
from placement.tune.jobs.store import CompilerSettings, Store
from placement.tune.measuring import Timing, TimingStatus
from placement.tune.workload import TuningWorkload

VERSION = 1


@dataclass(frozen=True)
class Failure:
    name: str
    program: str
    hardware: str
    compiler: str
    settings: CompilerSettings
    status: TimingStatus
    error: str
    details: str  # the traceback, or the worker's last output
    example: str  # names the archive of its inputs; empty if they are to be made up from the shapes
    lacks_data: bool = False  # it failed on inputs or constant arrays that were not kept

    def __post_init__(self) -> None:
        for name in filter(None, (self.program, self.example)):
            check_fingerprint(name)


class Failures:
    """Keeps one program's failures in a folder that can be sent along with a bug report.

    Only with `keep_data` does that hold the call's inputs and the program's constant arrays.
    """

    def __init__(
        self, store: Store, workload: TuningWorkload, target: Target, keep_data: bool = False
    ) -> None:
        self._workload, self._target, self._keep_data = workload, target, keep_data
        self._folder = store.folder / "failures" / workload.program.fingerprint
        self._example, self._lacks_data = "", False
        self.paths: list[Path] = []

    def keep(self, settings: CompilerSettings, timing: Timing) -> None:
        if not self.paths:
            self._save_workload()
        program = self._workload.program
        what: tuple[Any, ...] = (
            *self._target,
            settings,
            timing.status,
            timing.error,
            timing.details,
            self._example,
            self._lacks_data,
        )
        failure = Failure(program.name, program.fingerprint, *what)
        path = self._folder / f"{timing.status}-{digest(settings.key, *self._target)[:8]}.json"
        write_atomically(path, json.dumps({"version": VERSION, **asdict(failure)}, indent=1) + "\n")
        if path not in self.paths:
            self.paths.append(path)

    def _save_workload(self) -> None:
        saved = self._workload.capture.save(self._folder, self._keep_data)
        if not self._keep_data:
            self._lacks_data = saved != self._workload.program or bool(self._workload.example)
        elif self._workload.example is not None:
            packed = io.BytesIO()
            with zipfile.ZipFile(packed, "w") as archive:
                for position, raw in enumerate(self._workload.example):
                    archive.writestr(f"{position}.bin", raw)
                self._example = digest([member.CRC for member in archive.infolist()])
            write_atomically(self._folder / f"{self._example}.zip", packed.getvalue())


def kept_failures(store: Store) -> list[Path]:
    return sorted(store.folder.glob("failures/*/*.json"))


def read_failure(path: PathLike) -> Failure:
    return read_record(path, Failure, VERSION, "failure report")


def workload_of(failure: Failure, folder: Path) -> TuningWorkload:
    capture = load_capture(folder, failure.program)
    if not failure.example:
        return TuningWorkload(capture)
    path = folder / f"{failure.example}.zip"
    sizes = [math.prod(kind.shape) * numpy_type(kind.dtype).itemsize for kind in capture.program.inputs]
    with naming(path):
        try:
            with zipfile.ZipFile(path) as archive:
                if [member.file_size for member in archive.infolist()] != sizes:
                    raise InputError("these are not the inputs of this program")
                return TuningWorkload(capture, tuple(map(archive.read, archive.infolist())))
        except zipfile.BadZipFile as error:
            raise InputError(str(error)) from None
