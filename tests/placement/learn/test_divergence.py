"""Deep graphs train, and a run that diverges stops with its last good weights."""

import numpy as np
import pytest
import torch

import placement as pl
from placement.learn.encoders import ENCODERS, MessagePassing
from placement.learn.policy_file import read_policy_file
from placement.learn.reinforce import Reinforce
from tests.builders import MS, chain, diamond, two_devices
from tests.conftest import ROOT

FOUR = ROOT / "examples" / "clusters" / "four-gpus.toml"


def diverging_after(monkeypatch, updates, part):
    """From then on, the encoder's output or its gradient is NaN. Its weights stay finite."""
    steps, step, forward = [], Reinforce._step, MessagePassing.forward

    def counted(self, *args):
        step(self, *args)
        steps.append({name: value.clone() for name, value in self.network.state_dict().items()})

    def broken(self, x, graph):
        z = forward(self, x, graph)
        if len(steps) >= updates and part == "gradient":
            z.register_hook(lambda gradient: gradient * torch.nan)
        return z * torch.nan if len(steps) >= updates and part == "output" else z

    monkeypatch.setattr(Reinforce, "_step", counted)
    monkeypatch.setattr(MessagePassing, "forward", broken)
    return steps


def has_weights(policy, weights):
    return all(torch.equal(value, weights[name]) for name, value in policy.network.state_dict().items())


@pytest.mark.parametrize("encoder", ENCODERS)
def test_every_encoder_trains_on_a_deep_graph(tmp_path, encoder):
    problem = pl.Problem(chain(400), two_devices(5))
    pl.train([problem], encoder=encoder, updates=2, passes=1).save(tmp_path / "p")
    assert np.isfinite(pl.load_policy(tmp_path / "p").sample(problem, count=1).embeddings).all()


def test_dagnn_trains_on_inception(cli, data, tmp_path):
    model, settings = (
        data / "pipedream" / "inception_v3.txt",
        ("--set", "encoder=dagnn", "--set", "updates=5"),
    )
    assert cli("train", model, "--cluster", FOUR, *settings, "-o", tmp_path / "p").status == 0
    assert pl.load_policy(tmp_path / "p").training["updates"] == 5


@pytest.mark.parametrize(("part", "updates"), [("output", 9), ("gradient", 9), ("output", 3)])
def test_the_command_stops_and_keeps_the_last_good_weights(cli, tmp_path, monkeypatch, part, updates):
    steps = diverging_after(monkeypatch, 3, part)
    (tmp_path / "p").write_text("an earlier policy")
    words = "--set", f"updates={updates}", "--checkpoint-seconds", 1e-9, "-o", tmp_path / "p"
    outcome = cli("train", "family:towers/train/0/30", "--cluster", FOUR, *words)
    assert (outcome.status, (tmp_path / "p").read_text()) == (1, "an earlier policy")
    assert "diverged after update 3" in outcome.err and "p.checkpoint" in outcome.err
    kept = pl.load_policy(tmp_path / "p.checkpoint")
    assert has_weights(kept, steps[1]) and kept.training["updates"] == 2
    assert read_policy_file(tmp_path / "p.checkpoint").facts["position"]["updates"] == 2


def test_in_python_the_error_has_the_policy(monkeypatch):
    steps = diverging_after(monkeypatch, 2, "output")
    with pytest.raises(pl.PlacementError, match="embeddings are not finite") as caught:
        pl.train([pl.Problem(diamond(), two_devices())], "placeto")
    assert has_weights(caught.value.last_good, steps[0])


def test_a_head_that_gives_nan_is_noticed_and_leaves_no_checkpoint(tmp_path):
    class Head(torch.nn.Linear):
        def __init__(self, width):
            super().__init__(2 * width, 1)

        def forward(self, groups, options, step):
            return super().forward(groups) * options[..., 0] * torch.nan

    with pytest.raises(pl.PlacementError, match="before it took a step: the policy's odds"):
        pl.train([pl.Problem(diamond(), two_devices())], head=Head, checkpoint=tmp_path / "c")
    assert not (tmp_path / "c").exists()


def test_a_learned_method_returns_its_best_plan_so_far(monkeypatch):
    diverging_after(monkeypatch, 2, "output")
    with pytest.warns(UserWarning, match="training diverged"):
        plan = pl.place(pl.Problem(diamond(), two_devices()), "hsdag")
    assert plan.results["predicted_seconds"] == pytest.approx(13 * MS)


def test_weights_that_are_not_finite_replace_no_file(tmp_path):
    policy = pl.train([pl.Problem(diamond(), two_devices())], updates=1)
    policy.save(tmp_path / "p")
    policy.network.norm.bias.data[0] = torch.inf
    with pytest.raises(pl.PlacementError, match=r"'norm\.bias' are not finite"):
        policy.save(tmp_path / "p")
    assert pl.load_policy(tmp_path / "p").training["updates"] == 1
