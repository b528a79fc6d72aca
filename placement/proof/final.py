"""The final: whether a split beats the unsplit model on fresh timings, idle and beside a busy neighbour."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from placement.envs.measure.faster import clearly_faster
from placement.envs.measure.timer import Measurement
from placement.envs.measure.workload import Workload
from placement.envs.problem.plan import Plan
from placement.envs.simulator import simulate
from placement.proof.baselines import CLOSE
from placement.proof.race import Race

LEAST_GAIN = 1.02  # a smaller one does not pay for deploying a split
# For each kind of timing: the most seconds, and the fewest rounds. A final ends early once it is decided.
WITH_A_SPLIT = (4.0, 7)
UNSPLIT_ONLY = (1.0, 5)
ALONE = (0.15, 3)
BUSY = (0.5, 5)
ROUNDS_BEFORE_DROPPING = 7
LOOKS = 3  # the most sign tests in one final
RISK_A_LOOK = 0.022  # Pocock's bound: 5% over three looks at growing timings
LEAD = 1.03  # a gain that earns more rounds, though the sign test does not confirm it yet
RETRY_GAIN = 1.1  # needed after starting afresh, since each try is another chance to win by luck


@dataclass(frozen=True)
class Final:
    workload: Workload
    timed: Mapping[Plan, Measurement]
    winner: Plan
    baseline: Plan | None  # the fastest unsplit option
    unsplit: Plan | None  # the fastest of those that keep the pins

    @property
    def has_split(self) -> bool:
        return self.winner != self.unsplit

    def gain(self, plan: Plan) -> float:
        return self.timed[plan].speedup_over(self.timed[self.unsplit or plan])

    def without_split(self) -> "Final":
        return replace(self, winner=self.unsplit or self.winner)


def is_promising(race: Race, split: Plan, unsplit: Plan) -> bool:
    """Whether it is predicted to gain clearly. A tie may then only mean that the machine was busy."""
    return simulate(race.problem, unsplit).seconds >= CLOSE * simulate(race.problem, split).seconds


def hold_final(race: Race, split: Plan | None, options: Sequence[Plan], workload: Workload) -> Final | None:
    """None if a finalist fails, which the race then knows."""
    finalists = [*filter(None, [split]), *options]
    if not all(race.check(plan, workload, finalists) for plan in finalists):
        return None
    effort = ALONE if len(finalists) == 1 else UNSPLIT_ONLY if split is None else WITH_A_SPLIT
    timed = race.time(finalists, workload, *effort, race_after=ROUNDS_BEFORE_DROPPING)
    if len(timed) < len(finalists):
        return None
    # The timer drops losers early, so the plan with the most rounds can be paired with all the others.
    lead = max(timed.values(), key=lambda measurement: len(measurement.samples))
    ranked = sorted(options, key=lambda plan: (-len(timed[plan].samples), lead.speedup_over(timed[plan])))
    unsplit = next(filter(race.allowed, ranked), None)
    final = Final(workload, timed, split or unsplit or ranked[0], next(iter(ranked), None), unsplit)
    return final if split is None or unsplit is None else _judge(race, final, split, unsplit)


def _judge(race: Race, final: Final, split: Plan, unsplit: Plan) -> Final | None:
    """A split that leads, but not yet clearly, gets more rounds. A promising one that ties starts afresh."""
    least, rivals = LEAST_GAIN, list(dict.fromkeys([split, unsplit, final.baseline or unsplit]))
    for look in range(1, LOOKS + 1):
        if clearly_faster(final.timed[split].speedups_over(final.timed[unsplit]), least, RISK_A_LOOK):
            return final
        gain = final.gain(split)
        leads = gain >= max(least, LEAD)
        ties = not final.workload.sizes and gain * CLOSE > 1 and is_promising(race, split, unsplit)
        if look == LOOKS or not (leads or ties):
            break
        timed = race.time(rivals, final.workload, *WITH_A_SPLIT, race_after=ROUNDS_BEFORE_DROPPING)
        if len(timed) < len(rivals):
            return None
        if leads:
            rounds = min(len(final.timed[plan].samples) for plan in rivals)
            for plan, more in timed.items():
                timed[plan] = replace(more, samples=final.timed[plan].samples[:rounds] + more.samples)
            final = replace(final, timed={**final.timed, **timed})
        else:
            final, least = replace(final, timed=timed), RETRY_GAIN
    return final.without_split()


@dataclass(frozen=True)
class Busy:
    """A final's winner and its unsplit rival, timed while another program spins on one core."""

    seconds: float
    unsplit_seconds: float | None
    loss: float  # the winner's time over its rival's


def time_when_busy(race: Race, final: Final) -> Busy | None:
    plans = list(dict.fromkeys(filter(None, [final.winner, final.unsplit])))
    seconds, rounds = BUSY if len(plans) > 1 else ALONE
    samples: list[tuple[float, ...]] = [()] * len(plans)
    for longer in (1, 3):  # such timings scatter widely, so a split is not dropped on a few
        timed = race.time(plans, final.workload, longer * seconds, longer * rounds, busy=True)
        if len(timed) < len(plans):
            return None
        samples = [before + timed[plan].samples for before, plan in zip(samples, plans, strict=True)]
        if (loss := float(np.median(np.divide(samples[0], samples[-1])))) <= final.gain(final.winner):
            break
    own, rival = (float(np.median(samples[position])) for position in (0, -1))
    return Busy(own, None if final.unsplit is None else rival, loss)
