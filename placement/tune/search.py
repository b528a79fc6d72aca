"""Tuning one program: search, finals, confirmation, and the entry."""

import math
import time
from collections import Counter
from dataclasses import dataclass, field

from placement.graphs.support import progress
from placement.graphs.support.errors import InputError, unknown
from placement.tune import finals
from placement.tune.confirmation import confirm
from placement.tune.failures import Failures
from placement.tune.jobs.space import FlagFile, Flags, Point, Space, flags_for
from placement.tune.jobs.store import CompilerSettings, Entries, Entry, Evidence, Store
from placement.tune.journal import Journal, RunSummary, TrialRecord
from placement.tune.runner import TrialRunner
from placement.tune.strategies import STRATEGIES, propose
from placement.tune.workers import TuningWorkers
from placement.tune.workload import TuningWorkload

# Shares of the time for one program. Confirmation gets the rest, up to SECONDS_TO_CONFIRM, and the search
# gets whatever is then left.
SEARCH_SHARE, FINALS_SHARE, SIMPLIFY_SHARE = 0.4, 0.12, 0.06
MAX_SECONDS_A_STEP = 30.0
SECONDS_TO_CONFIRM = 50.0
SECONDS_A_TRIAL = 0.15
WARM_START_POINTS = 3
IN_PROCESS_NOTE = (
    "this process holds the accelerator, so the trials ran in it; `placement tune` confirms in new processes"
)


@dataclass(frozen=True)
class TuneOptions:
    seconds: float = 60.0  # for each program, confirmation included
    trials: int | None = None  # the most new trials
    strategy: str = "evolution"
    space: FlagFile = field(default_factory=FlagFile)
    numerics: bool = False  # also try the flags that change numerics
    again: bool = False  # search on although there is a result
    seed: int = 0
    keep_data: bool = False  # write constant arrays, and a failure's inputs, to the store's folder

    def __post_init__(self) -> None:
        if self.strategy not in STRATEGIES:
            raise InputError(unknown("strategy", self.strategy, STRATEGIES))
        if not 0 < self.seconds < math.inf:
            raise InputError(f"seconds must be above 0, not {self.seconds}")
        if self.trials is not None and self.trials < 1:
            raise InputError(f"trials must be 1 or more, not {self.trials}")


@dataclass(frozen=True)
class Tuning:
    """What jobs get for a program. `speedup` is confirmed, and 1.0 when the default stays."""

    name: str
    program: str
    speedup: float
    cached: bool  # an earlier search gave this result
    flags: dict[str, bool | int | float | str]
    sizes: dict[str, int]
    evidence: Evidence | None
    trials: int = 0
    resumed_trials: int = 0
    seconds: float = 0.0
    failures: tuple[str, ...] = ()  # files for `placement tune reproduce`
    notes: tuple[str, ...] = ()


def usable_flags(workers: TuningWorkers, flags: Flags, extension: FlagFile) -> tuple[Flags, list[str]]:
    """Check against the installed compiler. The user's own flags must pass; a built-in one is left out."""
    refused = workers.refusals([(name, value) for name, values in flags.items() for value in values])
    notes = []
    for (name, value), reason in refused.items():
        notes.append(f"{workers.target.compiler} refuses {CompilerSettings({name: value})}: {reason}")
        if name in extension.flags(workers.target.platform, numerics=True):
            raise InputError(f"{extension.path}: {notes[-1]}")
    kept = {name: [v for v in values if (name, v) not in refused] for name, values in flags.items()}
    return {name: values for name, values in kept.items() if values}, notes


