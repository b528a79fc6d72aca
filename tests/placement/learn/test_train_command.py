"""`placement train`, its checkpoints and curves, and policy files."""

import json
import pickle
import signal
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch

import placement as pl
from placement.graphs.support import progress
from placement.learn.policy_file import FORMAT, read_policy_file
from tests.conftest import ROOT

CLUSTERS = ROOT / "examples" / "clusters"
MODEL = "family:towers/train/0/30"
ON_FOUR = ("--cluster", CLUSTERS / "four-gpus.toml")
SAMPLE = ROOT / "tests" / "samples" / "policy-v1.safetensors"


def command(folder, *more):
    folder.mkdir(exist_ok=True)
    inputs = MODEL, "family:nmt/train/0/30", *ON_FOUR, "--cluster", CLUSTERS / "mixed.toml"
    return "train", *inputs, "--set", "updates=12", "-o", folder / "p", "--curves", folder / "curves", *more


def curve(folder):
    rows = map(json.loads, (folder / "curves").read_text().splitlines())
    return [{key: value for key, value in row.items() if key != "training_seconds"} for row in rows]


def assert_same_run(one, other):
    first, second = (read_policy_file(folder / "p").tensors for folder in (one, other))
    assert first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)
    assert curve(one) == curve(other) and len(curve(one)) == 12
    assert not (other / "p.checkpoint").exists()


def ctrl_c_at_half(status):
    if status.startswith("training: 50%"):
        signal.raise_signal(signal.SIGINT)


@pytest.fixture
def usual_interrupts():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job ignores them
    yield
    signal.signal(signal.SIGINT, before)


def test_train_then_place(cli, tmp_path):
    result = cli(*command(tmp_path, "--method", "placeto", "--set", "encoder=position", "--json")).json
    assert (result["updates"], len(result["problems"])) == (12, 4)
    assert result["evaluations"] == curve(tmp_path)[-1]["evaluations"] > 12
    assert np.bincount([row["problem"] for row in curve(tmp_path)]).tolist() == [3] * 4
    placed = cli("place", MODEL, *ON_FOUR, "--policy", tmp_path / "p", "-o", tmp_path / "plan", "--json").json
    assert placed["method"] == "placeto"
    assert placed["predicted_seconds"] == result["problems"][0]["predicted_seconds"]


def test_a_killed_run_resumes_exactly(cli, tmp_path):
    dies = """if True:
        import os, sys
        from placement.cli import main
        from placement.graphs.support import progress
        with progress.listening(lambda status: status.startswith("training: 58%") and os._exit(9)):
            main(sys.argv[1:])
    """
    words = command(tmp_path / "killed", "--checkpoint-seconds", "1e-9")
    assert subprocess.run([sys.executable, "-c", dies, *map(str, words)], cwd=ROOT).returncode == 9
    assert len(curve(tmp_path / "killed")) == 7
    assert read_policy_file(tmp_path / "killed" / "p.checkpoint").facts["position"]["updates"] == 6
    statuses = []
    with progress.listening(statuses.append):
        assert cli(*words).status == 0
    assert sum(status.startswith("training") for status in statuses) == 6
    assert cli(*command(tmp_path / "whole")).status == 0
    assert_same_run(tmp_path / "whole", tmp_path / "killed")


