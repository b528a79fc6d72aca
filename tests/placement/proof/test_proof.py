"""Real runtimes in real workers. Faults are put into the executor, and timings are scripted."""

import os
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest

import placement as pl
from placement.envs.executors import Runnable, make_executor
from placement.envs.measure import limits, stopwatch
from placement.envs.measure.bench import Bench, Effort
from placement.envs.measure.neighbour import busy_core
from placement.envs.measure.stopwatch import Stopwatch
from placement.envs.measure.timer import Measurement
from placement.proof import verdict
from placement.proof.variety import on_one_runtime, varied
from tests.builders import plan_of
from tests.graphs.formats.samples import diamond
from tests.placement.proof.scripted import prove
from tests.real_devices import CLUSTERS, even_problem, load, matmuls

EARLY, LATE = plan_of("A: a", "B: b c d e y"), plan_of("A: a b c d", "B: e", "A: y")


pytestmark = pytest.mark.usefixtures("brief")


@pytest.fixture
def problem(tmp_path):
    """EARLY and LATE are both predicted to be a little faster than one device."""
    graph = load(diamond(), tmp_path)
    on_b = [{"a": 3e-3, "e": 0.5e-3, "y": 1e-3}.get(op, 1e-3) for op in graph.position]
    return pl.Problem(graph, CLUSTERS["openvino"], costs=np.array([[1e-3] * 6, on_b]).T)


@pytest.fixture
def fault(monkeypatch):
    """fault(function): every request calls function(plan, outputs) in the worker, which may change them."""

    def install(function):
        class Faulty(Runnable):
            def __init__(self, plan, real):
                self.plan, self.real, self.precisions = plan, real, real.precisions

            def __call__(self, inputs):
                function(self.plan, outputs := dict(self.real(inputs)))
                return outputs

        def make(graph, cluster):
            def executor(plan):
                return Faulty(plan, real(plan))

            real = make_executor(graph, cluster)
            executor.example_inputs = real.example_inputs
            return executor

        monkeypatch.setattr(stopwatch, "make_executor", make)

    return install


def test_wrong_costs_that_favour_a_bad_split_are_caught_by_measuring(tmp_path):
    graph = load(matmuls(16, 8), tmp_path)
    costs = np.where(np.arange(16)[:, None] % 2 == np.arange(2), 1e-3, 1.0)
    problem = pl.Problem(graph, CLUSTERS["openvino"], costs=costs)
    assert len(pl.place(problem, "heft", measure=False).stages) == 16
    plan = pl.place(problem, "heft")
    results = plan.results
    assert len(plan.stages) == 1 and results["outputs_match"]
    assert results["measured_seconds"] == results["baseline_measured_seconds"]
    unsplit, split = results["trials"][:2]
    assert split["predicted_seconds"] < unsplit["predicted_seconds"]
    assert split["measured_seconds"] > unsplit["measured_seconds"]


def test_the_split_that_measures_fastest_wins(problem, clock):
    clock(lambda plan, turn: {EARLY: 0.9, LATE: 0.5}.get(plan, 1.0))
    plan = prove(problem, [EARLY, LATE])
    assert plan == LATE
    assert (plan.results["measured_seconds"], plan.results["baseline_measured_seconds"]) == (0.5, 1.0)


def test_a_lucky_first_timing_is_not_confirmed(problem, clock):
    clock(lambda plan, turn: 0.5 if plan == EARLY and turn == 1 else 1.0)
    plan = prove(problem, [EARLY])
    assert len(plan.stages) == 1 and "no clear gain" in plan.results["notes"][0]


def test_a_promising_split_outlasts_a_busy_moment(problem, clock):
    costs = np.where(np.arange(6)[:, None] == 0, [1e-3, 1.0], [1.0, 1e-3])
    clock(lambda plan, turn: 0.5 if plan == EARLY and turn > 2 else 1.0)
    assert prove(pl.Problem(problem.graph, problem.cluster, costs=costs), [EARLY]) == EARLY


def test_close_unsplit_options_are_decided_on_fresh_timings(problem, clock):
    clock(lambda plan, turn: 1.0 if plan.stages[0].device == "A" else 1.1 if turn == 0 else 0.9)
    plan = prove(even_problem(problem.graph, CLUSTERS["mixed"]), [plan_of("A: a b c d e y")])
    assert plan.stages[0].device == plan.results["baseline"] == "B"


