import json
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest

import placement as pl
from placement.graphs.ops import Tensor
from placement.report import timings
from placement.report.bottleneck import find_bottleneck
from placement.report.chart_data import size_text
from placement.report.layout import MAX_ROWS, lay_out
from placement.report.limits import binding_limits
from placement.report.remarks import remarks
from placement.report.timeline import EventTimeline
from placement.report.timings import Timings
from placement.report.trace import perfetto_trace
from placement.report.verdict import compare, verdict
from tests.builders import MB, MS, chain, diamond, graph_of, plan_of, random_graph, two_devices
from tests.graphs.formats import samples
from tests.placement.report.pages import timeline_of

OVERLAPPED = plan_of("A: a", "B: c", "A: b", "B: d")


def test_the_critical_path_and_crossings_of_a_schedule_worked_by_hand():
    timeline = timeline_of(diamond(), two_devices(), plan_of("A: a", "B: c", "A: b", "A: d"))
    assert [event.name for event in timeline.critical_path] == ["stage 1", "a", "stage 2", "c", "stage 4"]
    found = {(c.tensor, c.source, c.target, round(c.seconds / MS), c.critical) for c in timeline.crossings}
    assert found == {("a", "A", "B", 1, True), ("c", "B", "A", 1, True)}
    assert timeline.overlap() == pytest.approx(9 * MS)


def test_with_delays_tensors_that_travel_together_get_a_track_each_and_are_no_bottleneck():
    graph = graph_of(dict.fromkeys("abcd", 1), ["ac", "bc", "cd"])
    timeline = timeline_of(graph, two_devices(5, transfers="delays"), plan_of("A: a", "A: b", "B: c d"))
    assert [event.track for event in timeline.transfers] == ["A → B", "A → B (2)"]
    assert [event.name for event in timeline.critical_path] == ["stage 1", "stage 2", "b", "stage 3"]
    assert find_bottleneck(timeline).seconds == pytest.approx(timeline.schedule.period)


def test_a_crossing_through_the_host_costs_two_copies():
    timeline = timeline_of(chain(2), two_devices(transfers="host"), plan_of("A: op1", "B: op2"))
    assert [(c.seconds, c.critical) for c in timeline.crossings] == [(pytest.approx(2 * MS), True)]


@pytest.mark.parametrize(
    "settings", [{}, {"execution": "sequential"}, {"transfers": "host"}, {"transfers": "delays"}]
)
@pytest.mark.parametrize("seed", range(12))
def test_on_random_plans_the_path_has_no_gap_and_the_trace_nests(settings, seed):
    rng = np.random.default_rng(seed)
    devices = [pl.Device("all", cores=(0, 1), launch=MS), pl.Device("one", cores=(0,)), pl.Device("far")]
    cluster = pl.Cluster([*devices, pl.Device("many", parallel=True)], pl.Link(1e9, MS), **settings)
    problem = pl.Problem(random_graph(rng, 40), cluster)
    schedule = pl.simulate(problem, pl.plan_from(problem, rng.integers(4, size=40)))
    timeline = EventTimeline(problem, schedule)
    path = timeline.critical_path
    assert [0, *(e.end for e in path)] == pytest.approx([*(e.start for e in path), schedule.latency])
    for device, name in enumerate(cluster.names):
        assert max(timeline.memory(device)[1]) == schedule.peak_memory[name]

    spans = [event for event in json.loads(perfetto_trace(timeline))["traceEvents"] if event["ph"] == "X"]
    assert sorted(span["name"] for span in spans if span["cat"] == "op") == sorted(problem.graph.position)
    for kinds in (("op",), ("stage", "transfer")):
        ordered = sorted((s["tid"], s["ts"], s["dur"]) for s in spans if s["cat"] in kinds)
        assert all(a[0] != b[0] or a[1] + a[2] <= b[1] + 2e-3 for a, b in pairwise(ordered))


