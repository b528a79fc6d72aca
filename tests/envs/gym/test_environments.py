import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import gymnasium as gym
import networkx as nx
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env, data_equivalence

import placement as pl
from tests.builders import (
    HEFT_EDGES,
    MB,
    MS,
    chain,
    diamond,
    heft_example,
    random_graph,
    random_problem,
    two_devices,
)
from tests.conftest import ROOT
from tests.real_devices import CLUSTERS, even_problem, load, shared_constant

CONSTRUCT, ONE_SHOT, REFINE = "placement/Construct-v0", "placement/OneShot-v1", "placement/Refine-v1"
SCHEDULE = "placement/Schedule-v0"
every = pytest.mark.parametrize("name", [CONSTRUCT, ONE_SHOT, REFINE, SCHEDULE])
SMALL = pl.problems(ops=(20, 30), regime="all")


def tangled():
    """With pins, a keep-together group and a memory limit."""
    rules = {
        "pins": [pl.Rule(ops=("op3", "op11"), devices=("B",))],
        "together": [pl.Rule(ops=("op1", "op17"))],
    }
    return pl.Problem(random_graph(np.random.default_rng(0), 25), two_devices(memory=50 * MB, **rules))


def episode(env, seed=0, choose=None, **options):
    env.action_space.seed(seed)
    observation, rewards, done = env.reset(seed=seed, options=options)[0], [], False
    while not done:
        action = env.action_space.sample() if choose is None else choose(observation)
        observation, reward, done, _, info = env.step(action)
        rewards.append(reward)
    return rewards, info


def placing(devices):
    """Chooses these devices for the nodes, in any environment."""

    def choose(seen):
        if "op_state" in seen:
            op = seen["action_mask"].any(axis=1).argmax()
            return [op, devices[op]]
        return np.array(devices)[seen.get("node", ...)]

    return choose


@every
@pytest.mark.parametrize("flat", [False, True])
@pytest.mark.filterwarnings("error")
def test_the_checker_passes_without_a_warning(name, flat):
    lone = pl.Problem(chain(1), pl.Cluster([pl.Device("A")]))
    for problem in (lone, [lone, pl.Problem(diamond(), two_devices())], SMALL):
        check_env(gym.make(name, problem=problem, flat=flat, max_nodes=40).unwrapped)


@every
def test_each_works_with_no_arguments(name):
    assert episode(gym.make(name))[1]["predicted_seconds"] > 0


@every
@pytest.mark.parametrize("dense", [False, True])
def test_any_actions_keep_the_rules_and_earn_the_inverse_of_the_latency(name, dense):
    for seed in range(16):
        fixed = {"transfers": "delays"} if seed >= 12 else {}
        problem = random_problem(np.random.default_rng(seed), 12, 3, limits=seed % 2, **fixed)
        env = gym.make(name, problem=problem, dense=dense, max_devices=4).unwrapped
        rewards, info = episode(env, seed)
        schedule, (devices, order) = pl.simulate(problem, env.plan()), env.placement()
        assert schedule.seconds == pytest.approx(info["predicted_seconds"])
        assert pl.evaluate(problem, devices, order).seconds[0] == pytest.approx(schedule.seconds)
        assert name in (CONSTRUCT, SCHEDULE) or pl.evaluate(problem, devices).seconds[0] == pytest.approx(
            schedule.seconds
        )
        assert problem.allowed[np.arange(12), devices].all() and schedule.feasible == info["feasible"]
        assert len(set(zip(problem.groups, devices, strict=True))) == problem.groups.max() + 1
        assert (
            sum(rewards) == pytest.approx(info["speedup"])
            if info["feasible"]
            else sum(rewards) < info["speedup"]
        )
        assert dense or not any(rewards[:-1])


@every
def test_the_reward_is_scaled_by_the_unsplit_time(name):
    env = gym.make(name, problem=pl.Problem(diamond(), two_devices()))
    for devices, latency in (([0, 0, 0, 0], 22), ([0, 0, 1, 1], 13)):
        rewards, _ = episode(env, choose=placing(devices))
        assert sum(rewards) == pytest.approx(22 / latency)


