"""Whole methods, on problems with a known answer."""

import re

import numpy as np
import pytest
import torch

import placement as pl
from placement.graphs.support import progress
from placement.learn.settings import PRESETS
from placement.placers.methods import find_placer
from tests.builders import MB, MS, chain, diamond, graph_of, random_graph, two_devices
from tests.real_devices import CLUSTERS, even_problem, load, shared_constant

every_method = pytest.mark.parametrize("method", PRESETS)


def predicted(problem, method, **limits):
    return pl.place(problem, method, **limits).results["predicted_seconds"]


def typical(problem, policy):
    """The median of single samples, which luck cannot make optimal."""
    return np.median(policy.sample(problem, 9).seconds)


def tangled():
    return pl.Problem(random_graph(np.random.default_rng(0), 30), two_devices())


def three_jobs():
    """Three separate chains, each quick on another device: only one placement takes 2 ms."""
    graph = graph_of(dict.fromkeys("abcdef", 1), ["ab", "cd", "ef"])
    quick = np.repeat(np.eye(3), 2, axis=0)
    return pl.Problem(
        graph, pl.Cluster(list(map(pl.Device, "ABC")), pl.Link(latency=MS)), costs=(4 - 3 * quick) * MS
    )


def five_jobs():
    """A list scheduler parts the two long jobs, and takes 7 ms. With them on one device, it takes 6 ms."""
    return pl.Problem(graph_of(dict(zip("abcde", (3, 3, 2, 2, 2), strict=True))), two_devices())


@pytest.mark.parametrize(
    ("toy", "best_ms", "method", "changes"),
    [
        (five_jobs, 6, "hsdag", {}),  # the rule that it starts from already solves the other toy
        *((three_jobs, 2, method, {}) for method in PRESETS if method not in ("hsdag", "rnn")),
        (three_jobs, 2, "rnn", {"updates": 120}),
        *((three_jobs, 2, "placeto", {"encoder": name}) for name in ("position", "dagnn")),
        (three_jobs, 2, "placeto", {"head": "stepwise", "max_nodes": 1024, "samples": 32}),
    ],
)
def test_each_learner_solves_a_toy_that_it_fails_untrained(toy, best_ms, method, changes):
    untrained = pl.train([toy()], method, **changes | {"updates": 1, "learning_rate": 1e-9})
    trained = pl.train([toy()], method, **{"updates": 60} | changes)
    assert typical(toy(), untrained) > 1.1 * best_ms * MS
    assert typical(toy(), trained) == pytest.approx(best_ms * MS)


def test_hsdag_learns_while_it_searches():
    """Luck finds the best plan of a toy, but only learning makes nearly every sample that good."""
    sampled = []

    class Recording(pl.Budget):
        def evaluate(self, devices, orders=None):
            scores = super().evaluate(devices, orders)
            sampled.extend(scores.seconds)
            return scores

    problem = five_jobs()
    find_placer("hsdag")(problem, Recording(problem, evaluations=960))
    is_best = np.isclose(sampled, 6 * MS)
    assert is_best[:8].mean() < 0.5 and is_best[-160:].mean() > 0.9


@pytest.mark.parametrize("method", ["hsdag", "placeto"])
def test_the_defaults_solve_five_diamonds_in_a_row(method):
    """Each takes 13 ms only if its branches part and it ends where the later one does."""
    times = {f"{name}{i}": ms for i in range(5) for name, ms in zip("abcd", (1, 10, 10, 1), strict=True)}
    edges = [(f"{u}{i}", f"{v}{i}") for i in range(5) for u, v in ("ab", "ac", "bd", "cd")]
    problem = pl.Problem(graph_of(times, edges + [(f"d{i}", f"a{i + 1}") for i in range(4)]), two_devices())
    assert predicted(problem, method) == pytest.approx(65 * MS)


