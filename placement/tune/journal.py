"""Every finished trial of one program on one target, a line each, so that a killed search resumes."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from placement.graphs.support.errors import InputError
from placement.graphs.support.files import check_version, naming
from placement.tune.jobs.identity import Target, digest
from placement.tune.jobs.records import from_json
from placement.tune.jobs.store import CompilerSettings, Store

VERSION = 1


@dataclass(frozen=True)
class TrialRecord:
    settings: CompilerSettings
    status: str
    speedup: float  # from a short timing; 0 for a failure
    seconds: float  # what the trial cost


@dataclass(frozen=True)
class RunSummary:
    """A search or a recheck that ran to its end."""

    space: str  # empty for a recheck
    budget: float
    speedup: float
    seconds: float  # what it cost beyond its trials


_KEYS: dict[Any, str] = {TrialRecord: "trial", RunSummary: "ending"}


class Journal:
    def __init__(self, store: Store, path: Path) -> None:
        self._store, self._path = store, path
        self.trials: list[TrialRecord] = []
        self.summaries: list[RunSummary] = []
        with naming(path):
            for line in path.read_bytes().splitlines() if path.exists() else []:
                self._read(line)

    @classmethod
    def of(cls, store: Store, program: str, target: Target) -> Self:
        return cls(store, store.folder / "trials" / f"{program}-{digest(*target)[:8]}.jsonl")

    @classmethod
    def all_in(cls, store: Store) -> list[Self]:
        return [cls(store, path) for path in sorted(store.folder.glob("trials/*.jsonl"))]

    @property
    def seconds(self) -> float:
        return sum(trial.seconds for trial in self.trials) + sum(
            summary.seconds for summary in self.summaries
        )

    def add(self, rows: Sequence[TrialRecord | RunSummary]) -> None:
        documents = [{"version": VERSION, _KEYS[type(row)]: asdict(row)} for row in rows]
        with self._store.locked(), naming(self._path):
            self._path.parent.mkdir(exist_ok=True)
            with open(self._path, "a", encoding="utf-8") as file:
                # The newline comes first, so that a line torn by a kill spoils no later one.
                file.write("".join("\n" + json.dumps(document) for document in documents))
        for row in rows:
            self._keep(row)

    def _read(self, line: bytes) -> None:
        """A damaged line costs one trial, which is run again."""
        try:
            document = json.loads(line)
        except ValueError:
            return
        if isinstance(document, dict) and "version" in document:
            check_version(document["version"], VERSION, "trial journal")
            for kind, key in _KEYS.items():
                with suppress(InputError):
                    self._keep(from_json(kind, document.get(key)))

    def _keep(self, row: TrialRecord | RunSummary) -> None:
        if isinstance(row, TrialRecord):
            self.trials.append(row)
        else:
            self.summaries.append(row)
