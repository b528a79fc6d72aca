"""Encoders, groupers, heads and credit, each on its own."""

import itertools

import networkx as nx
import numpy as np
import pytest
import torch

import placement as pl
from placement.envs.gym.observation import COST_COLUMNS
from placement.envs.hardware.threads import one_thread
from placement.graphs.features import FEATURES
from placement.learn.choices import Choices
from placement.learn.encoders import ENCODERS
from placement.learn.environments import make_envs
from placement.learn.groupers import GROUPERS
from placement.learn.grouping import group
from placement.learn.heads import HEADS
from placement.learn.instance import Instance
from placement.learn.network import PolicyNetwork
from placement.learn.reinforce import Reinforce, policy_loss, returns_of
from placement.learn.settings import find_settings
from placement.learn.structure import EDGE_FEATURES, Structure
from tests.builders import diamond, graph_of, random_graph, two_devices

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def single_threaded():
    with one_thread():
        yield


def instance_of(problem, **changes):
    settings = find_settings("hsdag", changes)
    envs = make_envs(settings, problem, 2)
    return Instance(envs.reset(seed=0)[0], envs.columns, settings, CPU)


def structure_of(edges, count):
    structure = Structure(edges, count, np.ones((edges.shape[1], EDGE_FEATURES)), {}, 0, CPU)
    structure.edge_features.requires_grad_()
    return structure


def tangled():
    rules = {
        "pins": [pl.Rule(ops=("op3", "op9"), devices=("B",))],
        "together": [pl.Rule(ops=("op1", "op12"))],
    }
    return pl.Problem(random_graph(np.random.default_rng(0), 16), two_devices(**rules))


def test_groups_are_components_and_pool_their_members():
    instance, rng = instance_of(tangled()), np.random.default_rng(0)
    count = instance.count
    partner = np.where(rng.random((30, count)) < 0.4, rng.integers(count, size=(30, count)), np.arange(count))
    z = torch.arange(3.0 * count).view(count, 3) ** 2
    grouping = group(instance, np.vstack([partner, partner]), z)
    assert grouping.row.max() < len(grouping.row) / 2
    for links, leader, rows in zip(partner, grouping.leader, grouping.spread(grouping.row), strict=False):
        for members in nx.connected_components(nx.Graph([*enumerate(links), *enumerate(instance.follows)])):
            members = sorted(members)
            assert (leader[members] == members[0]).all()
            assert torch.allclose(grouping.pooled[rows[members[0]]], z[members].mean(dim=0))
            assert grouping.seconds[rows[members[0]]] == pytest.approx(instance.seconds[members].sum(0))


@pytest.mark.parametrize(
    ("name", "reaches_far"),
    [("gcn", False), ("message", False), ("pooled", True), ("position", True), ("dagnn", True)],
)
def test_encoders_see_both_ways_and_treat_a_batch_as_separate_graphs(name, reaches_far):
    torch.manual_seed(0)
    graph = structure_of(np.stack([np.arange(12), np.arange(1, 13)]), 13)
    encoder, x = ENCODERS[name](16, 2), torch.randn(2, 13, 16, requires_grad=True)
    out = encoder(x, graph)
    assert torch.allclose(out[1], encoder(x[1], graph), atol=1e-5)
    reached = torch.autograd.grad(out[0, 6].sum(), x)[0].abs().sum(dim=2) > 0
    assert reached[0, 5] and reached[0, 7] and not reached[1].any()
    assert torch.autograd.grad(encoder(x, graph).sum(), graph.edge_features)[0].any()
    assert bool(reached[0, :4].any()) == bool(reached[0, 9:].any()) == reaches_far


def test_pooled_attributes_tell_ancestors_descendants_and_parallel_nodes_apart():
    averages = structure_of(diamond().arrays.edges, 4).relatives
    assert [np.flatnonzero(average[1]).tolist() for average in averages] == [[0], [3], [2]]


