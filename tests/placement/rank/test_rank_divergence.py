"""A ranker's training that diverges stops with its last good weights."""

import numpy as np
import pytest
import torch

import placement as pl
from placement.rank.optimiser import Optimiser
from tests.placement.rank.toys import layout_graph, write


@pytest.mark.parametrize("model", ["default", "pruned", "table"])
@pytest.mark.parametrize("part", ["loss", "gradient"])
def test_the_command_stops_and_keeps_the_last_good_weights(cli, tmp_path, monkeypatch, model, part):
    step, seen = Optimiser.step, []

    def breaks_at_five(self, loss):
        seen.append(self._parameters[-1].detach().clone())
        if self.done == 4 and part == "gradient":
            loss.register_hook(lambda gradient: gradient * torch.nan)
        step(self, loss * torch.nan if self.done == 4 and part == "loss" else loss)

    monkeypatch.setattr(Optimiser, "step", breaks_at_five)
    write(tmp_path / "g.npz", graph := layout_graph())
    (tmp_path / "r").write_text("an earlier ranker")
    outcome = cli("rank", "train", tmp_path / "g.npz", "-o", tmp_path / "r", "--model", model, "--steps", 20)
    assert (outcome.status, (tmp_path / "r").read_text()) == (1, "an earlier ranker")
    assert "diverged at step 5" in outcome.err and "r.checkpoint" in outcome.err
    kept = pl.load_ranker(tmp_path / "r.checkpoint")
    *_, last = (kept.table or kept.weighted_changes or kept.network).parameters()
    assert torch.equal(last, seen[3])
    assert np.ptp(kept.score(graph)) > 0


def test_weights_that_are_not_finite_are_not_saved(tmp_path):
    ranker = pl.train_ranker(layout_graph(), model="table", steps=1)
    ranker.table.hidden.data[0, 0, 0] = torch.nan
    with pytest.raises(pl.PlacementError, match=r"'table\.hidden' are not finite"):
        ranker.save(tmp_path / "r")
    assert not (tmp_path / "r").exists()