@every
def test_the_native_vector_is_many_single_environments_through_their_resets(name):
    native, plain = (gym.make_vec(name, 3, mode, problem=SMALL, max_nodes=40) for mode in (None, "sync"))
    assert type(native).__name__.endswith("VectorEnv") and type(native) is not type(plain)
    assert data_equivalence(native.reset(seed=7)[0], plain.reset(seed=7)[0])
    native.action_space.seed(0)
    for _ in range(3 if name == ONE_SHOT else 70):
        actions = native.action_space.sample()
        ours, theirs = native.step(actions), plain.step(actions)
        assert data_equivalence(ours, theirs)
    assert ours[0] in native.observation_space


@every
def test_a_reset_mask_begins_some_environments_again_and_leaves_the_others(name):
    native, plain = (gym.make_vec(name, 3, mode, problem=SMALL, max_nodes=40) for mode in (None, "sync"))
    assert data_equivalence(native.reset(seed=7), plain.reset(seed=7))
    native.action_space.seed(0)
    for seed, mask in ((None, [True, False, False]), (3, [False, True, True]), (None, [True, True, False])):
        actions = native.action_space.sample()
        assert data_equivalence(native.step(actions), plain.step(actions))
        ours, theirs = (
            envs.reset(seed=seed, options={"reset_mask": np.array(mask)}) for envs in (native, plain)
        )
        assert data_equivalence(ours, theirs)


@every
def test_a_single_environment_takes_a_reset_mask_too(name):
    env = gym.make(name, problem=SMALL, max_nodes=40)
    first = env.reset(seed=0, options={"reset_mask": np.array([True])})[0]
    later = env.step(env.action_space.sample())[0]
    assert data_equivalence(env.reset(seed=1, options={"reset_mask": np.array([False])})[0], later)
    assert data_equivalence(env.reset(seed=0, options={"reset_mask": np.array([True])})[0], first)


@pytest.mark.parametrize(
    ("mask", "cause"), [([True], "each of the 2"), ([0, 1], "a boolean"), ([True, False], "the first reset")]
)
def test_a_bad_reset_mask_is_refused(mask, cause):
    with pytest.raises(pl.InputError, match=cause):
        gym.make_vec(ONE_SHOT, 2, problem=tangled()).reset(options={"reset_mask": np.array(mask)})


@every
def test_a_reset_draws_a_problem_or_takes_the_one_that_it_is_given(name):
    env = gym.make(name, problem=pl.problems("cnn", ops=30)).unwrapped
    names = [(env.reset(seed=seed), env.problem.graph.name)[1] for seed in (0, None, None, 0)]
    assert len(set(names)) == 3 and names[0] == names[3]
    given = pl.Problem(diamond(), two_devices())
    env.reset(options={"problem": given})
    assert env.problem is given
    with pytest.raises(pl.InputError, match="did you mean 'problem'"):
        env.reset(options={"problems": given})
    with pytest.raises(pl.InputError, match="larger max_devices"):
        env.reset(
            options={"problem": pl.Problem(diamond(), pl.Cluster([pl.Device(f"d{i}") for i in range(20)]))}
        )


@every
@pytest.mark.parametrize("flat", [False, True])
def test_all_that_the_reward_depends_on_is_observed(name, flat):
    graph, plain = chain(3, output_bytes=MB, weight_bytes=MB), two_devices()
    first, second = plain.devices
    clusters = [
        plain,
        two_devices(2),
        two_devices(memory=9 * MB),
        two_devices(execution="sequential"),
        two_devices(transfers="host"),
        two_devices(transfers="delays"),
        replace(plain, link=pl.Link(1e9, MS)),
        replace(plain, pairs={("B", "A"): pl.Link(1e9, MS)}),
        *(
            replace(plain, devices=[first, replace(second, **{key: value})])
            for key, value in {"launch": MS, "speed": 0.5, "max_stages": 1, "parallel": True}.items()
        ),
    ]
    seen = [gym.make(name, problem=pl.Problem(graph, one), flat=flat).reset(seed=0)[0] for one in clusters]
    assert not any(data_equivalence(seen[i], seen[j], True) for i in range(len(seen)) for j in range(i))


def test_a_flat_observation_keeps_the_length_that_stored_agents_read():
    env = gym.make(CONSTRUCT, problem=pl.Problem(diamond(), two_devices()), flat=True)
    assert env.reset()[0].shape == env.observation_space.shape == (262,)


