"""What a researcher does with environments and policies."""

import runpy

import gymnasium as gym
import networkx as nx
import numpy as np
import pytest
import torch
from torch import nn

import placement as pl
from placement.envs.gym.construct.env import ConstructVectorEnv
from placement.learn.choices import Sampler
from placement.learn.heads.common import KEEP_ALL
from placement.learn.instance import Instance
from placement.learn.reinforce import play
from placement.learn.settings import PRESETS
from tests.builders import MS, diamond, random_problem, two_devices
from tests.conftest import ROOT


def unequal():
    """4 ms on A, and 12 ms on B."""
    costs = np.tile([MS, 3 * MS], (4, 1))
    return pl.Problem(diamond(), two_devices(0.1, execution="sequential"), costs=costs)


def weights_of(policy):
    return torch.cat([weights.ravel() for weights in policy.network.parameters()])


@pytest.mark.parametrize("method", PRESETS)
@pytest.mark.parametrize(("sign", "seconds"), [(1, 4 * MS), (-1, 12 * MS)])
def test_a_wrapper_that_turns_the_rewards_sign_teaches_each_policy_to_be_slow(method, sign, seconds):
    envs = gym.make_vec(
        PRESETS[method].environment, 16, problem=unequal(), reward="linear", coarsening="none"
    )
    wrapped = gym.wrappers.vector.TransformReward(envs, lambda rewards: sign * rewards)
    policy = pl.train(wrapped, method, updates=40)
    assert np.median(policy.sample(unequal()).seconds) == pytest.approx(seconds, rel=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_the_compiled_rollout_equals_stepping(seed):
    problem = random_problem(np.random.default_rng(seed), 25, 3, limits=seed % 2)
    envs = gym.make_vec("placement/Construct-v0", 4, problem=problem)
    wrapped = gym.wrappers.vector.TransformReward(envs, lambda rewards: rewards)
    network = pl.load_policy("pretrained").network

    def sweeps(source):
        sampler = Sampler(np.random.default_rng(seed), heat=4.0)
        for options in ({"opening": int(seed)}, {"follow": 1}):
            observation, _ = source.reset(seed=0, options=options)
            encoding = network(Instance(observation, envs.columns, network.settings, network.device))
            rollout = play(network, encoding, source, observation, sampler, KEEP_ALL)
            log_prob = rollout.choices[-1].log_prob(4, encoding.instance.count).detach().numpy()
            yield from (rollout.rewards, rollout.actor.step_of, rollout.info["predicted_seconds"], log_prob)

    for compiled, stepped in zip(list(sweeps(envs)), sweeps(wrapped), strict=True):
        assert compiled.any() and compiled == pytest.approx(stepped, rel=1e-4, abs=1e-6)


def test_the_default_training_takes_its_rewards_from_step(monkeypatch):
    step = ConstructVectorEnv.step

    def turned(envs, actions):
        observation, rewards, *rest = step(envs, actions)
        return observation, -rewards, *rest

    with monkeypatch.context() as patch:
        patch.setattr(ConstructVectorEnv, "step", turned)
        policy = pl.train([unequal()], reward="linear", samples=16, updates=40)
    assert np.median(policy.sample(unequal()).seconds) == pytest.approx(12 * MS, rel=0.05)


def test_a_player_is_refused_once_an_episode_has_moved():
    envs, network = (
        gym.make_vec("placement/Construct-v0", 2, problem=unequal()),
        pl.load_policy("pretrained").network,
    )
    observation, _ = envs.reset(seed=0)
    encoding = network(Instance(observation, envs.columns, network.settings, network.device))
    envs.step(np.zeros(2, int))
    with pytest.raises(pl.PlacementError, match="have just begun"):
        play(network, encoding, envs, observation, Sampler(np.random.default_rng(0)))


@pytest.mark.parametrize("method", ["hsdag", "placeto", "rnn"])
def test_training_stops_at_its_budget_even_within_a_batch(method):
    assert pl.train([unequal()], method, budget=61).training["evaluations"] == 61


def test_a_policy_with_no_limit_adds_its_default_effort_to_what_was_spent():
    budget, policy = pl.Budget(unequal()), pl.load_policy("pretrained")
    for spent in (16, 32):
        policy(budget.problem, budget)
        assert (budget.spent, budget.evaluations) == (spent, None)


@pytest.mark.parametrize("method", ["hsdag", "placeto", "rnn"])
def test_wrapped_single_environments_train_over_a_distribution(method):
    steps = []
    envs = gym.make_vec(
        PRESETS[method].environment,
        3,
        "sync",
        wrappers=[
            lambda env: gym.wrappers.TransformReward(env, lambda reward: steps.append(reward) or reward)
        ],
        problem=pl.problems("cnn", ops=25),
        max_nodes=20,
    )
    policy = pl.train(envs, method, updates=2, validation=pl.problems("cnn", "valid", ops=25, count=2))
    assert policy.training["evaluations"] >= 2 * 3
    assert steps and policy.training["updates"] == 2 and policy.training["validation_over_unsplit"] > 0


def test_environments_that_do_not_suit_are_named():
    with pytest.raises(pl.InputError, match="learns in placement/Refine-v1"):
        pl.train(gym.make_vec("placement/OneShot-v1", 2), "placeto")
    makers = [
        lambda p=p: gym.make("placement/Construct-v0", problem=p)
        for p in (unequal(), pl.Problem(diamond(), two_devices()))
    ]
    with pytest.raises(pl.InputError, match="same problem"):
        pl.train(gym.vector.SyncVectorEnv(makers))


def test_samples_show_groups_probabilities_and_embeddings():
    cluster = pl.Cluster([pl.Device(name) for name in "ABC"], pl.Link(bandwidth=4e9))  # cuts are dear
    problem = pl.Problem(pl.load_graph("family:inception/test/0/60"), cluster)
    policy = pl.load_policy("pretrained")
    drawn, ops = policy.sample(problem, count=8, seed=0), len(problem.graph)
    assert drawn.devices.shape == drawn.groups.shape == (8, ops) and len(drawn.embeddings) == ops
    assert pl.evaluate(problem, drawn.devices, drawn.orders).seconds == pytest.approx(drawn.seconds)
    assert drawn.probabilities.sum(axis=2) == pytest.approx(1, abs=1e-5)
    for groups, devices in zip(drawn.groups, drawn.devices, strict=True):
        assert len(set(zip(groups, devices, strict=True))) == groups.max() + 1
    assert drawn.groups.max() + 1 < ops and (policy.sample(problem, 8, 0).devices == drawn.devices).all()
    drawn.log_prob.sum().backward()
    for part in (policy.network.encoder, policy.network.grouper, policy.network.head):
        assert any(weights.grad.any() for weights in part.parameters())


def test_a_plan_says_how_the_policy_grouped_and_how_sure_it_was():
    plan = pl.place(pl.Problem(diamond(), two_devices()), "hsdag", budget=64)
    shown = plan.results["policy"]
    assert shown["groups"][1] != shown["groups"][2] and all(0 < odds <= 1 for odds in shown["confidence"])


def test_fine_tuning_starts_from_a_copy():
    start = pl.load_policy("pretrained")
    before, tuned = weights_of(start).clone(), pl.train([unequal()], start=start, updates=2)
    assert torch.equal(before, weights_of(start)) and 0 < (weights_of(tuned) - before).abs().max() < 0.02
    with pytest.raises(pl.InputError, match="'width' would change"):
        pl.train([unequal()], start=start, width=8)


def test_the_placement_that_placeto_starts_from_can_be_set():
    assert pl.train([unequal()], "placeto", start="random", updates=1).network.settings.start == "random"
    with pytest.raises(pl.InputError, match="start must be a policy"):
        pl.train([unequal()], "placeto", start="pretrained")


class HotEncoder(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.heat = nn.Linear(1, width)

    def forward(self, x, graph):
        return self.heat(graph.attributes["heat"][:, None])


class CheapEdges(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.bias = nn.Parameter(torch.tensor(-3.0))

    def forward(self, z, graph):
        return self.bias + graph.edge_features[:, 0]


class LinearHead(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.weights = nn.Linear(2 * width, 2)

    def forward(self, groups, options, step):
        return self.weights(groups)


def is_hot(graph):
    return [op.attributes["heat"] for op in graph.ops]


@pytest.mark.parametrize(
    "own",
    [
        {"encoder": HotEncoder, "grouper": CheapEdges, "head": LinearHead},
        {"features": [is_hot], "encoder": "none", "head": LinearHead},
        {"features": [], "attributes": ["heat"], "encoder": "none", "head": LinearHead},
    ],
)
def test_a_users_parts_learn_what_only_a_node_attribute_shows(own, tmp_path):
    digraph = nx.DiGraph()
    digraph.add_nodes_from((f"op{i}", {"seconds": MS, "heat": i % 3 == 0}) for i in range(9))
    problem, hot = pl.Problem(pl.Graph.from_networkx(digraph), two_devices()), np.arange(9) % 3 == 0

    def timer(plan):
        return 1 + sum((plan.devices[f"op{i}"] == "B") != hot[i] for i in range(9))

    envs = {"measure": timer, "credit": "final", "passes": 1, "learning_rate": 0.03, "updates": 40}
    pl.train(problem, **own, **envs).save(path := tmp_path / "own")
    with pytest.raises(pl.InputError, match="pass its class"):
        pl.load_policy(path)
    parts = {key: value for key, value in own.items() if key == "features" or callable(value)}
    assert np.mean(pl.load_policy(path, **parts).sample(problem).devices == hot) > 0.9


@pytest.fixture
def example(monkeypatch):
    monkeypatch.chdir(ROOT)
    return lambda name, **options: runpy.run_path(f"examples/{name}.py", **options)


def test_the_example_of_a_custom_encoder(example, capsys):
    example("custom_encoder", run_name="__main__")
    single, learned = (float(line.split()[-3]) for line in capsys.readouterr().out.splitlines())
    assert learned < 0.95 * single


def test_the_example_of_a_pyg_agent(example):
    before, after = example("pyg_agent")["main"](30)
    assert after > 1.15 * before


def test_the_example_of_ppo(example):
    seconds = example("sb3_ppo")["main"](1024)
    assert seconds["ppo"] < seconds["single"]