class Search:
    def __init__(
        self,
        workers: TuningWorkers,
        store: Store,
        workload: TuningWorkload,
        options: TuneOptions,
        started: float,
    ) -> None:
        """`started` is when the time began to count, on the clock of time.monotonic."""
        self._workers, self._store, self._workload, self._options = workers, store, workload, options
        self._started = started
        self._program = program = workload.program
        self._journal = Journal.of(store, program.fingerprint, workers.target)
        self._failures = Failures(store, workload, workers.target, options.keep_data)
        flags = flags_for(workers.target.platform, options.space, options.numerics)
        self._flags = {name: values for name, values in flags.items() if name not in program.compiler_options}
        self._variants = [variant.sizes for variant in program.variants]
        self._space_key = Space(self._flags, self._variants).key
        self._new_trials: list[TrialRecord] = []

    def run(self) -> Tuning:
        options = self._options
        incumbent = self._store.active(self._program.fingerprint, self._workers.target)
        if not options.again and self._is_settled(incumbent):
            return self._result(incumbent, cached=True)

        progress.report(f"checking the flags, and compiling {self._program.name}")
        flags, notes = usable_flags(self._workers, self._flags, options.space)
        if self._workers.in_process:
            notes.append(IN_PROCESS_NOTE)
        runner = TrialRunner(self._workers, self._workload, self._failures.keep)
        space = Space(flags, self._variants)
        history = self._explore(runner, space)

        tried = [(space.settings(point), speedup) for point, speedup in history.items()]
        entry = self._select_and_store(runner, tried, incumbent, notes)

        result = self._result(entry, False, len(history) - 1 - len(self._new_trials), notes)
        overhead = result.seconds - sum(trial.seconds for trial in self._new_trials)
        # A search cut short by a count of trials says nothing about what its time would have found.
        budget = 0 if len(self._new_trials) == options.trials else options.seconds
        self._journal.add([RunSummary(self._space_key, budget, result.speedup, round(overhead, 3))])
        return result

    def _select_and_store(
        self,
        runner: TrialRunner,
        tried: list[tuple[CompilerSettings, float]],
        incumbent: Entry | None,
        notes: list[str],
    ) -> Entry | None:
        """The entry that jobs get from now on."""
        current = incumbent.settings if incumbent and runner.can_build(incumbent.settings) else None
        winner = finals.pick_winner(runner, tried, current, self._share(FINALS_SHARE))
        if winner is None:
            return incumbent
        winner, effects = finals.simplify(runner, winner, self._share(SIMPLIFY_SHARE))
        verdict = confirm(runner, winner, self._options.seconds, self._started + self._options.seconds)
        if verdict.finding == "faster" and verdict.evidence:
            return self._store_entry(winner, verdict.evidence, effects)
        notes.append(f"the best candidate, {winner}, was not confirmed: {verdict.reason}")
        return incumbent

    def _is_settled(self, incumbent: Entry | None) -> bool:
        summaries = [summary for summary in self._journal.summaries if summary.space == self._space_key]
        if incumbent:
            return incumbent.space == self._space_key or bool(summaries)
        # With no entry, only a search that found nothing counts: an earlier gain was retired or deleted.
        return (
            bool(summaries) and summaries[-1].speedup == 1 and summaries[-1].budget >= self._options.seconds
        )

    def _explore(self, runner: TrialRunner, space: Space) -> dict[Point, float]:
        options = self._options
        history = {space.default: 1.0}
        for trial in self._journal.trials:
            if (point := space.point(trial.settings)) is not None:
                history.setdefault(point, trial.speedup)
        warm_start = [point for point in self._warm_start(space) if point not in history]
        deadline = self._search_deadline()
        allowed = options.trials or space.count
        count = min(runner.batch, allowed)
        while count > 0:
            progress.report(
                f"{self._program.name}: {len(history) - 1} trials, best {max(history.values()):.2f}x"
            )
            began = time.monotonic()
            proposed = propose(STRATEGIES[options.strategy], space, history, count, options.seed)
            points, warm_start = list(dict.fromkeys(warm_start + proposed))[:count], []
            if not points:
                break
            candidates = [space.settings(point) for point in points]
            timings = runner.screen(candidates, SECONDS_A_TRIAL)
            each = (time.monotonic() - began) / len(points)
            trials = [
                TrialRecord(settings, timing.status, round(timing.speedup, 4), round(each, 3))
                for settings, timing in zip(candidates, timings, strict=True)
            ]
            self._journal.add(trials)
            self._new_trials += trials
            history |= {point: trial.speedup for point, trial in zip(points, trials, strict=True)}
            count = min(
                runner.batch, allowed - len(self._new_trials), int((deadline - time.monotonic()) / each)
            )
        return history

    def _warm_start(self, space: Space) -> list[Point]:
        """Stored settings to try first: those of programs with this name, then the most common."""
        votes: Counter[Point] = Counter()
        for entry in self._store.read().values():
            if entry.status == "active" and (point := space.point(entry.settings)) is not None:
                votes[point] += 1000 if entry.name == self._program.name else 1
        return [point for point, _ in votes.most_common(WARM_START_POINTS)]

    def _search_deadline(self) -> float:
        seconds = self._options.seconds
        later_steps = self._share(FINALS_SHARE) + self._share(SIMPLIFY_SHARE) + SECONDS_TO_CONFIRM
        return self._started + max(SEARCH_SHARE * seconds, seconds - later_steps)

    def _share(self, share: float) -> float:
        return min(share * self._options.seconds, MAX_SECONDS_A_STEP)

    def _store_entry(
        self, settings: CompilerSettings, evidence: Evidence, effects: dict[str, float]
    ) -> Entry:
        program = self._program
        variant = program.variant(settings.sizes)
        assert variant is not None
        if len(settings.names) == 1:
            effects = {settings.names[0]: evidence.speedup}
        place = program.name, program.fingerprint, *self._workers.target
        entry = Entry(*place, settings, variant.fingerprint, evidence, effects, self._space_key)

        def put_unless_beaten(entries: Entries) -> None:
            rival = entries.get(entry.key)
            if not rival or rival.status == "retired" or rival.evidence.speedup < evidence.speedup:
                entries[entry.key] = entry

        # The program goes first, so that every entry can be rechecked.
        self._workload.capture.save(self._store.folder, self._options.keep_data)
        self._store.update(put_unless_beaten)
        return self._store.active(program.fingerprint, self._workers.target) or entry

    def _result(
        self, entry: Entry | None, cached: bool, resumed: int = 0, notes: list[str] | None = None
    ) -> Tuning:
        settings = entry.settings if entry else CompilerSettings()
        return Tuning(
            self._program.name,
            self._program.fingerprint,
            entry.evidence.speedup if entry else 1.0,
            cached,
            settings.flags,
            settings.sizes,
            entry.evidence if entry else None,
            len(self._new_trials),
            resumed,
            round(time.monotonic() - self._started, 2),
            tuple(map(str, self._failures.paths)),
            tuple(notes or ()),
        )
