import json
from dataclasses import replace
from itertools import groupby

import numpy as np
import pytest

import placement as pl
from placement.envs.simulator.batch import evaluate_with_stages
from placement.envs.simulator.one_pass import one_pass_serves
from tests.builders import (
    MB,
    MS,
    chain,
    diamond,
    graph_of,
    plan_of,
    random_order,
    random_problem,
    two_devices,
)
from tests.envs.simulator.plain import Plain


@pytest.mark.parametrize(
    ("stages", "settings", "ms"),
    [
        (["A: a b c d"], {}, 22),
        (["A: a", "B: c", "A: b", "A: d"], {}, 14),
        (["A: a", "B: c", "A: b", "B: d"], {}, 13),
        (["A: a b", "B: c", "B: d"], {}, 23),
        (["A: a", "B: c", "A: b", "A: d"], {"execution": "sequential"}, 24),
        (["A: a", "B: c", "A: b", "A: d"], {"transfers": "host", "host": "A"}, 14),
        (["A: a", "B: c", "A: b", "A: d"], {"transfers": "host"}, 17),
    ],
)
def test_schedules_worked_out_by_hand(stages, settings, ms):
    problem = pl.Problem(diamond(), two_devices(**settings))
    assert pl.simulate(problem, plan_of(*stages)).latency == pytest.approx(ms * MS)


def test_a_link_carries_one_tensor_at_a_time_and_each_only_once():
    problem = pl.Problem(graph_of(dict.fromkeys("abcd", 1), ["ac", "bc", "ad"]), two_devices(5))
    schedule = pl.simulate(problem, plan_of("A: a", "A: b", "B: c", "B: d"))
    assert [(round(t.start / MS), round(t.end / MS)) for t in schedule.transfers] == [(1, 6), (6, 11)]
    assert schedule.latency == pytest.approx(13 * MS)
    assert schedule.period == pytest.approx(10 * MS)


def test_with_delays_no_tensor_waits_for_another_and_no_link_limits_the_period():
    graph = graph_of(dict.fromkeys("abcd", 1), ["ac", "bc", "ad"])
    problem = pl.Problem(graph, two_devices(5, transfers="delays"))
    schedule = pl.simulate(problem, plan_of("A: a", "A: b", "B: c", "B: d"))
    assert [(round(t.start / MS), round(t.end / MS)) for t in schedule.transfers] == [(1, 6), (2, 7)]
    assert (schedule.latency, schedule.period) == pytest.approx((9 * MS, 2 * MS))


def test_devices_that_share_a_core_take_turns():
    devices = [
        pl.Device("all", speed=2, cores=(0, 1)),
        pl.Device("c0", cores=(0,)),
        pl.Device("c1", cores=(1,)),
    ]
    problem = pl.Problem(diamond(), pl.Cluster(devices, pl.Link()))
    assert pl.simulate(problem, plan_of("all: a", "c0: b", "c1: c", "all: d")).latency == pytest.approx(
        11 * MS
    )
    assert pl.simulate(problem, plan_of("all: a", "c0: b", "all: c d")).latency == pytest.approx(16 * MS)


def test_a_plan_that_breaks_limits_says_which():
    cluster = two_devices(memory=15 * MB, pins=[pl.Rule(ops=("op1",), devices=("B",))])
    schedule = pl.simulate(pl.Problem(chain(2, weight_bytes=10 * MB), cluster), plan_of("A: op1 op2"))
    assert schedule.violations == (
        "A needs 20 MB and has 15 MB: over by 5 MB",
        "op support or a pin keeps 'op1' off A",
    )


def random_plan(rng, problem):
    order = random_order(rng, problem.graph)
    stage = np.cumsum(rng.random(len(order)) < 0.5)
    runs = groupby(zip(stage, order, strict=True), lambda pair: pair[0])
    names = problem.cluster.names
    return pl.Plan(
        [pl.Stage(rng.choice(names), [problem.graph.ops[op].name for _, op in run]) for _, run in runs]
    )


@pytest.mark.parametrize("seed", range(6))
def test_it_equals_the_plain_version_on_random_graphs(seed):
    rng, fixed = np.random.default_rng(seed), {"transfers": "delays"} if seed >= 4 else {}
    for _ in range(60):
        problem = random_problem(rng, int(rng.integers(2, 25)), int(rng.integers(2, 5)), limits=True, **fixed)
        plan = random_plan(rng, problem)
        fast, plain = pl.simulate(problem, plan), Plain(problem, plan)
        assert fast.starts == pytest.approx(plain.starts)
        assert fast.ends == pytest.approx(plain.ends)
        assert (fast.latency, fast.period) == pytest.approx((plain.latency, plain.period))
        assert fast.peak_memory == {name: plain.peak_memory(name) for name in problem.cluster.names}


