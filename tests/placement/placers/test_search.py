import numpy as np
import pytest

import placement as pl
from placement.graphs import progress
from placement.placers.annealing.chains import LocalChain
from placement.placers.list_scheduling import heft
from tests.builders import MB, MS, chain, diamond, graph_of, random_problem, two_devices

PLAIN = {"transfers": "links", "execution": "concurrent", "objective": "latency"}


def predicted(problem, method, **limits):
    return pl.place(problem, method, **limits).results["predicted_seconds"]


@pytest.mark.parametrize("method", ["auto", "anneal", "exact", "heft", "random"])
def test_the_diamond(method):
    assert predicted(pl.Problem(diamond(), two_devices()), method) == pytest.approx(13 * MS)


def test_dear_launches_leave_few_stages():
    branches = graph_of(dict.fromkeys("abcdefg", 10), ["ab", "bc", "de", "ef", "cg", "fg"])
    cluster = pl.Cluster([pl.Device(name, launch=2 * MS) for name in "AB"], pl.Link())
    plan = pl.place(pl.Problem(branches, cluster))
    assert len(plan.stages) == 3
    assert plan.results["predicted_seconds"] == pytest.approx(44 * MS)


@pytest.mark.parametrize("method", ["auto", "contiguous", "exact"])
def test_throughput_balances_a_chain_that_latency_leaves_whole(method):
    assert predicted(pl.Problem(chain(6), two_devices()), method) == pytest.approx(6 * MS)
    assert predicted(pl.Problem(chain(6), two_devices(), objective="throughput"), method) == pytest.approx(
        3 * MS
    )


def test_the_local_chain_keeps_the_simulators_latency_through_many_moves():
    rng, checked = np.random.default_rng(0), 0
    while checked < 25:
        problem = random_problem(rng, int(rng.integers(5, 80)), int(rng.integers(2, 6)), **PLAIN)
        if LocalChain.serves(problem):
            budget, checked = pl.Budget(problem), checked + 1
            heft(problem, budget)
            walker = LocalChain(problem, budget.candidates[0])
            for seed in range(20):
                walker.run(60, 2 * MS, 0.0, seed, 1200)
                true = pl.evaluate(problem, walker.walk.device, walker.walk.order).seconds[0]
                assert (walker.tracked_seconds, walker.seconds) == pytest.approx((true, true))


@pytest.mark.parametrize("seed", range(6))
def test_auto_is_no_worse_than_any_start(seed):
    problem = random_problem(np.random.default_rng(seed), 40, 3)
    starts = [
        predicted(problem, method) for method in ("single", "heft", "cpop", "etf", "metis", "contiguous")
    ]
    assert predicted(problem, "auto", budget=3000) <= min(starts)


@pytest.mark.parametrize("method", ["auto", "anneal", "random"])
@pytest.mark.parametrize("transfers", ["links", "host"])
def test_the_same_seed_and_budget_give_the_same_plan(method, transfers):
    problem = random_problem(np.random.default_rng(1), 60, 3, **PLAIN | {"transfers": transfers})
    first, again, other = (pl.place(problem, method, budget=2000, seed=seed) for seed in (5, 5, 6))
    assert first == again != other


@pytest.mark.parametrize("budget", [1, 2, 3, 7, 30, 500])
@pytest.mark.parametrize("method", ["auto", "anneal", "random", "single", "contiguous", "heft"])
def test_the_budget_is_never_overspent(method, budget):
    problem = random_problem(np.random.default_rng(2), 30, 4, **PLAIN)
    assert 1 <= pl.place(problem, method, budget=budget).results["evaluations"] <= budget


def test_time_that_is_up_at_once_still_gives_a_plan():
    problem = pl.Problem(diamond(), two_devices())
    assert predicted(problem, "auto", seconds=1e-9) <= 22 * MS


def test_nothing_free_to_move_ends_the_search():
    pins = [pl.Rule(pattern=("op[13]",), devices=("A",)), pl.Rule(ops=("op2",), devices=("B",))]
    assert predicted(pl.Problem(chain(3), two_devices(pins=pins)), "auto", seconds=3600) == pytest.approx(
        5 * MS
    )


def test_ctrl_c_keeps_what_the_running_round_has_gained():
    problem = random_problem(np.random.default_rng(1), 60, 3, **PLAIN)
    start, reports = predicted(problem, "anneal", budget=4), iter(range(190))

    def interrupt(status):
        if next(reports, None) == 189:
            raise KeyboardInterrupt

    with progress.listening(interrupt):
        plan = pl.place(problem, "anneal", budget=10**9)
    assert plan.results["interrupted"]
    assert pl.simulate(problem, plan).seconds == plan.results["predicted_seconds"] < start


def test_a_users_placer_is_checked_like_any_other():
    def all_on_a(problem, budget):
        return pl.Plan([pl.Stage("a", list(problem.graph.position))])

    plan = pl.place(pl.Problem(diamond(), two_devices()), all_on_a)
    assert (plan.method, plan.stages[0].device) == ("all_on_a", "A")
    with pytest.raises(pl.InfeasibleError, match="all_on_a"):
        pl.place(pl.Problem(chain(2, weight_bytes=MB), two_devices(memory=MB)), all_on_a)
    with pytest.raises(pl.InputError, match="must return a Plan"):
        pl.place(pl.Problem(diamond(), two_devices()), lambda problem, budget: None)


def test_a_deep_graph_needs_no_recursion():
    assert predicted(pl.Problem(chain(5000), two_devices(), objective="throughput"), "auto", budget=50) < 2.6


@pytest.mark.parametrize(
    ("graph", "cluster", "ms"),
    [
        ("inception_v3", "four-gpus", 273.7),
        ("inception_v3", "mixed", 265.3),
        ("nasnetamobile", "four-gpus", 211.7),
    ],
)
def test_heft_agrees_with_an_independent_one(data, graph, cluster, ms):
    from benchmarks.common import cluster_file

    problem = pl.Problem(
        pl.load_graph(data / "pipedream" / f"{graph}.txt"), pl.load_cluster(cluster_file(cluster))
    )
    assert predicted(problem, "heft") / MS == pytest.approx(ms, rel=0.01)
