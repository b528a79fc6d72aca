"""What a matrix keeps of each run, to resume: a folder named after all that decides the result."""

import hashlib
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from placement.graphs.support.files import check_version, checked, naming, read_json, write_atomically
from placement.matrix.jobs import CHECKPOINT, JobResult

VERSION, RECORD = 1, "run.json"


class TrainingFigures(msgspec.Struct, omit_defaults=True):
    updates: int | None = None
    training_seconds: float | None = None


class PlacingFigures(msgspec.Struct, omit_defaults=True):
    predicted_seconds: float | None = None
    evaluations: int | None = None
    search_seconds: float | None = None
    error: str | None = None


class RunRecord(msgspec.Struct):
    version: int
    recipe: dict[str, Any]
    training: TrainingFigures
    tests: dict[str, PlacingFigures]  # by a digest of the problem and the test's limits


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_identity).encode()).hexdigest()[:16]


def _identity(value: Any) -> Any:
    """A policy is known by its weights, and code by its name."""
    if hasattr(value, "to_file"):
        stored = value.to_file()
        weights = b"".join(stored.tensors[name].tobytes() for name in sorted(stored.tensors))
        return [stored.facts.get("settings"), hashlib.sha256(weights).hexdigest()]
    if hasattr(value, "__qualname__"):
        return f"{value.__module__}.{value.__qualname__}"
    return re.sub(r" at 0x[0-9a-fA-F]+", "", repr(value))


class RunFolder:
    def __init__(self, parent: Path, title: str, recipe: Mapping[str, Any]) -> None:
        readable = re.sub(r"[^A-Za-z0-9=]+", "-", title).strip("-=")[-80:]
        self.path = parent / f"{readable}-{digest_of(recipe)}"
        plain = json.loads(json.dumps(recipe, default=_identity))
        self.record = RunRecord(VERSION, plain, TrainingFigures(), {})
        if (self.path / RECORD).exists():
            self.record = read_record(self.path / RECORD)

    def make(self) -> None:
        with naming(self.path):
            self.path.mkdir(parents=True, exist_ok=True)

    def keep(self, result: JobResult) -> None:
        """The record goes last, so a kill leaves a run whole or unfinished. A failed one runs again."""
        for name, content in result.files.items():
            write_atomically(self.path / name, content)
        if result.error is None:
            if result.training:
                self.record.training = TrainingFigures(**result.training)
            self.record.tests |= {key: PlacingFigures(**figures) for key, figures in result.tests.items()}
            write_atomically(
                self.path / RECORD, json.dumps(msgspec.to_builtins(self.record), indent=1) + "\n"
            )
            (self.path / CHECKPOINT).unlink(missing_ok=True)


def read_record(path: Path) -> RunRecord:
    with naming(path):
        document = read_json(path)
        check_version(document.get("version"), VERSION, "run of a matrix")
        return checked(document, RunRecord, "run of a matrix")
