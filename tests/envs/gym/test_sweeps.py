"""What Construct-v0 does where stages are few."""

import gymnasium as gym
import numpy as np
import pytest

import placement as pl
from tests.builders import MB, MS, chain, graph_of, random_problem, two_devices


def sweep(problem, choose, **options):
    """The environment after an episode, its last info, and the ops as they were offered."""
    env = gym.make("placement/Construct-v0", problem=problem).unwrapped
    seen, done, offered = env.reset(options=options)[0], False, []
    while not done:
        offered.append(problem.graph.ops[seen["op"]].name)
        seen, _, done, _, info = env.step(choose(env, seen))
    return env, info, offered


@pytest.mark.parametrize("opening", [0, 1])
@pytest.mark.parametrize("seed", range(6))
def test_the_cuts_ahead_lead_to_the_best_split_of_a_chain(seed, opening):
    rng = np.random.default_rng(seed)
    ops = [
        pl.Op(f"op{i}", "Op", (f"t{i - 1}",) * (i > 0), (f"t{i}",), (f"w{i}",), seconds=MS) for i in range(24)
    ]
    tensors = [pl.Tensor(f"t{i}", 0, copy_seconds=rng.uniform(0.1, 5) * MS) for i in range(24)]
    graph = pl.Graph(ops, tensors, weights={f"w{i}": int(rng.integers(1, 4)) * MB for i in range(24)})
    devices = [pl.Device(f"d{i}", memory=0.36 * graph.weight_bytes, max_stages=1) for i in range(4)]
    problem = pl.Problem(graph, pl.Cluster(devices, transfers="host"))

    def least_cuts(env, seen):
        return np.where(
            seen["action_mask"], seen["options"][:, env.columns["options"].index("cuts_ahead")], 2
        ).argmin()

    info = sweep(problem, least_cuts, opening=opening)[1]
    assert info["feasible"]
    assert info["predicted_seconds"] == pytest.approx(
        pl.place(problem, "contiguous").results["predicted_seconds"]
    )


def test_the_second_order_takes_a_recurrent_graph_by_layers():
    edges = ["a1 b1", "a1 a2", "a2 b2", "b1 b2", "a2 a3", "a3 b3", "b2 b3"]
    graph = graph_of(dict.fromkeys(["a1", "b1", "a2", "b2", "a3", "b3"], 1), [e.split() for e in edges])
    problem = pl.Problem(graph, two_devices(), objective="throughput")
    orders = [" ".join(sweep(problem, lambda *_: 0, opening=opening)[2]) for opening in range(5)]
    assert orders == [
        *("a1 b1 a2 b2 a3 b3", "b3 a3 b2 a2 b1 a1"),
        *("a1 a2 a3 b1 b2 b3", "b3 b2 b1 a3 a2 a1"),
        "a1 b1 a2 b2 a3 b3",
    ]


def test_an_opening_that_is_no_number_is_refused():
    with pytest.raises(pl.InputError, match="opening must be a whole number"):
        sweep(pl.Problem(chain(2), two_devices()), None, opening="backward")


@pytest.mark.parametrize("opening", range(4))
def test_devices_that_take_turns_run_all_that_they_can_in_each(opening):
    graph = graph_of(dict.fromkeys("axbycz", 1), ["ax", "ab", "by", "xy", "bc", "cz", "yz"])
    cluster = pl.Cluster([pl.Device(name, launch=MS) for name in "AB"], pl.Link(), execution="sequential")
    env = sweep(
        pl.Problem(graph, cluster), lambda _, seen: int(graph.ops[seen["op"]].name in "xyz"), opening=opening
    )[0]
    assert ["".join(stage.ops) for stage in env.plan().stages] == ["abc", "xyz"]


@pytest.mark.parametrize("seed", range(6))
def test_the_method_sweep_takes_the_steps_that_the_environments_rule_takes(seed):
    problem = random_problem(np.random.default_rng(seed), 25, 3, limits=False)
    env = gym.make("placement/Construct-v0", problem=problem, max_devices=4).unwrapped
    stepped = []
    for turn in range(3):
        env.reset(options={"follow": turn > 0})
        # There is no device 3, so the rule chooses.
        stepped.append([env.step(3)[4] for _ in problem.graph.ops][-1]["predicted_seconds"])
        plan = pl.place(problem, "sweep", budget=turn + 1)
        assert plan.results["predicted_seconds"] == pytest.approx(min(stepped))