def test_after_no_split_a_search_with_lower_overheads_can_win(problem, clock):
    clock(lambda plan, turn: 0.05 if plan == LATE else 0.06)
    problem = problem.with_costs(replace(problem.costs, launch=np.full(2, 3e-5)))
    launches = []

    def search_again(variant):
        launches.append(variant.tables.launch[0])
        return [LATE]

    assert prove(problem, [plan_of("A: a b c d e y")], search_again) == LATE
    assert launches == [pytest.approx(1e-5)]


def test_heats_compare_through_their_leader_when_the_machine_slows(problem, clock, monkeypatch):
    monkeypatch.setattr(stopwatch, "MAX_RESIDENT", 2)
    clock(lambda plan, turn: {EARLY: 0.8, LATE: 0.6}.get(plan, 1.0) * 3**turn)
    plan = prove(problem, [EARLY, LATE])
    assert plan == LATE
    assert [trial["measured_seconds"] for trial in plan.results["trials"]] == pytest.approx([1.0, 0.8, 0.6])


def test_a_faster_unsplit_option_that_breaks_a_pin_is_only_the_baseline(problem, clock):
    pins = [pl.Rule(ops=("a",), devices=("A",)), pl.Rule(ops=("y",), devices=("B",))]
    clock(lambda plan, turn: len(plan.stages))
    plan = prove(even_problem(problem.graph, pl.Cluster(problem.cluster.devices, pins=pins)), [EARLY])
    assert plan == EARLY and plan.results["baseline_measured_seconds"] == 1


