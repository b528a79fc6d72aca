"""Schedule-v0, in which the agent also chooses the next op."""

import runpy

import gymnasium as gym
import numpy as np
import pytest

import placement as pl
from tests.builders import MB, MS, chain, diamond, graph_of, heft_example, random_graph, two_devices
from tests.conftest import ROOT

SCHEDULE = "placement/Schedule-v0"
HEFT_STEPS = [(1, 3), (3, 3), (4, 2), (2, 1), (5, 3), (6, 2), (9, 2), (7, 3), (8, 1), (10, 2)]


def begin(problem, **options):
    env = gym.make(SCHEDULE, problem=problem, **options).unwrapped
    return env, env.reset(seed=0)[0]


def column(env, seen, table, name):
    """In seconds."""
    unit = seen["problem"][env.columns["problem"].index("unit_seconds")]
    return seen[table][..., env.columns[table].index(name)] * unit


def test_the_steps_of_the_heft_paper_give_its_schedule_and_are_paid_at_the_end():
    env, _ = begin(heft_example())
    steps = [env.step([task - 1, processor - 1]) for task, processor in HEFT_STEPS]
    assert [step[1] for step in steps] == [0] * 9 + [127 / 80]
    seen, info = steps[-1][0], steps[-1][4]
    assert column(env, seen, "op_state", "finish") == pytest.approx([9, 40, 28, 26, 38, 42, 49, 62, 68, 80])
    assert seen["placement"].tolist() == [2, 0, 2, 1, 2, 1, 2, 0, 1, 1]
    assert info["predicted_seconds"] == pl.simulate(env.problem, env.plan()).latency == 80


def test_nodes_are_the_graphs_ops_in_its_own_order():
    env, seen = begin(heft_example())
    shown = seen["graph"].nodes[:, env.columns["nodes"].index("seconds_0")] * seen["problem"][0]
    assert shown == pytest.approx(env.problem.seconds[:, 0])


def test_an_op_goes_last_on_its_device_and_fills_no_gap():
    problem = pl.Problem(graph_of({"a": 5, "b": 1, "c": 1}, ["ab"]), two_devices())
    for order, ms in (("abc", 8), ("acb", 7)):
        env, _ = begin(problem)
        for name in order:
            info = env.step([problem.graph.position[name], int(name != "a")])[4]
        assert info["predicted_seconds"] == pytest.approx(ms * MS)


def test_the_state_after_two_steps_worked_by_hand():
    env, _ = begin(pl.Problem(diamond(), two_devices()))
    env.step([0, 0])
    seen = env.step([2, 1])[0]
    assert seen["action_mask"].tolist() == [[0, 0], [1, 1], [0, 0], [0, 0]]
    assert env.action_masks().tolist() == [False, True, False, False, True, True]
    assert seen["op_state"][:, :2].T.tolist() == [[0, 1, 0, 0], [1, 0, 1, 0]]
    assert column(env, seen, "options", "start")[1] / MS == pytest.approx([1, 12])
    assert column(env, seen, "device_state", "free") / MS == pytest.approx([1, 12])
    assert column(env, seen, "link_state", "free") / MS == pytest.approx(np.array([[0, 2], [0, 0]]))


@pytest.mark.parametrize("transfers", ["links", "delays"])
def test_the_finish_that_it_offers_is_the_simulators(transfers):
    rng = np.random.default_rng(0)
    for _ in range(10):
        problem = pl.Problem(random_graph(rng, 20), two_devices(4, transfers=transfers))
        (env, seen), offered = begin(problem), []
        for _ in range(20):
            op, device = rng.choice(np.argwhere(seen["action_mask"]))
            offered.append(column(env, seen, "options", "finish")[op, device])
            seen, _, _, _, info = env.step([op, device])
        assert max(offered) == pytest.approx(info["predicted_seconds"], rel=1e-5)


def test_the_first_allowed_op_or_device_replaces_a_forbidden_one():
    pins = [pl.Rule(ops=("c",), devices=("B",))]
    env, _ = begin(pl.Problem(diamond(), two_devices(pins=pins)), max_nodes=6, max_devices=3)
    for action in ([3, 1], [2, 0], [5, 2], [0, 1]):
        done = env.step(action)[2]
    assert done and [part.tolist() for part in env.placement()] == [[1, 0, 1, 1], [0, 2, 1, 3]]


def test_the_mask_keeps_a_memory_limit():
    env, _ = begin(pl.Problem(chain(4, weight_bytes=MB), two_devices(memory=2.5 * MB)))
    steps = [env.step([op, 0]) for op in range(4)]
    assert steps[1][0]["action_mask"][2].tolist() == [0, 1] and steps[-1][4]["feasible"]


def test_ops_are_never_merged_to_fit():
    assert begin(pl.Problem(chain(1100), two_devices()))[0].action_space.nvec.tolist() == [1100, 2]
    with pytest.raises(pl.InputError, match=r"has 4 ops.*room for 3.*larger max_nodes"):
        begin(pl.Problem(diamond(), two_devices()), max_nodes=3)
    for options in ({"coarsening": "chains"}, {"order": "path"}):
        with pytest.raises(pl.InputError, match="no order or coarsening"):
            gym.make(SCHEDULE, **options)


@pytest.mark.parametrize("action", [0, [0], [4, 0], [0, 2], [-1, 0], [0.0, 0.0]])
def test_an_action_outside_the_space_is_refused(action):
    with pytest.raises(pl.InputError, match="an op from 0 to 3 and a device from 0 to 1"):
        begin(pl.Problem(diamond(), two_devices()))[0].step(action)


def test_the_example_agent_learns():
    over_heft = runpy.run_path(str(ROOT / "examples" / "schedule_agent.py"))["main"](25, 12)
    assert over_heft["agent"] < 0.8 * min(over_heft["untrained"], over_heft["random device"])
    assert over_heft["agent"] < over_heft["random task"]
