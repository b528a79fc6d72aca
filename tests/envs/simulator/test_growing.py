"""The growing schedule against the plain simulator."""

from dataclasses import replace

import numpy as np
import pytest

import placement as pl
from placement.envs.simulator.cost_model import period_of, queued_bytes
from placement.envs.simulator.growing import directions, finish, new_growing, place, pop, push, reset, try_op
from tests.builders import MS, diamond, random_problem, two_devices
from tests.envs.simulator.plain import Plain

REGIMES = {
    "overlap": {"transfers": "links", "execution": "concurrent", "objective": "latency"},
    "staged": {"transfers": "host", "execution": "concurrent", "objective": "latency"},
    "sequential": {"execution": "sequential"},
    "throughput": {"execution": "concurrent", "objective": "throughput"},
    "delays": {"transfers": "delays", "execution": "concurrent", "objective": "latency"},
    "sequential delays": {"transfers": "delays", "execution": "sequential"},
    "throughput delays": {"transfers": "delays", "execution": "concurrent", "objective": "throughput"},
}


def grow(problem, rng, backward):
    """Random devices, in a random order."""
    s = new_growing(problem, directions(problem)[backward])
    reset(s)
    here = 0
    for _ in problem.graph.ops:
        for op in s.released[: s.totals[0].released]:
            push(s, op, rng.random(), op)
        try_op(s, op := pop(s))
        allowed = np.flatnonzero(s.options["excess"] < np.inf)
        here = here if here in allowed and rng.random() < 0.6 else rng.choice(allowed)
        place(s, op, here)
    finish(s)
    return s


def own_plan(problem, s):
    turns = s.stage_turn[s.ops["stage"]] * (-1 if s.way.backward else 1)
    members = [[op for op in s.order if turns[op] == turn] for turn in np.unique(turns)]
    names = problem.cluster.names
    return pl.Plan(
        [pl.Stage(names[s.placement[ops[0]]], [problem.graph.ops[op].name for op in ops]) for ops in members]
    )


def draw(rng, regime, ops=14):
    return random_problem(rng, ops, 3, **REGIMES[regime])


def cuts_of(problem, s, plan):
    """Each stage's device, with the first op that it runs there."""
    return {(s.placement[op], op) for op in (problem.graph.position[stage.ops[0]] for stage in plan.stages)}


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("regime", [name for name in REGIMES if name not in ("overlap", "delays")])
def test_its_time_is_the_plain_simulators(regime, backward):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        problem = draw(rng, regime)
        s = grow(problem, rng, backward)
        plain = Plain(problem, own_plan(problem, s).checked(problem.graph, problem.cluster))
        if regime.startswith("throughput"):
            period = period_of(s.t, s.devices["load"], s.link_free[:-1], s.totals[0].clock)
            assert period == pytest.approx(plain.period, rel=1e-9), seed
        else:
            assert s.totals[0].clock == pytest.approx(plain.latency, rel=1e-9), seed


# Backward, tensors would take a busy link in the opposite order, so there only delays are compared.
@pytest.mark.parametrize(("backward", "regime"), [(False, "overlap"), (False, "delays"), (True, "delays")])
def test_under_overlap_its_time_differs_only_by_the_launches_of_cuts_that_it_learns_of_late(backward, regime):
    exact = 0
    for seed in range(100):
        rng = np.random.default_rng(seed)
        problem = draw(rng, regime, int(rng.integers(4, 15)))
        s = grow(problem, rng, backward)
        plan = pl.plan_from(problem, s.placement, s.order)
        late = cuts_of(problem, s, plan) ^ cuts_of(problem, s, own_plan(problem, s))
        slack = sum(problem.tables.launch[device] for device, _ in late)
        assert abs(s.totals[0].clock - Plain(problem, plan).latency) <= slack + 1e-12, seed
        exact += not slack and len(set(s.placement)) > 1 and problem.tables.launch[s.placement].any()
    assert exact >= 20


@pytest.mark.parametrize("regime", ["overlap", "staged", "sequential", "throughput"])
def test_its_memory_is_never_below_the_plain_simulators_and_equal_on_one_device(regime):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        problem = draw(rng, regime)
        devices = [replace(d, memory=10**9, parallel=False) for d in problem.cluster.devices]
        for pins in ((), [pl.Rule(pattern=("*",), devices=("B",))]):
            cluster = replace(problem.cluster, devices=devices, pins=pins)
            limited = pl.Problem(problem.graph, cluster, objective=problem.objective)
            s = grow(limited, rng, False)
            plan = (
                pl.plan_from(limited, s.placement, s.order) if regime == "overlap" else own_plan(limited, s)
            )
            plain = [Plain(limited, plan).peak_memory(name) for name in cluster.names]
            counted = s.devices["resident"] + s.devices["peak"]
            counted += queued_bytes(s.t, s.t.lanes, s.devices["border"] + s.devices["live"])
            assert (counted == plain).all() if pins else (counted >= plain).all(), seed


def test_it_answers_before_it_places():
    problem = pl.Problem(diamond(), two_devices())
    s = new_growing(problem, directions(problem)[0])
    reset(s)
    for op in (0, 1):
        try_op(s, op)
        place(s, op, 0)
    try_op(s, 2)
    answers = s.options[["start", "finish", "transfer"]].tolist()
    assert np.array(answers) / MS == pytest.approx(np.array([[11, 21, 0], [2, 12, 1]]))