@every_method
def test_a_split_that_support_makes_costly_is_avoided(method):
    costs = np.array([[1, 0.5], [1, np.inf], [1, 0.5], [1, np.inf], [1, 0.5]]) * MS
    assert predicted(pl.Problem(chain(5), two_devices(2), costs=costs), method, budget=200) == pytest.approx(
        5 * MS
    )


@pytest.mark.parametrize("method", ["hsdag", "placeto"])
def test_the_policy_itself_learns_to_fit_and_to_cut_at_the_small_tensor(method):
    ops = [pl.Op(f"op{i}", "Op", (f"t{i}",), (f"t{i + 1}",), (f"w{i}",), seconds=MS) for i in range(8)]
    tensors = [pl.Tensor(f"t{i}", MB // (10 if i == 3 else 1)) for i in range(9)]
    graph = pl.Graph(ops, tensors, weights={f"w{i}": 10 * MB for i in range(8)})
    problem = pl.Problem(graph, pl.Cluster([pl.Device(name, memory=65 * MB) for name in "AB"], pl.Link(1e8)))
    budget = pl.Budget(problem, evaluations=3)
    pl.train([problem], method, updates=150)(problem, budget)
    assert budget.candidates[0].feasible and budget.candidates[0].seconds == pytest.approx(9 * MS)


def test_throughput_balances_a_chain():
    problem = pl.Problem(chain(6), two_devices(), objective="throughput")
    assert predicted(problem, "hsdag", budget=1000) == pytest.approx(3 * MS)


def test_a_policy_places_a_new_graph_on_more_devices():
    def fan(width):
        middle = [f"m{i}" for i in range(width)]
        edges = [edge for name in middle for edge in (("a", name), (name, "z"))]
        cluster = pl.Cluster([pl.Device(f"d{i}") for i in range(width)], pl.Link(latency=MS))
        return pl.Problem(graph_of({"a": 1, "z": 1} | dict.fromkeys(middle, 10), edges), cluster)

    assert typical(fan(6), pl.train([fan(2), fan(3), fan(4)], "placeto", updates=90)) < 14.1 * MS


@every_method
@pytest.mark.parametrize("budget", [1, 2, 61])
def test_the_budget_is_spent_exactly_and_the_plan_repeats(method, budget):
    state = torch.get_rng_state(), torch.get_num_threads()
    first, again = (pl.place(tangled(), method, budget=budget, seed=3) for _ in range(2))
    assert first == again and first.results["evaluations"] == budget
    assert torch.equal(state[0], torch.get_rng_state()) and state[1] == torch.get_num_threads()


def test_ctrl_c_keeps_the_best_plan_so_far():
    def interrupt(status):
        if (spent := re.search(r"(\d+) evaluations", status)) and int(spent[1]) >= 160:
            raise KeyboardInterrupt

    with progress.listening(interrupt):
        plan = pl.place(pl.Problem(diamond(), two_devices()), "hsdag")
    assert plan.results["interrupted"] and plan.results["predicted_seconds"] == pytest.approx(13 * MS)


@every_method
def test_graphs_with_nothing_to_learn(method):
    assert predicted(pl.Problem(chain(1), two_devices()), method, budget=20) == pytest.approx(MS)
    assert predicted(pl.Problem(chain(3, ms=0), pl.Cluster([pl.Device("A")])), method, budget=20) == 0


def test_measurements_overrule_the_simulator():
    problem = pl.Problem(diamond(), two_devices())
    policy = pl.train([problem], measure=lambda plan: 20 * MS * len(plan.stages), updates=40)
    assert typical(problem, policy) == pytest.approx(22 * MS)


def test_training_on_real_devices(tmp_path):
    problem = even_problem(load(shared_constant(), tmp_path), CLUSTERS["openvino"])
    policy = pl.train(
        [problem], measure=True, updates=2, samples=3, passes=1, curves=tmp_path / "curves.jsonl"
    )
    assert policy.training["measured"] and policy.training["evaluations"] == 6
    text = (tmp_path / "curves.jsonl").read_text()
    assert text.count('"feasible_share": 1.0') == text.count("mean_measured_seconds") == 2
