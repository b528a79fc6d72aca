"""Encoders, groupers, heads and credit, each on its own."""

import itertools
import runpy

import gymnasium as gym
import networkx as nx
import numpy as np
import pytest
import torch

import placement as pl
from placement.envs.gym.scoring import Scorer
from placement.envs.threads import one_thread
from placement.graphs.features import FEATURES
from placement.learn import credit
from placement.learn.choices import Choices
from placement.learn.encoders import ENCODERS
from placement.learn.groupers import GROUPERS
from placement.learn.grouping import group
from placement.learn.heads import HEADS
from placement.learn.instance import COST_COLUMNS, Instance
from placement.learn.learner import Learner
from placement.learn.network import Network
from placement.learn.settings import find_settings
from placement.learn.structure import Structure
from tests.builders import MB, MS, chain, diamond, graph_of, random_graph, two_devices
from tests.conftest import ROOT

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def single_threaded():
    with one_thread():
        yield


def set_up(problem, method="hsdag", **changes):
    settings = find_settings(method, changes)
    return Learner(Network(settings)), Instance(problem, settings, CPU), np.random.default_rng(0)


def tangled():
    rules = {
        "pins": [pl.Rule(ops=("op3", "op9"), devices=("B",))],
        "together": [pl.Rule(ops=("op1", "op12"))],
    }
    return pl.Problem(random_graph(np.random.default_rng(0), 16), two_devices(**rules))


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        *((method, {}) for method in ("hsdag", "hsdag-paper", "placeto", "placeto-paper", "rnn")),
        *(("hsdag", {"encoder": name}) for name in ("message", "position", "dagnn")),
    ],
)
def test_every_weight_gets_gradient(method, changes):
    learner, instance, rng = set_up(tangled(), method, **changes)
    learner.update(instance, Scorer(instance.problem), rng, progress=0)
    gradients = {name: weights.grad for name, weights in learner.network.named_parameters()}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.any()] == []
    end = COST_COLUMNS
    for name in learner.settings.features:
        start, end = end, end + FEATURES[name][0]
        assert gradients["embed.0.weight"][:, start:end].any(), name


def test_the_groups_learn_to_part_parallel_branches():
    times = dict.fromkeys("bcdefg", 5) | {"a": 1, "z": 1}
    problem = pl.Problem(graph_of(times, ["ab", "bc", "cd", "dz", "ae", "ef", "fg", "gz"]), two_devices(2))
    learner, instance, rng = set_up(problem, head="mlp")
    node = dict(zip(problem.graph.position, instance.nodes.coarse.node_of, strict=True))

    def share_together(one, other):
        leader = learner.network(instance, 500, rng).leader
        return np.mean(leader[:, node[one]] == leader[:, node[other]])

    assert share_together("b", "e") > 0.2
    for step in range(80):
        learner.update(instance, Scorer(problem), rng, progress=step / 80)
    assert share_together("b", "e") < 0.05
    assert len({len(set(row)) for row in learner.network(instance, 100, rng).leader}) > 1


def test_the_papers_groups_change_with_training():
    learner, instance, rng = set_up(
        pl.Problem(random_graph(np.random.default_rng(1), 60), two_devices()), "hsdag-paper"
    )
    before = learner.network(instance, 2, rng).leader[0]
    for _ in range(15):
        learner.update(instance, Scorer(instance.problem), rng, progress=0)
    assert (learner.network(instance, 2, rng).leader[0] != before).any()


def test_groups_are_components_and_pool_their_members():
    _, instance, rng = set_up(tangled())
    count = instance.nodes.count
    partner = np.where(rng.random((30, count)) < 0.4, rng.integers(count, size=(30, count)), np.arange(count))
    z = torch.arange(3.0 * count).view(count, 3) ** 2
    grouping = group(instance, np.vstack([partner, partner]), z)
    assert grouping.row.max() < len(grouping.row) / 2
    for links, leader, rows in zip(partner, grouping.leader, grouping.spread(grouping.row), strict=False):
        for members in nx.connected_components(
            nx.Graph([*enumerate(links), *enumerate(instance.nodes.follows)])
        ):
            members = sorted(members)
            assert (leader[members] == members[0]).all()
            assert torch.allclose(grouping.pooled[rows[members[0]]], z[members].mean(dim=0))
            assert grouping.seconds[rows[members[0]]] == pytest.approx(instance.nodes.seconds[members].sum(0))


@pytest.mark.parametrize(("grouper", "head"), list(itertools.product(GROUPERS, HEADS)))
def test_any_grouper_and_head_keep_pins_and_groups(grouper, head):
    learner, instance, rng = set_up(tangled(), grouper=grouper, head=head, max_nodes=16, samples=8, width=8)
    assert learner.update(instance, Scorer(instance.problem), rng, progress=0).feasible_share == 1
    samples = learner.network(instance, 20, rng)
    assert instance.nodes.allowed[np.arange(instance.nodes.count), samples.placed].all()
    assert (samples.placed == np.take_along_axis(samples.placed, samples.leader, axis=1)).all()