def test_no_two_ops_share_a_place_and_data_flows_right():
    names = [f"op{i}" for i in range(60)]
    graph = graph_of(dict.fromkeys(["in", *names], 1), [("in", name) for name in names])
    devices = np.arange(len(graph)) % 2
    columns, rows = lay_out(graph, devices)
    assert len(set(zip(devices, columns, rows, strict=True))) == len(graph)
    assert (max(rows), max(columns), min(columns[1:])) == (MAX_ROWS - 1, 30 // MAX_ROWS, 1)


def sentence(graph, cluster, plan, timed=None, **settings):
    return verdict(timeline_of(graph, cluster, plan, **settings), timed or Timings())


def test_the_verdict_gives_the_reason():
    assert sentence(diamond(), two_devices(), OVERLAPPED) == (
        "This plan is 1.69x as fast as the best single device (predicted 13.00 ms against 22.00 ms "
        "all on A), because devices work at the same time for 69% of the run, while launches and transfers "
        "add 1.00 ms to its critical path (predicted)."
    )
    halves, whole = plan_of("A: op1", "B: op2"), plan_of("A: op1 op2")
    suited = np.array([[1, 9], [9, 1]]) * MS
    assert "suit them, which saves 8.00 ms" in sentence(chain(2), two_devices(), halves, costs=suited)
    assert sentence(chain(2), two_devices(), halves).startswith("Do not split this way")
    assert "mostly wait for one another" in sentence(chain(2), two_devices(), whole)
    assert "no split was searched for" in sentence(diamond(), two_devices(), plan_of("A: a b c d"))
    assert "pipeline" in sentence(chain(2, ms=5), two_devices(), halves, objective="throughput")
    heavy, small = chain(2, weight_bytes=MB), two_devices(memory=1.5 * MB)
    assert sentence(heavy, small, halves).startswith("The model must be split")
    assert sentence(heavy, small, whole).startswith("This plan breaks a hard limit: A needs 2 MB")


def test_a_measurement_overrules_the_prediction():
    said = sentence(diamond(), two_devices(), OVERLAPPED, Timings(30 * MS, {"A": 20 * MS}))
    assert said.startswith("Do not split this way: it is slower")
    assert "measured 30.00 ms against 20.00 ms" in said
    assert "did not appear on the real devices" in said


def test_stored_timings_hold_only_for_the_devices_that_gave_them():
    trials = [{"plan": "unsplit on B", "measured_seconds": 0.03}, "edited"]
    results = {"measured_seconds": 0.01, "baseline": "A", "baseline_measured_seconds": 0.02, "trials": trials}
    plan = replace(OVERLAPPED, cluster=two_devices(), results=results)
    found = timings.stored(pl.Problem(diamond(), two_devices()), plan)
    assert (found.plan, found.unsplit) == (0.01, {"A": 0.02})
    other = pl.Problem(diamond(), two_devices(memory=MB))
    assert timings.stored(other, timings.on_problem(other, plan)) == Timings()


def test_the_baseline_is_of_the_plans_own_run_though_an_earlier_run_was_faster():
    earlier = {"unsplit on A": 0.008, "unsplit on B": 0.006, "2 stages on A, B": 0.012}
    trials = [{"plan": label, "measured_seconds": seconds} for label, seconds in earlier.items()]
    results = {"measured_seconds": 0.02, "baseline": "B", "baseline_measured_seconds": 0.02, "trials": trials}
    plan = replace(plan_of("B: a b c d"), cluster=two_devices(), results=results)
    timeline = timeline_of(diamond(), two_devices(), plan)
    found = timings.stored(timeline.problem, plan)
    rows = [(option.device, option.measured, option.is_baseline) for option in compare(timeline, found)]
    assert rows == [(None, 0.02, False), ("A", None, False), ("B", 0.02, True)]
    assert verdict(timeline, found).endswith("(the best of 1 ran 0.50x as fast).")


@pytest.mark.parametrize(
    ("plan_ms", "unsplit_ms", "words"),
    [
        (39, 22, ["3.0 times its prediction", "the split itself costs more", "report --measure"]),
        (39, 66, ["3.0 times its prediction", "op times", "placement profile"]),
        (6.5, 11, ["only 50% of its prediction", "placement profile"]),
        (15, 22, []),
    ],
)
def test_a_measurement_far_from_the_prediction_gets_a_remark(plan_ms, unsplit_ms, words):
    timeline = timeline_of(diamond(), two_devices(), OVERLAPPED)
    said = remarks(timeline, Timings(plan_ms * MS, {"A": unsplit_ms * MS}))
    assert len(said) == bool(words)
    assert all(word in said[0] for word in words)


@pytest.mark.parametrize(
    ("cluster", "name", "ms"),
    [
        (two_devices(), "B", 4),
        (two_devices(transfer_ms=9), "the link A → B", 9),
        (pl.Cluster([pl.Device(name, cores=(0,)) for name in "AB"]), "the core that A and B share", 6),
        (two_devices(execution="sequential"), "the whole plan, whose stages take turns", 7),
    ],
)
def test_the_bottleneck_sets_the_period(cluster, name, ms):
    timeline = timeline_of(chain(3, ms=2), cluster, plan_of("A: op1", "B: op2 op3"), objective="throughput")
    assert find_bottleneck(timeline) == (name, pytest.approx(ms * MS))
    assert timeline.schedule.period == pytest.approx(ms * MS)


def test_an_empty_tensor_is_told_from_one_of_unknown_size():
    assert size_text(Tensor("empty", 0, (0, 8), "float32")) == "0 B"
    assert size_text(Tensor("recorded", 2000)) == "2 kB"
    assert size_text(Tensor("unsized", 0)) == "unknown"
    assert size_text(Tensor("guessed", 2000, None, "int64")) == "unknown, taken as 2 kB"


def test_the_command_measures_and_writes_both_files(cli, tmp_path, monkeypatch):
    monkeypatch.setattr(timings, "MEASURING_SECONDS", 0.01)
    model, plan, report = (
        samples.save(samples.diamond(), tmp_path),
        tmp_path / "plan.json",
        tmp_path / "r.html",
    )
    cluster = pl.Cluster([pl.Device(name, backend="onnxruntime", cores=(0,)) for name in "AB"])
    replace(plan_of("A: a b c", "B: d e y"), cluster=cluster).save(plan)
    result = cli(
        "report", model, plan, "-o", report, "--trace", tmp_path / "t.json", "--measure", "--json"
    ).json
    assert result["measured_seconds"] > 0
    assert "(measured " in result["verdict"]
    assert "Measured for this report" in report.read_text("utf-8")
    assert json.loads((tmp_path / "t.json").read_text())["traceEvents"]
    before = report.read_bytes(), plan.read_bytes()
    assert cli("report", "zoo:two-tower-lstm", plan, "-o", report).status == 2
    assert cli("report", model, plan, "-o", plan).status == 2
    assert (report.read_bytes(), plan.read_bytes()) == before


def test_a_limit_binds_only_if_it_keeps_an_op_out():
    graph, halves = chain(2, weight_bytes=MB), plan_of("A: op1", "B: op2")
    roomy = pl.Cluster([pl.Device("A", memory=9 * MB), pl.Device("B", memory=3 * MB)])
    assert binding_limits(timeline_of(graph, roomy, halves)) == [
        "The nearest limit is the memory of B, with 2 MB left."
    ]
    tied = pl.Graph(
        [replace(op, weights=("w",)) for op in graph.ops], graph.tensors.values(), weights={"w": MB}
    )
    assert "nearest" in binding_limits(timeline_of(tied, two_devices(memory=MB), halves))[0]
    assert "binds" in binding_limits(timeline_of(graph, two_devices(memory=MB), halves))[0]
    assert binding_limits(timeline_of(graph, two_devices(), halves)) == []