def test_the_loss_has_the_gradient_of_reinforce_with_an_entropy_bonus():
    logits = torch.tensor([[0.1, 0.5, -1.0], [2.0, 0.0, 0.3]], requires_grad=True)
    log_probs = logits.log_softmax(dim=1)
    row, option, advantages = np.array([0, 1, 1]), np.array([2, 0, 0]), np.array([1.5, -2.0, 0.25])
    choices = Choices(log_probs, row, option, np.arange(3))
    loss, entropy = policy_loss(choices, advantages, 0.3), choices.entropy
    plain_entropy = -(log_probs.exp() * log_probs)[row].sum()
    plain = -(log_probs[row, option] * torch.tensor(advantages)).sum() - 0.3 * plain_entropy
    ours, theirs = (torch.autograd.grad(value, logits, retain_graph=True)[0] for value in (loss, plain))
    assert torch.allclose(ours, theirs, atol=1e-6) and entropy == pytest.approx(plain_entropy.item())


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        *(
            (method, {"edge_features": True})
            for method in ("structure-aware", "hsdag", "hsdag-paper", "placeto", "placeto-paper", "rnn")
        ),
        *(("hsdag", {"encoder": name}) for name in ("message", "gcn", "dagnn")),
    ],
)
def test_every_weight_gets_gradient(method, changes):
    network = PolicyNetwork(find_settings(method, changes))
    envs = make_envs(network.settings, tangled(), 16)
    learner = Reinforce(network, envs, envs.columns)
    for seed in range(2):  # a last layer that starts at zero passes nothing back at first
        learner.update(np.random.default_rng(seed), 0, {})
    gradients = {name: weights.grad for name, weights in network.named_parameters()}
    assert [name for name, gradient in gradients.items() if gradient is None or not gradient.any()] == []
    end = len(COST_COLUMNS)
    for name in network.settings.features:
        start, end = end, end + FEATURES[name][0]
        assert gradients["embed.0.weight"][:, start:end].any(), name


def test_the_groups_learn_to_part_parallel_branches():
    times = dict.fromkeys("bcdefg", 5) | {"a": 1, "z": 1}
    problem = pl.Problem(graph_of(times, ["ab", "bc", "cd", "dz", "ae", "ef", "fg", "gz"]), two_devices(2))

    def share_together(updates):
        groups = pl.train(problem, parse_prior="even", updates=updates, passes=1).sample(problem, 300).groups
        return np.mean(groups[:, problem.graph.position["b"]] == groups[:, problem.graph.position["e"]])

    assert share_together(1) > 0.2 and share_together(150) < 0.05


def test_the_papers_groups_change_with_training():
    problem = pl.Problem(random_graph(np.random.default_rng(1), 60), two_devices())
    before, after = (pl.train(problem, "hsdag-paper", updates=n).sample(problem, 64).groups for n in (1, 15))
    assert len(np.unique(np.hstack([before.T, after.T]), axis=0)) > len(np.unique(before.T, axis=0))


@pytest.mark.parametrize(("grouper", "head"), list(itertools.product(GROUPERS, HEADS)))
def test_any_grouper_and_head_keep_pins_and_groups(grouper, head):
    policy = pl.train(tangled(), grouper=grouper, head=head, max_nodes=12, width=8, updates=1, passes=1)
    assert policy.sample(tangled(), 20).feasible.all()


@pytest.mark.parametrize("head", HEADS)
def test_draws_follow_the_probabilities_that_get_the_gradient(head):
    problem = pl.Problem(random_graph(np.random.default_rng(0), 16), two_devices())
    drawn = pl.train(problem, grouper="none", head=head, width=8, updates=3, passes=1).sample(problem, 300)
    odds = drawn.probabilities
    assert np.mean(drawn.devices == odds.argmax(axis=2)) == pytest.approx(odds.max(axis=2).mean(), abs=0.02)
    chosen = np.take_along_axis(odds, drawn.devices[..., None], axis=2)
    assert drawn.log_prob.detach().numpy() == pytest.approx(np.log(chosen).sum(axis=(1, 2)), abs=1e-3)


def test_a_choice_answers_for_near_rewards_unless_choices_are_few():
    rewards, settings = np.eye(200)[[150]], find_settings("hsdag", {"discount": 0.5})
    assert returns_of(rewards, settings, 1e9, False)[0, [0, 149, 150, 151]] == pytest.approx(
        [0, 0.5, 1, 0], abs=1e-6
    )
    assert returns_of(rewards, settings, 0.5, False)[0, [0, 149, 151]].tolist() == [1, 1, 0]


def test_an_anchor_is_the_closest_member_of_its_set():
    graph = random_graph(np.random.default_rng(3), 40)
    anchors = structure_of(graph.arrays.edges, 40).anchors
    hops = dict(
        nx.all_pairs_shortest_path_length(
            nx.DiGraph([*graph.arrays.edges.T.tolist(), *zip(range(40), range(40), strict=True)])
        )
    )
    for column in range(anchors.closest.shape[1] // 2):
        nearness = anchors.nearness[:, column, 0].numpy()
        members = np.flatnonzero(nearness == 1)
        least = [min(hops[member].get(node, np.inf) for member in members) for node in range(40)]
        assert len(members) and nearness == pytest.approx(1 / (np.array(least) + 1))
