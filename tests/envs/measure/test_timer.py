import numpy as np
import pytest
from scipy.stats import binomtest, ttest_1samp

from placement.envs.measure import timer
from placement.envs.measure.faster import clearly_faster, speedup_at_least
from placement.envs.measure.timer import rounds, time_calls, time_interleaved


@pytest.mark.parametrize("pairs", [4, 5, 15, 40])
def test_faster_is_the_sign_test(pairs):
    for wins in range(pairs + 1):
        speedups = np.where(np.arange(pairs) < wins, 1.1, 0.9)
        assert clearly_faster(speedups) == (binomtest(wins, pairs, alternative="greater").pvalue <= 0.05)
    assert not clearly_faster([1.01] * pairs, least=1.02)


def test_ties_count_for_neither_side():
    assert clearly_faster([1.1] * 5 + [1.0] * 3)
    assert not clearly_faster([1.1] * 4 + [1.0] * 4) and not clearly_faster([1.0] * 9)
    assert not clearly_faster([])


@pytest.mark.parametrize("pairs", [3, 5, 16])
def test_the_t_bound_is_scipys(pairs):
    logs = np.random.default_rng(pairs).normal(0.1, 0.05, pairs)
    low = ttest_1samp(logs, 0, alternative="greater").confidence_interval(0.998).low
    assert speedup_at_least(np.exp(logs), 0.002, "t") == pytest.approx(np.exp(low))


@pytest.mark.parametrize("statistic", ["sign", "t"])
def test_the_bound_is_too_high_about_as_often_as_the_risk_says(statistic):
    draws = 1.2 * np.random.default_rng(0).lognormal(0, 0.1, (2000, 16))
    assert 0.025 < np.mean([speedup_at_least(row, 0.05, statistic) > 1.2 for row in draws]) < 0.06


def test_calls_go_on_until_both_the_count_and_the_time_are_reached(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(timer.time, "perf_counter", clock := lambda: now[0])

    def call():
        now[0] += 2

    assert time_calls(call, clock=clock) == [2]
    assert time_calls(call, 1, 3, clock) == [2] * 3
    assert time_calls(call, 9, 3, clock) == [2] * 5
    assert list(rounds(9, 2, 4)) == [1, 2, 3, 4]
    assert list(rounds(9, 3, 2)) == [1, 2, 3]


def test_a_race_drops_the_slow_first_and_ends_with_one_left():
    now = [0.0]

    def taking(seconds):
        return lambda: now.append(now.pop() + seconds)

    calls = [taking(1.0), taking(1.1), taking(2.0)]
    timed = time_interleaved(calls, 0, 50, clock=lambda: now[0], race_after=2)
    assert [len(measurement.samples) for measurement in timed] == [8, 8, 2]
    assert timed[0].speedup_over(timed[2]) == pytest.approx(2.0)