def test_ctrl_c_keeps_the_best_so_far(problem, clock, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(verdict, "hold_final", interrupt)
    clock(lambda plan, turn: 0.5 if plan == LATE else 1.0)
    plan = prove(problem, [EARLY, LATE])
    assert plan == LATE and plan.results["interrupted"] and plan.results["measured_seconds"] == 0.5


def test_crashes_and_wrong_outputs_are_failed_trials(problem, fault):
    def misbehave(plan, outputs):
        if len(plan.stages) == 2:
            os.abort()
        if len(plan.stages) == 3:
            outputs["y"] = outputs["y"] * 1.5

    fault(misbehave)
    plan = prove(problem, [EARLY, LATE])
    unsplit, crashed, wrong = (trial["error"] for trial in plan.results["trials"])
    assert len(plan.stages) == 1 and unsplit is None
    assert "the worker" in crashed and "'y' differ" in wrong


def test_when_no_plan_runs_the_reasons_are_given(problem, fault):
    fault(lambda plan, outputs: 1 / 0)
    with pytest.raises(pl.PlacementError, match=r"no plan ran correctly.*ZeroDivisionError"):
        prove(problem, [EARLY])


def test_a_failure_while_timing_is_blamed_on_its_own_plan(problem, fault):
    fault(lambda plan, outputs: 1 / (len(plan.stages) - 2))
    early, late = pl.measure(problem, [EARLY, LATE], seconds=0)
    assert "ZeroDivisionError" in early.error and late.ok and "openvino" in late.machine


def test_a_hang_is_a_failed_trial(problem, fault, monkeypatch):
    fault(lambda plan, outputs: time.sleep(1000 * (len(plan.stages) == 2)))
    with Stopwatch(problem.graph, problem.cluster) as watch:
        assert watch.outputs(LATE).ok
        monkeypatch.setattr(limits, "LEAST_SECONDS", 0.5)
        monkeypatch.setattr(limits, "PATIENCE", 0)
        assert watch.outputs(EARLY).status == "timeout"


def test_only_the_plans_being_timed_stay_compiled(problem):
    compiled = []

    def make(graph, cluster):
        real = make_executor(graph, cluster)

        def executor(plan):
            compiled.append(plan)
            return real(plan)

        executor.example_inputs = real.example_inputs
        return executor

    bench = Bench(problem.graph, problem.cluster, make)
    for plans in ([EARLY, LATE], [LATE], [EARLY, LATE]):
        bench.time(plans, Effort(0, 1))
    assert (compiled.count(EARLY), compiled.count(LATE)) == (2, 1)


def test_twins_are_not_measured_twice(problem):
    mirrored = plan_of("B: a b c d", "A: e", "B: y")
    assert varied(problem, [LATE, mirrored, EARLY]) == [LATE, EARLY]
    assert varied(even_problem(problem.graph, CLUSTERS["mixed"]), [LATE, mirrored]) == [LATE, mirrored]


@pytest.mark.parametrize(
    ("when_busy", "exclusive", "kept"), [(2.4, False, True), (2.6, False, False), (2.6, True, True)]
)
def test_a_split_must_not_lose_more_beside_a_neighbour_than_it_gains(
    when_busy, exclusive, kept, problem, clock
):
    clock(
        lambda plan, turn: 0.8 if plan == LATE else 1.0, busy=lambda plan: when_busy if plan == LATE else 2.0
    )
    plan = prove(problem, [LATE], exclusive=exclusive)
    assert (plan == LATE) is kept and kept is not any("--exclusive" in note for note in plan.results["notes"])
    assert plan.results["measured_seconds"] == (0.8 if kept else 1.0)
    assert plan.results["busy_measured_seconds"] == (when_busy if kept else 2.0)
    assert plan.results["busy_baseline_measured_seconds"] == 2.0


def test_the_neighbour_spins_and_then_is_gone():
    before = set(psutil.Process().children())
    with busy_core(None):
        (neighbour,) = set(psutil.Process().children()) - before
        while neighbour.cpu_times().user < 0.1:
            time.sleep(0.02)
    assert not neighbour.is_running()


def test_a_stale_profile_is_taken_again_and_lost_splits_are_remembered(problem, clock, tmp_path, monkeypatch):
    monkeypatch.setenv("PLACEMENT_CACHE", str(tmp_path / "cache"))
    graph, cluster = problem.graph, problem.cluster
    clock(lambda plan, turn: 0.01 + 1e-4 * len(plan.stages))
    pl.Problem(graph, cluster)
    cached = pl.Problem(graph, cluster)
    assert "3 stages on A, B" in [trial["plan"] for trial in prove(cached, [LATE]).results["trials"]]
    second = prove(cached, [LATE]).results
    assert len(second["trials"]) == 1 and "lost in an earlier run" in second["notes"][0]
    assert not second["profiled_again"]

    clock(lambda plan, turn: 0.1 + 1e-4 * len(plan.stages))
    results = pl.place(cached, "single").results
    assert results["profiled_again"] and results["predicted_seconds"] == pytest.approx(0.1, rel=0.05)
    assert pl.Problem(graph, cluster).seconds[:, 0].sum() == pytest.approx(0.1, rel=0.05)


def test_an_unmeasured_plan_that_is_predicted_to_lose_says_so(problem):
    slow = plan_of("B: a", "A: b c d e y")
    assert "one device alone" in pl.place(problem, lambda *_: slow, measure=False).results["notes"][0]
    assert "notes" not in pl.place(problem, lambda *_: LATE, measure=False).results


def test_a_mixed_plan_moves_to_one_runtime_unless_mixing_gains(problem):
    runtimes = {"A": ("openvino", 0), "B": ("openvino", 1), "C": ("onnxruntime", 1)}
    cluster = pl.Cluster([pl.Device(name, backend=b, cores=(core,)) for name, (b, core) in runtimes.items()])
    mixed = plan_of("A: a b c d", "C: e", "A: y")
    even = even_problem(problem.graph, cluster)
    assert on_one_runtime(even, mixed).devices == LATE.devices
    assert on_one_runtime(pl.Problem(even.graph, cluster, costs=even.seconds * [1, 1, 0.1]), mixed) == mixed


@pytest.mark.parametrize(("later", "kept"), [((0.9,) * 7, True), ((1.1,) * 7, False)])
def test_a_narrow_lead_gets_more_rounds_which_count_with_the_first(later, kept, problem, monkeypatch):
    rounds = iter([(0.9,) * 7, (0.9,) * 5 + (1.1,) * 2, later])

    def measure(self, plans, *_, **__):
        return [Measurement(next(rounds, (1.0,) * 7) if plan == LATE else (1.0,) * 7) for plan in plans]

    monkeypatch.setattr(Stopwatch, "measure", measure)
    assert (prove(problem, [LATE], exclusive=True) == LATE) is kept
