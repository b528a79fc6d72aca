"""The policy whose network does all the placing."""

import numpy as np
import pytest
import torch
from torch import nn
from torch_geometric.nn import GATv2Conv

import placement as pl
from placement.learn import wiring
from placement.learn.settings import PRESETS
from placement.learn.structure import relatives_of
from tests.builders import MS, graph_of, random_graph, two_devices
from tests.conftest import SAMPLES

METHOD = "structure-aware"
NO_MESSAGES = {"encoder": "none", "rounds": 0}


def towers(count, length, devices):
    """Equal branches on equal devices: only messages can tell a branch which device the others took."""
    names = [[f"t{tower}_{i}" for i in range(length)] for tower in range(count)]
    edges = [edge for own in names for edge in zip(own, [*own[1:], "z"], strict=True)]
    graph = graph_of({name: 5 for own in names for name in own} | {"z": 1}, edges)
    return pl.Problem(
        graph, pl.Cluster([pl.Device(f"d{i}") for i in range(devices)], pl.Link(latency=4 * MS))
    )


def typical(policy, problem):
    return np.median(
        [pl.place(problem, policy, budget=1, seed=i).results["predicted_seconds"] for i in range(7)]
    )


def test_messages_part_equal_branches_on_more_devices_than_it_was_trained_on():
    training, larger, best = [towers(2, 3, 2), towers(3, 3, 3)], towers(5, 4, 5), 25 * MS
    assert typical(pl.train(training, METHOD, updates=150), larger) < 1.2 * best
    assert typical(pl.train(training, METHOD, updates=150, **NO_MESSAGES), larger) > 1.5 * best
    assert typical(pl.train(training, METHOD, updates=1, learning_rate=1e-9), larger) > 1.5 * best


def test_a_stored_policy_places_as_it_did():
    assert typical(pl.load_policy(SAMPLES / "policy-rounds-v3.safetensors"), towers(5, 4, 5)) < 30 * MS


def test_a_sample_has_groups_that_share_a_device_and_a_gradient():
    problem = pl.Problem(random_graph(np.random.default_rng(0), 30), two_devices())
    policy = pl.train([problem], METHOD, updates=2, parse_prior="even")
    drawn = policy.sample(problem, 8)
    for groups, devices in zip(drawn.groups, drawn.devices, strict=True):
        assert len({*zip(groups, devices, strict=True)}) == groups.max() + 1 < 30
    policy.network.zero_grad()
    drawn.log_prob.sum().backward()
    assert all(
        part.grad.any() for part in (policy.network.grouper.edge_score, policy.network.head.direct.weight)
    )
    assert len(pl.place(problem, policy).results["policy"]["confidence"]) == 30


def test_rivals_in_blocks_are_those_of_the_whole_graph_nearby(monkeypatch):
    edges = random_graph(np.random.default_rng(1), 50).arrays.edges
    own = np.random.default_rng(2).random(50)
    whole = wiring._find_rivals(edges, own)[1].reshape(50, 2, 50)
    assert ((whole[:, 1] > 0) == relatives_of(edges, 50)[2]).all()
    monkeypatch.setattr(wiring, "BLOCK", 8)
    rivals = wiring.Rivals(*map(torch.as_tensor, wiring._find_rivals(edges, own)))
    blocked, gap = rivals.total(torch.eye(50)).numpy(), abs(np.subtract.outer(range(50), range(50)))
    assert blocked[:, 0][gap <= 8] == pytest.approx(whole[:, 0][gap <= 8])
    assert rivals.weights.shape == (7, 16, 24) and not blocked[:, 0][gap >= 24].any()


class Attention(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.time, self.conv = nn.Linear(1, width), GATv2Conv(width, width, edge_dim=6)

    def forward(self, x, graph):
        assert graph.allowed.shape == graph.seconds.shape == (len(x), len(graph.devices))
        assert graph.links.shape[:2] == (len(graph.devices),) * 2
        x = x + self.time(graph.seconds.amin(dim=1, keepdim=True))
        return x + self.conv(x, graph.edges, graph.edge_features)


@pytest.mark.parametrize("method", PRESETS)
def test_a_pyg_encoder_sees_the_devices_and_learns_under_every_method(method):
    problem = pl.Problem(random_graph(np.random.default_rng(0), 16), two_devices())
    before, after = (pl.train([problem], method, encoder=Attention, width=8, updates=n) for n in (1, 4))
    assert not torch.equal(before.network.encoder.conv.lin_l.weight, after.network.encoder.conv.lin_l.weight)
    assert after.sample(problem, 2).feasible.all()


@pytest.mark.parametrize("method", ["hsdag-paper", "placeto-paper"])
@pytest.mark.parametrize("length", [8, 60])
def test_the_papers_methods_can_part_two_branches(method, length):
    problem = towers(2, length, 2)
    drawn = pl.train([problem], method, updates=1).sample(problem, 16)
    first, second = (problem.graph.position[f"t{tower}_{length // 2}"] for tower in range(2))
    assert (drawn.devices[:, first] != drawn.devices[:, second]).any()


def test_a_plan_that_fits_is_found_wherever_sweep_finds_one():
    policy = pl.load_policy(SAMPLES / "policy-rounds-v3.safetensors")
    problems = [p for p in pl.problems("all", "test", ops=100, count=300) if p.cluster.devices[0].memory]
    with pytest.warns(UserWarning, match="this plan is sweep's"):
        assert all(pl.simulate(p, pl.place(p, policy, budget=1)).feasible for p in problems)
