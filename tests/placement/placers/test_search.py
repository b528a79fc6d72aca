import re
import subprocess
import sys

import numpy as np
import pytest

import placement as pl
from placement.graphs.support import progress
from placement.placers.annealing.chain import Slice
from placement.placers.annealing.local import LocalChain
from placement.placers.list_scheduling import heft
from tests.builders import MB, MS, chain, diamond, graph_of, random_graph, random_problem, two_devices
from tests.conftest import ROOT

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


def slices(chain, rng):
    for number in range(20):
        for job in chain.jobs(Slice(60, 2 * MS, number / 20, 1200), rng):
            job()
        yield
        chain.end_slice()


def heft_chain(problem, threads):
    budget = pl.Budget(problem)
    heft(problem, budget)
    return LocalChain(problem, budget.candidates[0], threads)


@pytest.mark.parametrize("transfers", ["links", "delays"])
def test_the_local_chain_keeps_the_simulators_latency_through_many_moves(transfers):
    rng, errors, settings = np.random.default_rng(0), [], PLAIN | {"transfers": transfers}
    while len(errors) < 500:
        problem = random_problem(rng, int(rng.integers(5, 80)), int(rng.integers(2, 6)), **settings)
        if LocalChain.serves(problem):
            chain = heft_chain(problem, 1)
            for _ in slices(chain, rng):
                x = chain.solutions[0]
                errors.append(chain.tracked_seconds / pl.evaluate(problem, x.device, x.order).seconds[0] - 1)
    assert min(errors) > -1e-9
    assert np.mean(np.array(errors) < 1e-9) > 0.98  # rarely, two transfers wait in an outdated order


def test_windows_of_the_order_are_put_together_into_a_plan():
    rng = np.random.default_rng(0)
    problem = pl.Problem(random_graph(rng, 90), two_devices())
    chain = heft_chain(problem, 3)
    start = chain.best[0]
    for _ in slices(chain, rng):
        x = chain.solutions[0]
        assert chain.best_seconds == pytest.approx(pl.evaluate(problem, *chain.best).seconds[0])
    assert chain.seconds == pytest.approx(pl.evaluate(problem, x.device, x.order).seconds[0])
    assert all(third.any() for third in np.split((x.device != start)[x.order], 3))


@pytest.mark.parametrize("method", ["auto", "anneal", "exact"])
def test_of_equal_plans_the_one_with_fewer_stages_wins(method):
    """Transfers are free, so only `b` beside `c` gains. The ops that take no time could go anywhere."""
    ms = {"a": 1, "b": 10, "c": 10, "d": 1, "u": 0, "v": 0, "w": 0}
    graph = graph_of(ms, ["au", "ub", "av", "vc", "bw", "wd", "cd"])
    plan = pl.place(pl.Problem(graph, pl.Cluster([pl.Device(name) for name in "ABC"], pl.Link())), method)
    assert plan.results["predicted_seconds"] == pytest.approx(12 * MS)
    assert len(plan.stages) == 4


@pytest.mark.parametrize("settings", [{}, {"transfers": "host", "host": "A"}, {"execution": "sequential"}])
def test_a_slow_device_gets_no_op_that_gains_nothing_there(settings):
    costs = np.tile([[1, 5], [0, 0]], (50, 1)) * MS
    assert len(pl.place(pl.Problem(chain(100), two_devices(0, **settings), costs=costs)).stages) == 1


def test_a_budget_prefers_fewer_stages_at_equal_time():
    budget = pl.Budget(pl.Problem(chain(4, ms=0.1), two_devices(0)))
    budget.evaluate(np.array([[0, 1, 0, 1], [0, 0, 1, 1], [0, 1, 1, 0]]))
    assert len(budget.best_plan().stages) == 2


def test_auto_goes_on_without_pymetis(monkeypatch):
    monkeypatch.setitem(sys.modules, "pymetis", None)
    problem = pl.Problem(diamond(), two_devices())
    assert predicted(problem, "auto", budget=500) == pytest.approx(13 * MS)
    with pytest.raises(pl.InputError, match="pip install pymetis"):
        pl.place(problem, "metis")


@pytest.mark.parametrize(("last_ms", "goes_on"), [(0.001, False), (5, True)])
def test_a_large_graph_near_its_bound_gets_no_more_starts(monkeypatch, last_ms, goes_on):
    monkeypatch.setattr("placement.placers.auto.LARGE_OPS", 2)
    problem, reports = pl.Problem(graph_of({"a": 10, "b": 10, "c": last_ms}), two_devices()), []
    with progress.listening(reports.append):
        assert predicted(problem, "auto", budget=100) == pytest.approx((10 + last_ms) * MS)
    assert any(report.startswith("trying sweep") for report in reports) == goes_on


def test_metis_prints_nothing_when_a_part_comes_out_empty():
    script = (
        "import placement as pl\n"
        "from tests.builders import graph_of\n"
        "devices = [pl.Device(f'd{i}', speed=0.02**(i > 1)) for i in range(8)]\n"
        "graph = graph_of({f'op{i}': 1000**(i == 0) for i in range(9)})\n"
        "pl.place(pl.Problem(graph, pl.Cluster(devices, pl.Link())), 'metis')"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT) == b""


def test_a_search_says_how_far_it_is():
    reports = []
    with progress.listening(reports.append):
        pl.place(random_problem(np.random.default_rng(1), 60, 3, **PLAIN), budget=2000)
    assert any(report.startswith("trying sweep, start") for report in reports)
    shares = [int(found[1]) for report in reports if (found := re.match(r"searching: (\d+)%", report))]
    assert shares == sorted(shares)
    assert shares[0] < 10 < 85 < shares[-1]


@pytest.mark.parametrize("seed", range(6))
def test_auto_is_no_worse_than_any_start(seed):
    problem = random_problem(np.random.default_rng(seed), 40, 3)
    starts = [
        predicted(problem, method) for method in ("single", "heft", "cpop", "etf", "metis", "contiguous")
    ]
    assert predicted(problem, "auto", budget=3000) <= min(starts) * (1 + 1e-10)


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
    start, reports = predicted(problem, "anneal", budget=4), iter(range(100))

    def interrupt(status):
        if next(reports, None) == 99:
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
