"""Against brute force over every plan: every order, every way to cut it, every device for each stage."""

import math
from itertools import pairwise, product

import networkx as nx
import numpy as np
import pytest

import placement as pl
from placement.envs.simulator.batch import count_violations
from placement.envs.simulator.memory import measure_memory
from placement.envs.simulator.state import new_state
from placement.envs.simulator.timing import period_of, run_stages
from placement.placers.bounds import lower_bound
from tests.builders import random_problem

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
                seconds = period_of(t, state, latency) if t.throughput else latency
                if seconds < best and not measure_memory(g, t, state):
                    best = (
                        best
                        if count_violations(t, state, count, state.stage_device[state.stage_of])
                        else seconds
                    )
    return best


def seconds_of(problem, method):
    try:
        plan = pl.place(problem, method, budget=400)
    except pl.InfeasibleError:
        return math.inf
    schedule = pl.simulate(problem, plan)
    assert schedule.feasible
    assert plan.results["predicted_seconds"] == schedule.seconds
    return schedule.seconds


@pytest.mark.parametrize("seed", range(40))
def test_exact_equals_brute_force_no_placer_beats_it_and_no_bound_exceeds_it(seed):
    ops, devices = ((5, 2), (4, 3))[seed % 2]
    problem = random_problem(np.random.default_rng(seed), ops, devices, limits=seed % 4 > 0)
    optimum = brute_force(problem)
    assert seconds_of(problem, "exact") == pytest.approx(optimum, rel=1e-6)
    assert lower_bound(problem) <= optimum * (1 + 1e-9)
    found = {method: seconds_of(problem, method) for method in CLASSICAL}
    assert min(found.values()) >= optimum * (1 - 1e-9)
    assert (found["auto"] == math.inf) == (optimum == math.inf)


def test_exact_proves_its_plan_where_the_simple_bound_is_far():
    problem = random_problem(np.random.default_rng(3), 8, 2, execution="concurrent", objective="latency")
    results = pl.place(problem, "exact").results
    assert results["predicted_seconds"] > 1.02 * lower_bound(problem)
    assert results["gap"] == pytest.approx(0, abs=1e-5)


def test_exact_refuses_a_large_graph():
    with pytest.raises(pl.InputError, match="at most 64 ops"):
        pl.place(random_problem(np.random.default_rng(0), 65, 2), "exact")
