from pathlib import Path

import gymnasium as gym
import pytest

import placement as pl
from tests.builders import CLUSTER_TEXT, diamond, two_devices, write_task_graphs


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_task_graphs("mine", 8)


def names(*args, **options):
    return [problem.graph.name for problem in pl.problems(*args, **options)]


def test_a_folder_has_a_problem_for_each_model_and_passes_over_other_files():
    Path("mine/deep").mkdir()
    pl.Problem(diamond(), two_devices(), objective="throughput").save("mine/deep/saved.json")
    others = {
        "README.md": "# Mine -- all",
        "plan.json": '{"stages": []}',
        ".x.dot": "",
        "a.png": "\0\1",
        "log": "",
    }
    for name, text in others.items():
        Path("mine", name).write_text(text)
    saved, *drawn = pl.problems(Path("mine"))
    assert [problem.graph.name for problem in drawn] == [f"g{i}" for i in range(8)]
    assert (saved.cluster.names, saved.objective) == (("A", "B"), "throughput")
    assert len({problem.cluster for problem in drawn}) == 8
    assert {problem.cluster for problem in pl.problems("mine", cluster=two_devices())} == {two_devices()}


def test_splits_share_no_model():
    train, valid, test = (names("mine", split) for split in ("train", "valid", "test"))
    assert (len(train), len(valid), len(test)) == (5, 1, 2)
    assert sorted(train + valid + test) == names("mine")
    write_task_graphs("parted/train", 3)
    write_task_graphs("parted/test", 2)
    assert (len(names("parted")), len(names("parted", "test"))) == (3, 2)
    with pytest.raises(pl.InputError, match="parted: has no model for the split 'valid'"):
        pl.problems("parted", "valid")


def test_a_folder_mixes_with_generated_families_in_an_environment():
    mixed = pl.problems(["mine", "cnn"], ops=20, count=4)
    assert [problem.graph.source.format == "dot" for problem in mixed] == [True, False] * 2
    env = gym.make("placement/OneShot-v1", problem=pl.problems("mine", regime="sequential"))
    env.reset(seed=0)
    assert env.unwrapped.problem.cluster.execution == "sequential"
    assert env.step(env.action_space.sample())[1] > 0


def test_a_changed_time_changes_the_name_that_a_checkpoint_holds():
    before = pl.problems("mine").name
    Path("mine/g0.dot").write_text(Path("mine/g0.dot").read_text().replace("a [Weight=1", "a [Weight=2"))
    assert pl.problems("mine").name != before


@pytest.mark.parametrize(
    ("name", "text"), [("z.dot", "digraph { a -> }"), ("z.gv", "hello"), ("z.json", '{"no')]
)
def test_a_damaged_model_is_not_passed_over(name, text):
    Path("mine", name).write_text(text)
    with pytest.raises(pl.InputError, match=f"^mine.{name}: "):
        pl.problems("mine")


def test_commands_take_folders(cli):
    Path("lab.toml").write_text(CLUSTER_TEXT)
    Path("empty").mkdir()
    on_lab = "--cluster", "lab.toml", "--json"
    compared = cli("compare", "mine", "--methods", "heft", "--seeds", 1, *on_lab).json
    assert [row["model"] for row in compared["summary"]] == names("mine")
    trained = cli("train", "mine", "--set", "updates=1", "-o", "policy", *on_lab).json
    assert trained["graphs"] == names("mine")
    assert "empty: the folder holds no model" in cli("compare", "empty").err
    assert "is an input" in cli("compare", "mine", "--csv", "mine/g0.dot").err
