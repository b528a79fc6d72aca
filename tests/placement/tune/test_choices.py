"""Spaces, strategies and statistics, on made-up timings."""

import math
import random

import pytest

from placement import InputError
from placement.tune.confirmation import decide
from placement.tune.finals import pick_winner, simplify
from placement.tune.jobs.space import Space, flags_for, read_flag_file
from placement.tune.jobs.store import CompilerSettings
from placement.tune.measuring import Timing
from placement.tune.strategies import STRATEGIES, propose


def flag_file(tmp_path, text):
    (tmp_path / "space.toml").write_text(text)
    return read_flag_file(tmp_path / "space.toml")


def test_a_file_extends_the_built_in_space_and_numerics_are_opt_in(tmp_path):
    text = "[cpu]\nmine = [1, 2, 1]\nxla_cpu_prefer_vector_width = []\n[cpu.numerics]\nloose = [true]\n"
    extension = flag_file(tmp_path, text)
    plain, risky = flags_for("cpu", extension), flags_for("cpu", extension, numerics=True)
    assert plain["mine"] == [1, 2]
    assert flags_for("cpu").keys() - plain.keys() == {"xla_cpu_prefer_vector_width"}
    assert risky.keys() - plain.keys() == {"loose", "xla_cpu_enable_fast_math"}
    assert flags_for("tpu", extension) == flags_for("tpu") != {}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[cpus]", "did you mean 'cpu'"),
        ("[cpu]\nflag = 1", "flag needs a list"),
        ("[cpu]\nflag = [nan]", "flag needs a list"),
        ("cpu = 1", "must be a table"),
        ("builtin = 0", "true or false"),
        ("[cpu", "not valid TOML"),
    ],
)
def test_a_bad_space_is_refused_by_name(tmp_path, text, message):
    with pytest.raises(InputError, match=f"space.toml: .*{message}"):
        flag_file(tmp_path, text)


def run(strategy, space, speedup, trials, seed=0):
    history = {space.default: 1.0}
    while len(history) <= trials and (points := propose(STRATEGIES[strategy], space, history, 6, seed)):
        assert not history.keys() & points
        history |= {point: speedup(point) for point in points}
    return history


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_a_strategy_tries_each_point_once_and_only_sizes_that_were_built(strategy):
    variants = [{}, {"m": 2}, {"n": 4}, {"m": 3, "n": 4}]
    space = Space({"flag": [False, "x"]}, variants)
    history = run(strategy, space, lambda point: sum(point) % 3, math.inf)
    assert len(history) == space.count == 12
    assert all(space.settings(point).sizes in variants for point in history)
    assert all(space.point(space.settings(point)) == point for point in history)
    assert (
        space.point(CompilerSettings(sizes={"m": 3})) is space.point(CompilerSettings({"other": 1})) is None
    )


@pytest.mark.parametrize("strategy", ["evolution", "anneal", "guided"])
def test_a_strategy_that_learns_combines_the_changes_that_help(strategy):
    """One point in 256 is best, so random search would find it one time in five."""
    space = Space({name: [1, 2, 3] for name in "abcdef"})

    def speedup(point):
        return math.prod(1.2 if value == 2 else 0.9 if value else 1 for value in point[:4])

    assert max(run(strategy, space, speedup, 54).values()) == pytest.approx(1.2**4)


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.3])
def test_noise_alone_is_confirmed_at_most_about_once_in_a_hundred(noise):
    rng = random.Random(0)

    def findings(gain):
        return [
            decide(lambda: Timing("ok", gain * math.exp(rng.gauss(0, noise)), 1, 1, 5)).finding
            for _ in range(1000)
        ]

    assert findings(1).count("faster") <= 15
    assert findings(math.exp(3 * noise + 0.02)).count("faster") >= 990


def test_one_process_with_a_far_larger_gain_does_not_hide_a_steady_one():
    timings = (Timing("ok", speedup, 1, 1, 5) for speedup in (1.1, 2.5, 1.12, 1.08, 1.1, 1.2, 1.1, 1.15))
    verdict = decide(lambda: next(timings), deadline=0)
    assert (verdict.finding, verdict.evidence.speedup_at_least) == ("faster", 1.08)


def test_one_wrong_process_spoils_a_confirmation():
    timings = iter([Timing("ok", 2, 2, 1, 5), Timing("wrong", error="output 0 differs")])
    assert decide(lambda: next(timings)).finding == "failed"


class TableRunner:
    def __init__(self, speedup):
        self.speedup = speedup

    def compare(self, candidates, seconds):
        return [Timing("ok", self.speedup(set(settings.names))) for settings in candidates]

    def can_build(self, settings):
        return True


def flags(names):
    return CompilerSettings(dict.fromkeys(names, True))


def test_idle_settings_are_dropped_unless_they_stand_in_for_each_other():
    alone = TableRunner(lambda names: 1.5 ** ("a" in names) * 1.2 ** ("b" in names))
    assert simplify(alone, flags("abc"), 0) == (flags("ab"), {"a": 1.5, "b": 1.2})
    either = TableRunner(lambda names: 1.5 ** ("a" in names) * 1.2 ** bool(names & {"b", "c"}))
    assert simplify(either, flags("abc"), 0)[0] == flags("abc")


def test_the_winner_comes_from_new_timings_and_must_beat_the_incumbent():
    runner = TableRunner(lambda names: {"d": 1.3, "z": 1.29}.get(names.pop(), 1.0))
    leaders = [(flags(name), 2.0) for name in "abcde"]
    assert pick_winner(runner, leaders, None, 0) == flags("d")
    assert pick_winner(runner, leaders, flags("z"), 0) is None
    assert pick_winner(runner, leaders[:3], None, 0) is None


def test_one_spoilt_timing_does_not_lose_a_winner():
    speedups = iter([1.3, 0.9])
    assert pick_winner(TableRunner(lambda names: next(speedups)), [(flags("a"), 1.3)], None, 0) == flags("a")
