"""Whether a gain is real. A process's layout in memory can fake one, so each new process is one sample."""

import datetime
import math
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from placement.envs.measure.faster import Statistic, clearly_faster, speedup_at_least
from placement.graphs.support import progress
from placement.tune.jobs.store import CompilerSettings, Evidence
from placement.tune.measuring import Timing
from placement.tune.runner import TrialRunner

MIN_SPEEDUP = 1.02
# After each of these numbers of processes, the gain is tested at this risk. The risks add up to 1%, so the
# first test that passes may end it. One process with a far larger gain than the rest defeats a t-test, so
# one is a sign test, which needs 8 wins of 8.
LOOKS: dict[int, tuple[float, Statistic]] = {
    3: (0.001, "t"),
    5: (0.002, "t"),
    8: (0.004, "sign"),
    16: (0.003, "t"),
}
PROCESSES_BEFORE_GIVING_UP = 8  # from then on, the deadline brings the last test forward
SHORTEST_TIMING, LONGEST_TIMING = 0.3, 1.5


@dataclass(frozen=True)
class Verdict:
    finding: Literal["faster", "no gain", "unsure", "failed"]
    reason: str
    evidence: Evidence | None = None


def confirm(runner: TrialRunner, settings: CompilerSettings, budget: float, deadline: float) -> Verdict:
    """A larger `budget`, in seconds, times each process for longer. `deadline` is by time.monotonic."""
    seconds = min(max(budget / 100, SHORTEST_TIMING), LONGEST_TIMING)
    verdict = decide(lambda: runner.compare([settings], seconds, fresh=True)[0], deadline)
    if runner.in_process and verdict.evidence:  # each sample loaded the code again, but in this process
        reason = verdict.reason.replace("new processes", "timings")
        return Verdict(verdict.finding, reason, replace(verdict.evidence, processes=1))
    return verdict


def decide(time_in_new_process: Callable[[], Timing], deadline: float = math.inf) -> Verdict:
    """Time in more and more processes, until one of the LOOKS settles it."""
    timings: list[Timing] = []
    started = time.monotonic()

    def has_time() -> bool:
        now = time.monotonic()
        return len(timings) < PROCESSES_BEFORE_GIVING_UP or now + (now - started) / len(timings) < deadline

    for count, (risk, statistic) in LOOKS.items():
        while len(timings) < count and has_time():
            progress.report(f"confirming in new process {len(timings) + 1}")
            timings.append(time_in_new_process())
            if not timings[-1].ok:
                return Verdict("failed", timings[-1].error)
        speedups = [timing.speedup for timing in timings]
        evidence = _evidence(timings, speedup_at_least(speedups, risk, statistic))
        measured = f"measured {evidence.speedup:.3f}x in {len(timings)} new processes"
        if evidence.speedup < MIN_SPEEDUP:
            return Verdict("no gain", measured, evidence)
        if clearly_faster(speedups, risk=risk, statistic=statistic):
            return Verdict("faster", measured, evidence)
    return Verdict("unsure", f"{measured}, which is within their noise", evidence)


def _evidence(timings: Sequence[Timing], at_least: float) -> Evidence:
    return Evidence(
        speedup=round(statistics.geometric_mean(timing.speedup for timing in timings), 4),
        speedup_at_least=round(at_least, 4),
        default_seconds=_brief(statistics.geometric_mean(timing.default_seconds for timing in timings)),
        tuned_seconds=_brief(statistics.geometric_mean(timing.tuned_seconds for timing in timings)),
        rounds=sum(timing.rounds for timing in timings),
        processes=len(timings),
        output_error=_brief(max(timing.output_error for timing in timings)),
        date=datetime.date.today().isoformat(),
    )


def _brief(value: float) -> float:
    return float(f"{value:.4g}")
