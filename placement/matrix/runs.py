"""Methods by training families by seeds, each tested on every family. All times are simulated."""

import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import as_completed
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

from msgspec import structs

from placement.envs.gym.problems import Problems
from placement.envs.problem.problem import Problem
from placement.graphs.support import progress
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, write_atomically
from placement.graphs.support.text import to_csv
from placement.learn.settings import PRESETS
from placement.matrix.jobs import POLICY, Contender, JobResult, MatrixJob, run_job
from placement.matrix.records import PlacingFigures, RunFolder, digest_of
from placement.placers.budget import Placer, check_limits
from placement.placers.methods import check_method

Families = Mapping[str, Iterable[Problem]]
TABLE = "runs.csv"


@dataclass(frozen=True)
class MatrixResult:
    """One run on one test problem."""

    method: str
    trained_on: str  # empty for a method that is not trained
    seed: int
    tested_on: str
    problem: int  # its place in that family
    graph: str = ""
    predicted_seconds: float | None = None
    evaluations: int | None = None
    search_seconds: float | None = None
    error: str | None = None  # why there is no plan
    updates: int | None = None
    training_seconds: float | None = None
    folder: str = ""  # with the run's policy and learning curves


class _Packed(NamedTuple):
    digest: str
    pickled: bytes


class _Case(NamedTuple):
    family: str
    number: int
    graph: str
    problem: _Packed


@dataclass(eq=False)
class _Entry:
    label: str
    contender: Contender
    family: str
    seed: int
    training: _Packed | None
    folder: RunFolder
    error: str | None = None

    def key(self, case: _Case) -> str:
        return digest_of([case.problem.digest, self.contender.test_budget, self.contender.test_seconds])

    def missing(self, cases: Sequence[_Case]) -> dict[str, bytes]:
        keyed = ((self.key(case), case.problem.pickled) for case in cases)
        return {key: problem for key, problem in keyed if key not in self.folder.record.tests}

    def job(self, cases: Sequence[_Case], is_local: bool) -> MatrixJob:
        self.folder.make()
        path = self.folder.path
        is_done = self.folder.record.training.updates is not None and (path / POLICY).exists()
        training = None if is_done or self.training is None else self.training.pickled
        policy = (path / POLICY).read_bytes() if is_done else None
        shared = path.absolute() if is_local else None
        return MatrixJob(self.contender, self.seed, training, policy, self.missing(cases), shared)

    def results(self, cases: Sequence[_Case]) -> Iterator[MatrixResult]:
        record = self.folder.record
        for case in cases:
            if (found := record.tests.get(self.key(case))) or self.error:
                figures = structs.asdict(found or PlacingFigures(error=self.error)) | structs.asdict(
                    record.training
                )
                where = self.label, self.family, self.seed, case.family, case.number, case.graph
                yield MatrixResult(*where, **figures, folder=str(self.folder.path))


def run_matrix(
    methods: Mapping[str, Contender | str | Placer],
    train: Families,
    test: Families,
    folder: PathLike,
    *,
    seeds: Iterable[int] = range(3),
    validation: Families | None = None,
    workers: int | None = None,
    ray: str | None = None,
) -> list[MatrixResult]:
    """Train each learned method on each family of `train` with each seed, and test all on those of `test`.

    `validation` has held-out problems for the learning curves, by training family. Finished runs are kept
    in `folder`, and a second call runs only what is new or has changed. Your own code is known by its name
    and its label. Runs are in this process, unless `workers` or a `ray` address is given.
    """
    contenders = {label: x if isinstance(x, Contender) else Contender(x) for label, x in methods.items()}
    seeds = list(dict.fromkeys(seeds))
    _check(contenders, train, test, seeds)
    progress.report("preparing the problems")
    cases = [
        _Case(family, number, problem.graph.name, _Packed(_digest([problem]), pickle.dumps(problem)))
        for family, problems in test.items()
        for number, problem in enumerate(_listed(family, problems))
    ]
    training: dict[str, _Packed | None] = {}
    for family in train if any(x.is_trained for x in contenders.values()) else ():
        held_out = _listed(family, validation[family]) if validation and family in validation else []
        both = _listed(family, train[family]), held_out
        training[family] = _Packed("".join(map(_digest, both)), pickle.dumps(both))
    entries = [
        _entry(Path(folder, "runs"), label, contender, family, seed, packed)
        for seed in seeds  # so that a matrix that is cut short has whole seeds
        for label, contender in contenders.items()
        for family, packed in (training if contender.is_trained else {"": None}).items()
    ]
    try:
        _finish([entry for entry in entries if entry.missing(cases)], cases, workers, ray)
    finally:
        if results := [result for entry in entries for result in entry.results(cases)]:
            write_atomically(Path(folder, TABLE), to_csv([asdict(result) for result in results]))
    return results


def _check(contenders: Mapping[str, Contender], train: Families, test: Families, seeds: list[int]) -> None:
    if not (contenders and test and seeds):
        raise InputError("a matrix needs a method, a family to test on and a seed")
    for label, contender in contenders.items():
        check_limits(contender.test_budget, contender.test_seconds, min(seeds))
        if contender.is_trained and not train:
            raise InputError(f"{label} needs a family to train on")
        if not contender.is_trained and contender.settings:
            raise InputError(f"{label} is not trained here, so it takes no settings")
        if isinstance(contender.method, str) and not contender.is_trained:
            check_method(contender.method)


def _listed(family: str, problems: Iterable[Problem]) -> list[Problem]:
    if isinstance(problems, Problems) and problems.count is None:
        raise InputError(f"the family {family!r} is endless; give it a count")
    listed = list(problems)
    if not listed or not all(isinstance(problem, Problem) for problem in listed):
        raise InputError(f"the family {family!r} needs one Problem or more")
    return [problem.without_model() for problem in listed]


def _digest(problems: Sequence[Problem]) -> str:
    return digest_of([digest_of(problem.to_json()) for problem in problems])


def _entry(
    parent: Path, label: str, contender: Contender, family: str, seed: int, packed: _Packed | None
) -> _Entry:
    defaults = asdict(PRESETS[str(contender.method)]) if contender.is_trained else {}
    settings = defaults | dict(contender.settings)
    recipe: dict[str, object] = {
        "label": label,
        "method": contender.method,
        "settings": settings,
        "seed": seed,
    }
    recipe |= {"trained_on": family, "problems": packed and packed.digest}
    return _Entry(
        label, contender, family, seed, packed, RunFolder(parent, f"{label} {family} {seed}", recipe)
    )


def _finish(entries: Sequence[_Entry], cases: Sequence[_Case], workers: int | None, ray: str | None) -> None:
    """Each run is kept as soon as it ends."""

    def keep(entry: _Entry, result: JobResult) -> None:
        entry.folder.keep(result)
        entry.error = result.error

    if not entries or (workers is None and ray is None):
        for number, entry in enumerate(entries, 1):
            with progress.titled(f"run {number} of {len(entries)}, {entry.label}"):
                keep(entry, run_job(entry.job(cases, is_local=True)))
        return
    from placement.envs.measure.workers import Pool

    with Pool(workers, ray=ray) as pool:
        futures = {pool.submit(run_job, entry.job(cases, is_local=ray is None)): entry for entry in entries}
        progress.report(f"0 of {len(entries)} runs have finished")
        for number, future in enumerate(as_completed(futures), 1):
            outcome = future.result()
            keep(futures[future], outcome.value if outcome.ok else JobResult(error=outcome.error))
            progress.report(f"{number} of {len(entries)} runs have finished")
