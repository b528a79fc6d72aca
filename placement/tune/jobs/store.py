"""The tuning store: one sorted line of JSON for each program, hardware and compiler."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal

from filelock import FileLock

from placement.graphs.support.errors import InputError
from placement.graphs.support.files import (
    PathLike,
    check_version,
    check_writable,
    naming,
    read_text,
    write_atomically,
)
from placement.tune.jobs.identity import Target, check_fingerprint, digest
from placement.tune.jobs.records import from_json

VERSION = 1
KIND = "tuning store"

FlagValue = bool | int | float | str


@dataclass(frozen=True)
class CompilerSettings:
    """What differs from the defaults: XLA flags, and the sizes that the program declares."""

    flags: dict[str, FlagValue] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        return [*self.sizes, *self.flags]

    @property
    def key(self) -> str:
        return digest(self.flags, self.sizes)

    def without(self, name: str) -> "CompilerSettings":
        flags = {flag: value for flag, value in self.flags.items() if flag != name}
        return CompilerSettings(flags, {size: value for size, value in self.sizes.items() if size != name})

    def __str__(self) -> str:
        changes = {**self.sizes, **self.flags}
        return " ".join(f"{name}={json.dumps(value)}" for name, value in changes.items()) or "the defaults"


@dataclass(frozen=True)
class Evidence:
    """The timings, from new processes, that let an entry in."""

    speedup: float
    speedup_at_least: float  # the one-sided 99% confidence bound
    default_seconds: float
    tuned_seconds: float
    rounds: int
    processes: int
    output_error: float  # the largest difference from the default's outputs, as a share of the tolerance
    date: str

    def __post_init__(self) -> None:
        if self.speedup <= 0:
            raise InputError(f'"speedup" cannot be {self.speedup}')


@dataclass(frozen=True)
class Entry:
    name: str
    program: str
    hardware: str
    compiler: str
    settings: CompilerSettings
    variant: str  # the program's fingerprint once the sizes are applied
    evidence: Evidence
    effects: dict[str, float] = field(default_factory=dict)  # the speedup lost without each setting
    space: str = ""  # a digest of the space that was searched
    status: Literal["active", "retired"] = "active"
    reason: str = ""  # why it was retired

    def __post_init__(self) -> None:
        check_fingerprint(self.program)

    @property
    def key(self) -> tuple[str, str, str]:
        return self.program, self.hardware, self.compiler


Entries = dict[tuple[str, str, str], Entry]


class Store:
    """The file at `path`, which is all that jobs need, and the tuner's folder `<path>.files` beside it."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        self.folder = Path(f"{self.path.resolve()}.files")  # every link to one store shares its lock

    def read(self) -> Entries:
        lines = [(n, line) for n, line in enumerate(read_text(self.path).split("\n"), 1) if line.strip()]
        entries: Entries = {}
        with naming(self.path):
            for position, (number, line) in enumerate(lines):
                try:
                    document = json.loads(line)
                    if position == 0:
                        _check_header(document)
                    else:
                        entry = from_json(Entry, document, "the entry")
                        entries[entry.key] = entry
                except InputError as error:
                    raise InputError(f"line {number}: {error}") from None
                except ValueError:
                    raise InputError(f"line {number} is not valid JSON; mend or delete that line") from None
        return entries

    def active(self, program: str, target: Target) -> Entry | None:
        entry = self.read().get((program, *target))
        return entry if entry and entry.status == "active" else None

    def put(self, entry: Entry) -> None:
        self.update(lambda entries: entries.update({entry.key: entry}))

    def create(self) -> None:
        """Make an empty store if there is none. A damaged one, or another kind of file, is refused."""
        if self._is_blank():
            self.update(lambda entries: None)
        self.read()

    def update(self, change: Callable[[Entries], None]) -> None:
        """Read, change and replace the file under a lock, so that concurrent writers all count."""
        check_writable(self.path)
        with self.locked():
            entries = {} if self._is_blank() else self.read()
            change(entries)
            rows = [{"version": VERSION, "kind": KIND}, *(asdict(entries[key]) for key in sorted(entries))]
            write_atomically(self.path, "".join(json.dumps(row) + "\n" for row in rows))

    @contextmanager
    def locked(self) -> Iterator[None]:
        with naming(self.folder):
            self.folder.mkdir(exist_ok=True)
            lock = FileLock(self.folder / "lock")  # the system frees it when its holder is killed
            lock.acquire()
        try:
            if not (self.folder / ".gitignore").exists():
                write_atomically(self.folder / ".gitignore", "/lock\n/trials/\n/failures/\n")
            yield
        finally:
            lock.release()

    def _is_blank(self) -> bool:
        with naming(self.path):
            return not self.path.exists() or (self.path.is_file() and self.path.stat().st_size == 0)


def _check_header(document: object) -> None:
    if not isinstance(document, dict) or document.get("kind") != KIND:
        raise InputError(f"not a {KIND}")
    check_version(document.get("version"), VERSION, KIND)