def test_ctrl_c_resumes_exactly_and_only_the_same_run(cli, tmp_path, usual_interrupts):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    options = "--set", "baseline=moving"
    words = command(tmp_path / "stopped", *options, "--tensorboard", tmp_path / "board")
    (tmp_path / "stopped" / "p").write_text("an earlier policy")
    with progress.listening(ctrl_c_at_half):
        assert cli(*words).status == 130
    assert (tmp_path / "stopped" / "p").read_text() == "an earlier policy"
    assert pl.load_policy(tmp_path / "stopped" / "p.checkpoint").training["updates"] == 6
    other = cli(*words, "--seed", 1)
    assert other.status == 2 and "differs in 'seed'" in other.err

    assert cli(*words).status == cli(*command(tmp_path / "whole", *options)).status == 0
    assert_same_run(tmp_path / "whole", tmp_path / "stopped")
    points = EventAccumulator(str(tmp_path / "board")).Reload().Scalars("entropy")
    assert [p.value for p in points] == pytest.approx([row["entropy"] for row in curve(tmp_path / "whole")])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("--method", "hsdga"), "did you mean 'hsdag'"),
        (("--set", "encoder=dagn"), "did you mean 'dagnn'"),
        (("--set", "widht=3"), "did you mean 'width'"),
        (("--set", "width=8.5"), "whole number"),
        (("--set", "learning_rate=NaN"), "must be a number"),
        (("--set", "features=degree,fractl"), "did you mean 'fractal'"),
        (("--plot", "curves.txt"), "must end in"),
        (("--processor", "tpu"), "unknown processor"),
        (("--dim", "batch=2"), "'batch'"),
        (("--measure",), "real devices"),
    ],
)
def test_bad_options_harm_nothing(cli, tmp_path, words, message):
    for name in ("p", "curves"):
        (tmp_path / name).write_text("kept")
    outcome = cli(*command(tmp_path, *words))
    assert outcome.status == 2 and message in outcome.err
    assert [file.read_text() for file in tmp_path.iterdir()] == ["kept", "kept"]


def test_a_gpu_is_used_where_there_is_one(monkeypatch):
    from placement.learn.arguments import find_processor

    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    assert [find_processor(name).type for name in ("auto", "cpu")] == ["cuda", "cpu"]
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(pl.InputError, match="no CUDA"):
        find_processor("cuda")


def test_a_finished_run_is_extended_validated_and_drawn(cli, tmp_path):
    words = command(tmp_path, "--keep-checkpoint", "--validate", "family:towers/valid/0/30", "--json")
    first = cli(*words).json
    outcome = cli(*words, "--set", "updates=15", "--plot", tmp_path / "curves.svg")
    assert "resuming" in outcome.err and (first["updates"], outcome.json["updates"]) == (12, 15)
    assert [row["update"] for row in curve(tmp_path) if "validation_over_unsplit" in row] == [12, 15]
    assert (
        0 < outcome.json["validation_over_unsplit"] <= 1
        and b"validation" in (tmp_path / "curves.svg").read_bytes()
    )
    assert "differs in 'updates'" in cli(*words).err


class LeavesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def with_header(header):
    return lambda path: safetensors.numpy.save_file({"w": np.zeros(1)}, path, header and {FORMAT.key: header})


def edited(**changes):
    def write(path):
        stored = read_policy_file(SAMPLE)
        replace(stored, **{key: change(getattr(stored, key)) for key, change in changes.items()}).save(path)

    return write


@pytest.mark.parametrize(
    ("write", "message"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.write_bytes(b""), "empty"),
        (lambda path: path.write_bytes(SAMPLE.read_bytes()[:-9]), "damaged"),
        (lambda path: path.write_bytes(pickle.dumps(LeavesAFile(path.with_name("ran")))), "not a policy"),
        (lambda path: torch.save(LeavesAFile(path.with_name("ran")), path), "not a policy"),
        (with_header(None), "not a placement policy"),
        (with_header("[1"), "damaged"),
        (with_header('{"version": 4}'), "version 4 is newer"),
        (edited(design=lambda _: "os:system"), "unknown policy design"),
        (edited(facts=lambda facts: {**facts, "settings": {"width": 10**9}}), "width must be"),
        (edited(facts=lambda facts: {**facts, "settings": {"width": 9}}), "wrong shape"),
        (edited(facts=lambda facts: {**facts, "settings": None}), "damaged"),
        (edited(tensors=lambda tensors: dict(list(tensors.items())[1:])), "missing"),
        (edited(tensors=lambda tensors: {k: v * np.nan for k, v in tensors.items()}), "not finite"),
    ],
)
def test_damaged_and_foreign_files_are_named_and_run_no_code(cli, tmp_path, write, message):
    write(path := tmp_path / "p.checkpoint")
    outcome = cli("place", MODEL, *ON_FOUR, "--policy", path, "-o", tmp_path / "plan")
    assert outcome.status == 2 and message in outcome.err and str(path) in outcome.err
    if path.exists():
        outcome = cli(*command(tmp_path))
        assert outcome.status == 2 and str(path) in outcome.err
    assert {file.name for file in tmp_path.iterdir()} <= {path.name}
