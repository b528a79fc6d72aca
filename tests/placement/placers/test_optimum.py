"""Against brute force over every plan: every order, every way to cut it, every device for each stage."""

import math
from dataclasses import replace
from itertools import pairwise, product

import networkx as nx
import numpy as np
import pytest

import placement as pl
from placement.envs.problem.costs import Costs
from placement.envs.simulator.batch import count_violations
from placement.envs.simulator.cost_model import period_of
from placement.envs.simulator.memory import measure_memory
from placement.envs.simulator.state import new_state
from placement.envs.simulator.timing import run_stages
from placement.placers.bounds import lower_bound
from placement.placers.minimum_cut import minimum_cut
from tests.builders import MB, MS, chain, random_problem, two_devices
from tests.conftest import ROOT

CLASSICAL = ("single", "random", "heft", "cpop", "etf", "metis", "contiguous", "anneal", "auto")


def brute_force(problem):
    graph, g, t = problem.graph, problem.graph.arrays, problem.tables
    state, best = new_state(g, t), math.inf
    for names in nx.all_topological_sorts(graph.to_networkx()):
        state.ops[:] = [graph.position[name] for name in names]
        for cuts in product((False, True), repeat=len(graph) - 1):
            borders = [0, *np.flatnonzero(cuts) + 1, len(graph)]
            count = len(borders) - 1
            state.stage_ptr[: count + 1] = borders
            for stage, (first, end) in enumerate(pairwise(borders)):
                state.stage_of[state.ops[first:end]] = stage
            for devices in product(range(len(problem.cluster)), repeat=count):
                state.stage_device[:count] = devices
                latency = run_stages(g, t, state, count)
                seconds = period_of(t, state.busy, state.link_busy, latency) if t.throughput else latency
                if seconds < best and not measure_memory(g, t, state):
                    best = (
                        best
                        if count_violations(t, state, count, state.stage_device[state.stage_of])
                        else seconds
                    )
    return best


def seconds_of(problem, method, budget=400):
    try:
        plan = pl.place(problem, method, budget=budget)
    except pl.InfeasibleError:
        return math.inf
    schedule = pl.simulate(problem, plan)
    assert schedule.feasible
    assert plan.results["predicted_seconds"] == schedule.seconds
    return schedule.seconds


@pytest.mark.parametrize("seed", range(56))
def test_exact_equals_brute_force_no_placer_beats_it_and_no_bound_exceeds_it(seed):
    ops, devices = ((5, 2), (4, 3))[seed % 2]
    fixed = {"transfers": "delays"} if seed >= 40 else {}
    problem = random_problem(np.random.default_rng(seed), ops, devices, limits=seed % 4 > 0, **fixed)
    optimum = brute_force(problem)
    assert seconds_of(problem, "exact") == pytest.approx(optimum, rel=1e-6)
    assert lower_bound(problem) <= optimum * (1 + 1e-9)
    found = {method: seconds_of(problem, method) for method in CLASSICAL}
    assert min(found.values()) >= optimum * (1 - 1e-9)
    assert (found["auto"] == math.inf) == (optimum == math.inf)


@pytest.mark.parametrize("seed", range(12))
def test_exact_equals_brute_force_on_pipelines_with_little_memory(seed):
    drawn = random_problem(np.random.default_rng(seed), 4, 3, execution="concurrent")
    graph = drawn.graph
    ops = [replace(op, state_bytes=0) for op in graph.ops]
    graph = pl.Graph(ops, graph.tensors.values(), weights=graph.weights, outputs=graph.outputs)
    devices = [replace(device, memory=30 * MB) for device in drawn.cluster.devices]
    problem = pl.Problem(graph, replace(drawn.cluster, devices=devices), objective="throughput")
    assert seconds_of(problem, "exact") == pytest.approx(brute_force(problem), rel=1e-6)


@pytest.mark.parametrize("method", ["contiguous", "anneal", "exact", "auto"])
def test_a_pipeline_is_cut_where_its_requests_in_flight_fit(method):
    graph = chain(6)
    sizes = dict(zip(graph.tensors, (10, 1, 10, 10, 10, 1), strict=True))
    graph = pl.Graph(graph.ops, [replace(x, nbytes=sizes[x.name] * MB) for x in graph.tensors.values()])
    problem = pl.Problem(graph, two_devices(memory=30 * MB), objective="throughput")
    assert seconds_of(problem, method) == pytest.approx(4 * MS)  # the even cut, at 3 ms, needs 53 MB


def test_exact_proves_its_plan_where_the_simple_bound_is_far():
    problem = random_problem(np.random.default_rng(3), 8, 2, execution="concurrent", objective="latency")
    results = pl.place(problem, "exact").results
    assert results["predicted_seconds"] > 1.02 * lower_bound(problem)
    assert results["gap"] == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize("seed", range(6))