@pytest.mark.parametrize("head", HEADS)
def test_draws_follow_the_probabilities_that_get_the_gradient(head):
    learner, instance, rng = set_up(tangled(), grouper="none", head=head, max_nodes=16, width=8)
    with torch.no_grad():
        for weights in learner.network.head.parameters():
            weights *= 2
        made = learner.network(instance, 400, rng).choices[-1]
    odds = made.log_probs.exp().numpy()[made.row]
    assert np.mean(made.option == odds.argmax(axis=1)) == pytest.approx(odds.max(axis=1).mean(), abs=0.02)


@pytest.mark.parametrize(
    ("name", "reaches_far"),
    [("gcn", False), ("message", False), ("pooled", True), ("position", True), ("dagnn", True)],
)
def test_encoders_see_both_ways_and_treat_a_batch_as_separate_graphs(name, reaches_far):
    torch.manual_seed(0)
    graph = Structure(np.stack([np.arange(12), np.arange(1, 13)]), 13, CPU)
    encoder, x = ENCODERS[name](16, 2), torch.randn(2, 13, 16, requires_grad=True)
    out = encoder(x, graph)
    assert torch.allclose(out[1], encoder(x[1], graph), atol=1e-5)
    reached = torch.autograd.grad(out[0, 6].sum(), x)[0].abs().sum(dim=2) > 0
    assert reached[0, 5] and reached[0, 7] and not reached[1].any()
    assert bool(reached[0, :4].any()) == bool(reached[0, 9:].any()) == reaches_far


def test_pooled_attributes_tell_ancestors_descendants_and_parallel_nodes_apart():
    averages, _ = Structure(diamond().arrays.edges, 4, CPU).relatives
    assert [np.flatnonzero(average[1]).tolist() for average in averages] == [[0], [3], [2]]


def test_the_loss_has_the_gradient_of_reinforce_with_an_entropy_bonus():
    logits = torch.tensor([[0.1, 0.5, -1.0], [2.0, 0.0, 0.3]], requires_grad=True)
    log_probs = logits.log_softmax(dim=1)
    row, option, advantages = np.array([0, 1, 1]), np.array([2, 0, 0]), np.array([1.5, -2.0, 0.25])
    loss, entropy = Choices(log_probs, row, option, np.arange(3)).loss(advantages, 0.3)
    plain_entropy = -(log_probs.exp() * log_probs)[row].sum()
    plain = -(log_probs[row, option] * torch.tensor(advantages)).sum() - 0.3 * plain_entropy
    ours, theirs = (torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (loss, plain))
    assert torch.allclose(ours, theirs, atol=1e-6) and entropy == pytest.approx(plain_entropy.item())


def test_a_choice_answers_only_for_delays_near_it():
    _, instance, _ = set_up(pl.Problem(chain(120), two_devices(5)))
    placed = np.zeros((2, 120), np.int32)
    placed[1, 60:] = 1
    whole, cut = credit.stretch_seconds(instance, Scorer(instance.problem)(placed))
    assert (cut - whole)[[0, 27, 50, 60, 76, 119]] == pytest.approx(np.array([0, 0, 5, 5, 0, 0]) * MS)


def test_the_batched_episodes_earn_the_rewards_of_the_refine_environment():
    problem = pl.Problem(random_graph(np.random.default_rng(2), 20), two_devices(memory=40 * MB))
    learner, instance, rng = set_up(problem, "placeto-paper")
    samples = learner.network(instance, 3, rng)
    samples = samples._replace(start=np.tile(instance.nodes.home, (3, 1)))
    before, _ = learner.costs_before_moves(instance, samples, Scorer(problem), np.inf)
    env = gym.make("placement/Refine-v0", problem=problem, coarsening="colocation", start="single")
    for placed, costs in zip(samples.placed, before, strict=True):
        env.reset()
        rewards = [env.step(device)[1] for device in placed]
        assert any(rewards) and rewards[:-1] == pytest.approx(-np.diff(costs))


def test_the_example_of_a_custom_encoder(monkeypatch, capsys, tmp_path):
    monkeypatch.chdir(ROOT)
    example = runpy.run_path("examples/custom_encoder.py", run_name="__main__")
    single, learned = (float(line.split()[-3]) for line in capsys.readouterr().out.splitlines())
    assert learned < 0.95 * single

    example["policy"].save(path := tmp_path / "policy.safetensors")
    with pytest.raises(pl.InputError, match="encoder="):
        pl.load_policy(path)
    loaded = pl.load_policy(path, encoder=example["TwoWaySage"])
    assert pl.place(example["problem"], loaded) == pl.place(example["problem"], example["policy"])
