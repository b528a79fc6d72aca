"""From the heats to the one plan that is returned, with its figures."""

from collections.abc import Sequence
from contextlib import suppress

from placement.envs.measure.timer import NOISE_NOTE
from placement.envs.problem.plan import Plan
from placement.graphs.support.errors import PlacementError
from placement.proof import ranges
from placement.proof.baselines import CLOSE
from placement.proof.earlier_runs import Losers
from placement.proof.final import Busy, Final, hold_final, is_promising, time_when_busy
from placement.proof.race import Race, describe
from placement.proof.results import corrected_seconds, final_figures, times, with_results

# Limits on a split's time over the unsplit one's in the heats, whose few rounds are noisy.
NEAR_MISS = 1.03  # up to this, it still reaches the final
CLEAR_MISS = 1.1  # beyond this, it is remembered as a loser


def choose(race: Race, exclusive: bool) -> Plan:
    """The fastest plan whose outputs match.

    A split must win on fresh timings, taken after it was picked. Unless the cores are `exclusive`, it must
    also stand a busy neighbour. After Ctrl-C it is the leader of the heats.
    """
    if not race.interrupted:
        with suppress(KeyboardInterrupt):
            return _decide(race, exclusive)
    return _leader(race)


def _decide(race: Race, exclusive: bool) -> Plan:
    finals = _finals(race)
    notes = _note_losses(race, finals)
    winner, finals = _settle(race, finals)
    race.step = "proof 4 of 4, beside a busy core"
    won = [final for final in finals if final.has_split] or finals
    tested = won[(len(won) - 1) // 2]  # at the middle one of the sizes
    busy = time_when_busy(race, tested)
    if race.failures.keys() & tested.timed.keys():  # a finalist failed just now, so start without it
        return _decide(race, exclusive)
    if busy is not None and busy.loss > (gain := tested.gain(tested.winner)) and not exclusive:
        notes.append(
            f"{describe(tested.winner)} gains {gain:.2f}x, but takes {busy.loss:.2f}x as long as unsplit "
            "while another program uses a core; if nothing else runs on these cores, add --exclusive"
        )
        busy = Busy(busy.unsplit_seconds or busy.seconds, busy.unsplit_seconds, 1.0)
        winner, finals = _settle(race, [final.without_split() for final in finals])
    if finals[-1].timed[finals[-1].winner].is_noisy:
        notes.append(NOISE_NOTE)
    corrected = {"corrected_predicted_seconds": corrected_seconds(race.problem, winner, finals[-1])}
    return with_results(race, winner, notes, final_figures(finals, busy, tested) | corrected)


def _leader(race: Race) -> Plan:
    winner = race.best(p for p in race.seconds if race.allowed(p) and not (race.ranges and p.rewrites))
    if winner is None:
        raise KeyboardInterrupt
    baseline = race.best(race.baselines)
    figures = times(race.seconds[winner], baseline, None if baseline is None else race.seconds[baseline])
    notes = ["the result was not confirmed on fresh timings"]
    return with_results(race, winner, notes, figures | {"interrupted": True})


def _best_split(race: Race) -> Plan | None:
    """None if it is too far behind. A range allows more, since it may win at another size."""
    unsplit = race.best(filter(race.allowed, race.baselines))
    split = race.best(plan for plan in race.seconds if plan not in race.baselines and race.allowed(plan))
    if split is None or unsplit is None:
        return split
    slack = CLEAR_MISS if split.rewrites else NEAR_MISS
    if race.ranges or is_promising(race, split, unsplit):
        slack = CLOSE
    return split if race.seconds[split] <= slack * race.seconds[unsplit] else None


def _unsplit_finalists(race: Race) -> list[Plan]:
    """The fastest that keeps the pins, the fastest of all, and the runner-up if it is close."""
    ranked = sorted(filter(race.seconds.get, race.baselines), key=race.seconds.__getitem__)
    close = [p for p in ranked[:2] if race.ranges or race.seconds[p] <= CLOSE * race.seconds[ranked[0]]]
    return list(dict.fromkeys([*filter(None, [race.best(filter(race.allowed, ranked))]), *close]))


def _finals(race: Race) -> list[Final]:
    race.step = "proof 3 of 4, the final"
    while race.best() is not None:  # a finalist that fails leaves the race, and the next takes its place
        if race.ranges:
            if finals := ranges.hold_finals(race, _best_split(race), _unsplit_finalists(race)):
                return finals
        elif final := hold_final(race, _best_split(race), _unsplit_finalists(race), race.workload):
            return [final]
    reasons = (f"{describe(plan)}: {why}" for plan, why in list(race.failures.items())[:3])
    raise PlacementError(f"no plan ran correctly. {'; '.join(reasons)}")


def _settle(race: Race, finals: list[Final]) -> tuple[Plan, list[Final]]:
    return ranges.settle(race.problem, finals) if race.ranges else (finals[0].winner, finals)


def _note_losses(race: Race, finals: Sequence[Final]) -> list[str]:
    """If no split won, remember those that clearly lost, and say how the best one did."""
    last = finals[-1]
    if any(final.has_split for final in finals) or last.unsplit is None:
        return []
    if race.reference.is_local and not (race.ranges or last.timed[last.winner].is_noisy):
        Losers(race.problem).add(plan for plan in race.seconds if _has_lost(race, plan, last))
    return [
        f"the best split showed no clear gain on fresh timings (measured {last.gain(split):.2f}x); "
        "if other programs were busy, place it again"
        for split in last.timed.keys() - race.baselines
    ]


def _has_lost(race: Race, plan: Plan, final: Final) -> bool:
    if plan in race.baselines or is_promising(race, plan, final.winner):
        return False
    if plan in final.timed:
        return final.gain(plan) < 1
    return race.seconds[plan] > CLEAR_MISS * race.seconds[final.winner]