def test_exact_out_of_time_is_no_worse_than_any_quick_method(seed):
    problem = random_problem(np.random.default_rng(seed), 30, 3, limits=seed % 2, objective="latency")
    quick = ("heft", "single", "sweep", "heft-links", "cpop", "etf", "contiguous", "metis")
    best = min(seconds_of(problem, method, None) for method in quick)
    assert (
        pl.place(problem, "exact", seconds=1e-6).results["predicted_seconds"] <= best * (1 + 1e-9) < math.inf
    )


@pytest.mark.parametrize("budget", [None, 1, 2, 5])
def test_a_poor_plan_of_the_solver_does_not_replace_that_of_heft(monkeypatch, budget):
    monkeypatch.setattr("placement.placers.exact.DEFAULT_WORK", 0.3)
    cluster = pl.load_cluster(ROOT / "examples" / "clusters" / "four-gpus.toml")
    problem = pl.Problem(pl.load_graph("family:nmt/test/0/40"), cluster)
    results = pl.place(problem, "exact", budget=budget).results
    assert results["predicted_seconds"] <= seconds_of(problem, "heft") * (1 + 1e-9)
    assert results["evaluations"] <= (budget or math.inf)


def test_exact_refuses_a_large_graph():
    with pytest.raises(pl.InputError, match="at most 64 ops"):
        pl.place(random_problem(np.random.default_rng(0), 65, 2, execution="concurrent"), "exact")


def taking_turns(rng, ops, *, stage_costs, limits=False):
    """Either device is the faster for some ops, and the link's two directions differ."""
    drawn = random_problem(rng, ops, 2, limits=limits, execution="sequential")
    seconds = drawn.seconds * rng.uniform(0.1, 4, (ops, 2))
    if stage_costs:
        cuts = rng.uniform(0, MS, len(drawn.graph.tensors)) * rng.integers(2)
        return pl.Problem(drawn.graph, drawn.cluster, costs=Costs(seconds, ("given",) * 2, cut_seconds=cuts))
    devices = [pl.Device(name) for name in "AB"]
    return pl.Problem(drawn.graph, replace(drawn.cluster, devices=devices, transfers="links"), costs=seconds)


def test_the_cut_is_optimal_where_stages_are_free_with_pins_and_groups_too():
    rng, splits = np.random.default_rng(0), 0
    for _ in range(30):
        problem = taking_turns(rng, 9, stage_costs=False, limits=True)
        scores = pl.evaluate(problem, np.array(list(product((0, 1), repeat=9))))
        for method in ("exact", "auto"):
            plan = pl.place(problem, method)
            assert plan.results["predicted_seconds"] == pytest.approx(scores.seconds[scores.feasible].min())
            assert plan.results["gap"] == 0
            assert plan.results["evaluations"] <= 3
        splits += len(plan.stages) > 1
    assert splits > 20


def test_the_cut_claims_no_more_than_brute_force_allows():
    """With launches, cut costs, host copies, and limits on memory and stages."""
    rng, proved = np.random.default_rng(1), []
    for trial in range(60):
        problem = taking_turns(rng, 4, stage_costs=True, limits=trial % 2)
        budget, optimum = pl.Budget(problem), brute_force(problem)
        minimum_cut(problem, budget)
        assert budget.bound <= optimum * (1 + 1e-9)
        proved.append(budget.solved)
    assert 30 < sum(proved) < 60


def test_a_long_chain_with_launch_costs_is_proved_at_any_size():
    rng, ops, launch = np.random.default_rng(2), 500, np.array([0.3, 0.7]) * MS
    seconds = rng.uniform(0, 2, (ops, 2)) * MS
    devices = [pl.Device(name, launch=cost) for name, cost in zip("AB", launch, strict=True)]
    cluster = pl.Cluster(devices, pl.Link(latency=0.2 * MS), execution="sequential")
    best = launch + seconds[0]
    for row in seconds[1:]:
        best = np.minimum(best, best[::-1] + launch + 0.2 * MS) + row
    results = pl.place(pl.Problem(chain(ops), cluster, costs=seconds), "exact").results
    assert results["predicted_seconds"] == pytest.approx(best.min())
    assert results["gap"] == 0


def test_where_memory_binds_the_cut_is_only_a_bound():
    cluster = two_devices(memory=60 * MB, execution="sequential")
    problem = pl.Problem(chain(100, weight_bytes=MB), cluster)
    with pytest.raises(pl.InputError, match="no limit on memory"):
        pl.place(problem, "exact")
    assert pl.place(problem, budget=200).results["gap"] == pytest.approx(0.01)