def test_a_pipeline_holds_its_stages_inputs_and_outputs_for_each_request_in_flight():
    graph, plan = chain(4, output_bytes=MB), plan_of("A: op1 op2", "B: op3 op4")
    alone, piped = (
        pl.simulate(pl.Problem(graph, two_devices(memory=6 * MB), objective=objective), plan)
        for objective in ("latency", "throughput")
    )
    assert (alone.requests_in_flight, alone.peak_memory) == (1, {"A": 2 * MB, "B": 2 * MB})
    assert (piped.requests_in_flight, piped.peak_memory) == (4, {"A": 5 * MB, "B": 8 * MB})
    assert piped.violations == ("B needs 8 MB with 4 requests in flight and has 6 MB: over by 2 MB",)


def test_a_batch_scores_the_plans_that_staging_gives():
    rng = np.random.default_rng(0)
    for _ in range(80):
        problem = random_problem(rng, 12, 3, limits=True)
        devices, orders = rng.integers(3, size=(4, 12)), [random_order(rng, problem.graph) for _ in range(4)]
        scores = pl.evaluate(problem, devices, np.array(orders))
        schedules = [
            pl.simulate(problem, pl.plan_from(problem, *row)) for row in zip(devices, orders, strict=True)
        ]
        assert scores.seconds == pytest.approx([schedule.seconds for schedule in schedules])
        assert list(scores.feasible) == [schedule.feasible for schedule in schedules]


@pytest.mark.parametrize("transfers", ["links", "delays"])
def test_the_single_pass_gives_exactly_the_staged_schedule(transfers):
    rng, checked = np.random.default_rng(0), 0
    plain = {"transfers": transfers, "execution": "concurrent", "objective": "latency"}
    for _ in range(60):
        problem = random_problem(rng, 30, int(rng.integers(2, 5)), **plain)
        if one_pass_serves(problem.graph.arrays, problem.tables):
            devices = np.repeat(rng.integers(len(problem.cluster), size=15), 2)
            order, checked = random_order(rng, problem.graph), checked + 1
            scores, stages = evaluate_with_stages(problem, devices, order)
            plan = pl.plan_from(problem, devices, order)
            assert (scores.seconds[0], stages[0]) == (pl.simulate(problem, plan).latency, len(plan.stages))
    assert checked > 30


def test_staging_loses_no_overlap():
    rng = np.random.default_rng(0)
    for _ in range(40):
        graph = random_problem(rng, 15, 2).graph
        problem, devices = pl.Problem(graph, two_devices()), rng.integers(2, size=15)
        one_each = pl.Plan([pl.Stage("AB"[d], [op.name]) for op, d in zip(graph.ops, devices, strict=True)])
        assert pl.evaluate(problem, devices).seconds[0] == pytest.approx(
            pl.simulate(problem, one_each).latency
        )


def test_threads_do_not_change_a_batch():
    rng = np.random.default_rng(0)
    problem, devices = random_problem(rng, 100, 4), rng.integers(4, size=(701, 100))
    assert np.array_equal(pl.evaluate(problem, devices, threads=3), pl.evaluate(problem, devices, threads=1))


@pytest.mark.parametrize(
    ("devices", "order", "cause"),
    [
        ([0, 0, 0], None, "each of the 4 ops"),
        ([0, 0, 0, 2], None, "from 0 to 1"),
        ([0, 0, 0, 0], [3, 2, 1, 0], "after the ops that it reads from"),
        ([0, 0, 0, 0], [0, 1, 1, 3], "each op once"),
    ],
)
def test_bad_arrays_never_reach_a_compiled_loop(devices, order, cause):
    with pytest.raises(pl.InputError, match=cause):
        pl.evaluate(pl.Problem(diamond(), two_devices()), np.array(devices), order and np.array(order))


def test_the_expert_split_of_bert24_takes_what_its_authors_say(data):
    folder = data / "dnn-partitioning"
    graph = pl.load_graph(folder / "latency" / "bert24_inference.json")
    five = pl.Problem(graph).cluster
    problem = pl.Problem(graph, replace(five, devices=[*five.devices, replace(five.devices[0], name="acc6")]))
    split = json.loads((folder / "bert24_inference_expert.json").read_text())
    devices = np.full(len(graph), problem.cluster.index("cpu"))
    for number, accelerator in enumerate(split["fpgas"], 1):
        devices[[graph.position[str(op)] for op in accelerator["nodes"]]] = problem.cluster.index(
            f"acc{number}"
        )
    schedule = pl.simulate(problem, pl.plan_from(problem, devices))
    assert schedule.feasible
    assert schedule.latency / MS == pytest.approx(111.937, abs=1e-3)


def test_a_cap_of_two_stages_is_kept_beside_a_cap_of_one():
    graph = graph_of({"a": 1, "b": 1, "c": 1, "x": 1, "y": 1, "z": 1}, ["ax", "by", "cz"])
    cluster = pl.Cluster([pl.Device("A", max_stages=1), pl.Device("B", max_stages=2)], pl.Link())
    problem = pl.Problem(graph, cluster)
    devices = np.array([op.name in "xyz" for op in graph.ops], np.int32)
    order = np.argsort(devices, kind="stable")
    assert pl.evaluate(problem, devices, order).feasible[0]
    assert len(pl.plan_from(problem, devices, order).stages) == 2
