import json
from dataclasses import replace

import pytest

import placement as pl
from placement.envs.problem.plan import Fallback
from tests.conftest import SAMPLES

STAGES = [{"device": "A", "ops": ["a"]}]


def load(folder, **keys):
    (folder / "plan.json").write_text(json.dumps({"version": 1, "stages": STAGES} | keys))
    return pl.load_plan(folder / "plan.json")


def test_a_stored_plan_with_ranges_opens_and_saves_as_it_was(tmp_path):
    plan = pl.load_plan(SAMPLES / "plan-v2.json")
    assert plan.shapes == {"batch": (1, 6), "width": 8}
    assert plan.fallbacks == (Fallback("A", {"batch": (1, 1)}), Fallback("B", work=(0, 2)))
    assert plan.rewrites == ({"kind": "shards", "dim": "batch", "shares": [1, 1]},)
    plan.save(tmp_path / "again.json")
    assert (tmp_path / "again.json").read_text() == (SAMPLES / "plan-v2.json").read_text()


def test_a_plan_that_needs_nothing_new_is_saved_as_version_1(tmp_path):
    replace(load(tmp_path), shapes={"seq": 8}).save(tmp_path / "plan.json")
    assert json.loads((tmp_path / "plan.json").read_text())["version"] == 1


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"objectiv": "throughput"}, "unknown key 'objectiv'; did you mean 'objective'"),
        ({"Shapes": {}}, "did you mean 'shapes'"),
        ({"stages": [STAGES[0] | {"op": ["b"]}]}, "did you mean 'ops'"),
        ({"shapes": {"seq": [9, 2]}}, "runs backwards"),
        ({"shapes": {"seq": "8:256"}}, "whole number"),
        ({"fallbacks": [{"device": "A"}]}, "fallback 1 needs"),
    ],
)
def test_a_wrong_key_or_size_is_named(tmp_path, keys, cause):
    with pytest.raises(pl.InputError, match=f"plan.json: .*{cause}"):
        load(tmp_path, **keys)


def test_a_key_like_no_other_is_ignored_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="'comment'"):
        assert load(tmp_path, comment="mine") == load(tmp_path)
