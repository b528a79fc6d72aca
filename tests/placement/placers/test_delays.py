"""The scheduling literature's cost model, in which no tensor waits for another."""

import pytest

import placement as pl
from placement.placers.methods import METHODS
from tests.builders import MS, chain, heft_example, two_devices


def test_heft_gives_the_schedule_of_its_paper():
    problem = heft_example()
    plan = pl.place(problem, "heft")
    runs = [
        [op for stage in plan.stages if stage.device == name for op in stage.ops]
        for name in ("P1", "P2", "P3")
    ]
    assert runs == [["2", "8"], ["4", "6", "9", "10"], ["1", "3", "5", "7"]]
    assert pl.simulate(problem, plan).latency == 80


def test_cpop_gives_the_length_of_the_same_paper():
    assert pl.place(heft_example(), "cpop").results["predicted_seconds"] == 86


def test_the_optimum_of_that_example_is_proved_and_auto_finds_it():
    results = pl.place(heft_example(), "exact").results
    assert results["predicted_seconds"] == 73 and results["gap"] == pytest.approx(0, abs=1e-5)
    assert pl.place(heft_example(), budget=20_000).results["predicted_seconds"] == 73


@pytest.mark.parametrize("method", METHODS)
def test_every_method_is_scored_under_delays(method):
    problem = heft_example()
    plan = pl.place(problem, method, budget=40)
    assert plan.cluster.transfers == "delays"
    assert 73 <= plan.results["predicted_seconds"] == pl.simulate(problem, plan).latency


@pytest.mark.parametrize("method", ["auto", "contiguous", "sweep", "exact"])
def test_a_slow_link_does_not_keep_a_pipeline_whole(method):
    for transfers, ms in (("links", 6), ("delays", 3)):
        problem = pl.Problem(chain(6), two_devices(50, transfers=transfers), objective="throughput")
        assert pl.place(problem, method, budget=200).results["predicted_seconds"] == pytest.approx(ms * MS)


def test_a_saved_plan_keeps_the_setting(tmp_path):
    pl.place(heft_example(), "heft").save(tmp_path / "plan.json")
    assert pl.load_plan(tmp_path / "plan.json").cluster.transfers == "delays"