def test_each_edge_shows_the_time_of_its_own_tensor():
    problem = heft_example()
    env = gym.make(CONSTRUCT, problem=problem).unwrapped
    seen = env.reset()[0]
    names = [problem.graph.ops[op].name for op in np.argsort(env.node_of)]
    unit = seen["problem"][env.columns["problem"].index("unit_seconds")]
    shown = seen["graph"].edges[:, env.columns["edges"].index("copy_seconds")] * unit
    ends = [(int(names[a]), int(names[b])) for a, b in seen["graph"].edge_links]
    assert dict(zip(ends, shown.tolist(), strict=True)) == pytest.approx(HEFT_EDGES)


def test_columns_have_names_and_carry_the_users_attributes():
    digraph = nx.DiGraph(["ab"])
    nx.set_node_attributes(
        digraph, {"a": {"seconds": MS, "heat": 7}, "b": {"seconds": 3 * MS, "note": "text"}}
    )
    env = gym.make(CONSTRUCT, problem=pl.Problem(pl.Graph.from_networkx(digraph), two_devices())).unwrapped
    seen = env.reset()[0]
    nodes = dict(zip(env.columns["nodes"], seen["graph"].nodes.T.tolist(), strict=True))
    assert (nodes["heat"], nodes["seconds_1"]) == ([7, 0], [0.5, 1.5])
    assert seen["graph"].edges[0, env.columns["edges"].index("cut_seconds")] == 0.5
    options = dict(zip(env.columns["options"], env.step(1)[0]["options"].T.tolist(), strict=True))
    assert options["has_latest_input"] == [0, 1] and options["transfer"][0] > options["transfer"][1] == 0


def test_a_following_sweep_runs_backwards_and_sees_the_last():
    env = gym.make(CONSTRUCT, problem=pl.Problem(diamond(), two_devices())).unwrapped
    with pytest.raises(pl.InputError, match="finished episode"):
        env.reset(options={"follow": True})
    episode(env, choose=lambda seen: int(seen["op"] == 3))
    seen = env.reset(options={"follow": True})[0]
    assert seen["op"] == 3 and seen["options"][:, env.columns["options"].index("was_here")].tolist() == [0, 1]


@every
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda env: pickle.loads(pickle.dumps(env))])
def test_a_copy_made_midway_goes_on_by_itself(name, duplicate):
    env = gym.make(name, problem=pl.Problem(diamond(), two_devices())).unwrapped
    env.reset(seed=0)
    actions = {ONE_SHOT: [[0, 0, 1, 1]], SCHEDULE: [[0, 0], [2, 1], [1, 0], [3, 1]]}.get(name, [0, 0, 1, 1])
    if name != ONE_SHOT:
        env.step(actions.pop(0))
    other = duplicate(env)
    assert data_equivalence(*([one.step(action) for action in actions] for one in (other, env)))


def test_the_mask_keeps_a_memory_limit():
    env = gym.make(CONSTRUCT, problem=pl.Problem(chain(4, weight_bytes=MB), two_devices(memory=2.5 * MB)))
    assert episode(env, choose=lambda seen: 0)[1]["feasible"]


@every
def test_a_measured_reward_is_a_ratio_so_that_drift_cancels(name):
    calls = []

    def slowing_down(plan):
        calls.append(plan)
        return (2 if len(plan.stages) > 1 else 4) * 10 ** ((len(calls) - 1) // 2)

    env = gym.make(name, problem=pl.Problem(diamond(), two_devices()), measure=slowing_down, dense=False)
    for seconds in (2, 20):
        rewards, info = episode(env, choose=placing([0, 0, 1, 1]))
        assert (sum(rewards), info["measured_seconds"]) == (2, seconds)


def test_rewards_from_openvino(tmp_path):
    problem = even_problem(load(shared_constant(), tmp_path), CLUSTERS["openvino"])
    with gym.make(CONSTRUCT, problem=problem, measure=True) as env:
        rewards, info = episode(env, choose=lambda seen: seen["op"] % 2)
    assert info["measured_seconds"] > 0 and sum(rewards) == pytest.approx(info["speedup"])


def test_rewards_from_jax():
    import jax.numpy as jnp

    graph = pl.trace(lambda x: jnp.sin(x) + jnp.cos(x), jnp.ones(8))
    cluster = pl.Cluster([pl.Device(f"d{i}", backend="jax", target=f"cpu:{i}") for i in range(2)])
    with gym.make(ONE_SHOT, problem=even_problem(graph, cluster), measure=True) as env:
        rewards, info = episode(env, choose=lambda seen: np.arange(len(graph)) % 2)
    assert info["measured_seconds"] > 0 and sum(rewards) == pytest.approx(info["speedup"])


def test_a_distribution_keeps_to_its_family_split_size_and_regime():
    drawn = [pl.problems("recurrent", "test", ops=60, regime="sequential", devices=3)[i] for i in range(8)]
    assert all(("nmt/test" in one.graph.name or "rnnlm/test" in one.graph.name) for one in drawn)
    assert all(30 < len(one.graph) < 120 and len(one.cluster) == 3 for one in drawn)
    assert {one.cluster.execution for one in drawn} == {"sequential"}
    with pytest.raises(pl.InputError, match="did you mean 'cnn'"):
        pl.problems("cnnn")


@pytest.mark.parametrize(
    "imports", ["gymnasium as gym, placement as pl", "placement as pl, gymnasium as gym"]
)
def test_either_import_order_registers_them(imports):
    code = f"import {imports}; gym.spec({ONE_SHOT!r}); gym.spec({REFINE!r})"
    subprocess.run([sys.executable, "-W", "error", "-c", code], cwd=ROOT, check=True)


@pytest.mark.parametrize("name", [ONE_SHOT, REFINE])
@pytest.mark.filterwarnings("ignore:.*fork")
def test_environments_in_other_processes_agree_with_a_single_one(name):
    envs = gym.make_vec(name, 2, "async", {"shared_memory": False}, problem=tangled())
    one = gym.make(name, problem=tangled())
    try:
        envs.reset(seed=[4, 5])
        one.reset(seed=5)
        actions = envs.action_space.sample()
        assert envs.step(actions)[1][1] == one.step(actions[1])[1]
    finally:
        envs.close()


@pytest.mark.parametrize("name", [ONE_SHOT, REFINE])
@pytest.mark.parametrize("max_nodes", [1, 4, 1024])
def test_merging_ops_breaks_no_pin_or_group(name, max_nodes):
    env = gym.make(name, problem=tangled(), max_nodes=max_nodes)
    for seed in range(8):
        episode(env, seed)
        devices = env.unwrapped.plan().devices
        assert devices["op3"] == devices["op11"] == "B" and devices["op1"] == devices["op17"]


def test_a_memory_penalty_is_in_seconds_for_each_gigabyte_over():
    problem = pl.Problem(chain(2, weight_bytes=1000 * MB), two_devices(memory=1500 * MB))
    env = gym.make(REFINE, problem=problem, start="single", memory_penalty=2.0)
    rewards, info = episode(env, choose=lambda seen: 0)
    assert (info["excess_bytes"], info["feasible"]) == (500 * MB, False)
    assert sum(rewards) == pytest.approx(2 * MS / (2 * MS + 1))


def test_a_masked_move_changes_nothing():
    problem = pl.Problem(chain(2), two_devices(pins=[pl.Rule(ops=("op1",), devices=("B",))]))
    env = gym.make(REFINE, problem=problem)
    before, _ = env.reset(seed=0)
    assert before["action_mask"].tolist() == env.unwrapped.action_masks().tolist() == [0, 1]
    after = env.step(0)[0]
    assert (after["placement"][0], after["node"], after["visited"].tolist()) == (1, 1, [1, 0])


def test_a_failed_run_is_worse_than_its_prediction():
    env = gym.make(ONE_SHOT, problem=pl.Problem(diamond(), two_devices()), measure=lambda plan: np.inf)
    rewards, info = episode(env, choose=lambda seen: np.zeros(4, int))
    assert not info["feasible"] and sum(rewards) < info["speedup"] / 2


@pytest.mark.parametrize(
    ("name", "action"), [(ONE_SHOT, [0, 1]), (ONE_SHOT, [0, 0, 0, 2]), (ONE_SHOT, [0.5] * 4), (REFINE, -1)]
)
def test_bad_actions_are_refused(name, action):
    env = gym.make(name, problem=pl.Problem(diamond(), two_devices())).unwrapped
    env.reset()
    with pytest.raises(pl.InputError, match="device from 0 to 1"):
        env.step(action)


def test_described_devices_cannot_be_measured():
    with pytest.raises(pl.InputError, match="real devices"):
        gym.make(ONE_SHOT, problem=tangled(), measure=True)
