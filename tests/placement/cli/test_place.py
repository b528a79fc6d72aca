"""place, simulate, inspect and compare, on a small profile and described devices."""

import csv
import json
import os
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.builders import CLUSTER_TEXT, profile_text


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model.txt").write_text(profile_text())
    Path("lab.toml").write_text(CLUSTER_TEXT)


PLACE = ("place", "model.txt", "--cluster", "lab.toml", "-o", "plan.json")


def test_a_saved_plan_needs_no_flag_repeated(cli):
    placed = cli(*PLACE, "--json").json
    assert (placed["method"], placed["predicted_seconds"]) == ("auto", pytest.approx(0.013))
    assert placed["baseline_predicted_seconds"] == pytest.approx(0.022)
    assert placed["lower_bound_seconds"] == pytest.approx(0.012)
    assert placed["gap"] == pytest.approx(1 / 12)
    assert placed["evaluations"] > 0 and placed["search_seconds"] > 0
    assert cli("simulate", "model.txt", "plan.json", "--json").json["predicted_seconds"] == pytest.approx(
        0.013
    )


def test_the_summary_gives_gain_bound_and_a_command_that_works(cli):
    said = cli(*PLACE[:-1], "my plan.json").out
    assert "Predicted latency: 13.00 ms (one device: 22.00 ms, gain 1.69x)" in said
    assert "12.00 ms; the plan is 8.3% above it" in said
    assert "easured" not in said
    assert cli(*shlex.split(said.splitlines()[-1])[1:]).status == 0


def test_the_objective_is_remembered(cli):
    period = cli(*PLACE, "--objective", "throughput", "--json").json["predicted_seconds"]
    assert period == pytest.approx(0.011)
    assert cli("simulate", "model.txt", "plan.json", "--json").json["predicted_seconds"] == period


def test_a_pipeline_says_how_many_requests_its_memory_counts(cli):
    assert "Memory counts the 4 requests" in cli(*PLACE, "--objective", "throughput").out
    assert cli("simulate", "model.txt", "plan.json", "--json").json["requests_in_flight"] == 4
    assert "in flight" not in cli(*PLACE).out


def write_plan(*stages):
    listed = [{"device": device, "ops": ops.split()} for device, ops in stages]
    Path("plan.json").write_text(json.dumps({"version": 1, "stages": listed}))


def test_a_plan_written_by_hand(cli):
    write_plan(("A", "a b"), ("B", "c"), ("B", "d"))
    found = cli("simulate", "model.txt", "plan.json", "--cluster", "lab.toml", "--json").json
    assert found["predicted_seconds"] == pytest.approx(0.023)


@pytest.mark.parametrize(
    ("stages", "cause"),
    [
        ([("A", "a b c x")], "the model has no ops 'x'; the plan does not place 'd'"),
        ([("C", "a b c d")], "unknown device 'C'"),
        ([("A", "b c d"), ("B", "a")], "against the data flow"),
        ([("A", "a b c d"), ("B", "d")], "'d' more than once"),
    ],
)
def test_a_wrong_plan_is_refused(cli, stages, cause):
    write_plan(*stages)
    done = cli("simulate", "model.txt", "plan.json", "--cluster", "lab.toml")
    assert (done.status, done.out) == (2, "")
    assert "plan.json: " in done.err and cause in done.err


def test_a_plan_for_a_model_with_the_same_names_is_refused_by_op(cli):
    cli(*PLACE)
    Path("other.txt").write_text(profile_text().replace("c -- Layer", "c -- Other"))
    done = cli("simulate", "other.txt", "plan.json")
    assert done.status == 2 and "the ops 'c' differ" in done.err


def test_what_does_not_fit_exits_1_and_leaves_the_old_plan(cli):
    cli(*PLACE)
    before = Path("plan.json").read_bytes()
    Path("lab.toml").write_text(CLUSTER_TEXT.replace("100 MB", "1.5 MB"))
    done = cli(*PLACE)
    assert done.status == 1 and "does not fit" in done.err and "4 MB" in done.err and "3 MB" in done.err
    assert Path("plan.json").read_bytes() == before
    done = cli("simulate", "model.txt", "plan.json", "--cluster", "lab.toml")
    assert done.status == 1 and "over by" in done.err


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("--method", "heff"), "did you mean 'heft'"),
        (("--cluster", "absent.toml"), "absent.toml: No such file"),
        (("--cluster", "model.txt"), "model.txt: not valid TOML"),
        (("--policy", "lab.toml"), "lab.toml: "),
        (("--budget", "0"), "1 or more"),
        (("--seconds", "nan"), "above 0"),
        (("-o", "absent/plan.json"), "the folder absent does not exist"),
        (("-o", "model.txt"), "is an input of this command"),
    ],
)
def test_bad_input_exits_2_and_harms_nothing(cli, words, cause):
    Path("plan.json").write_text("old")
    done = cli(*PLACE, *words)
    assert (done.status, done.out) == (2, "") and cause in done.err
    assert (Path("plan.json").read_text(), Path("model.txt").read_text()) == ("old", profile_text())


def test_inspect(cli):
    facts = cli("inspect", "model.txt", "--json").json
    assert (facts["ops"], facts["weight_bytes"]) == (4, 4 * 10**6)


def test_a_models_text_cannot_steer_the_terminal(cli):
    Path("model.txt").write_text(profile_text().replace("d -- Layer", "d -- \x1b[31m[bold]a"))
    said = cli("inspect", "model.txt", "--ops").out
    assert "\x1b" not in said and "\\x1b[31m[bold]a" in said


@pytest.mark.parametrize("pool", [(), ("--workers", 1)])
def test_compare(cli, pool):
    Path("=cmd.txt").write_text(profile_text())
    words = (
        "--cluster",
        "lab.toml",
        "--methods",
        "single,anneal",
        "--seeds",
        2,
        "--budget",
        50,
        "--csv",
        "runs.csv",
    )
    found = cli("compare", "model.txt", "=cmd.txt", *words, *pool, "--json").json
    medians = [(row["method"], round(row["predicted_seconds"] * 1e3)) for row in found["summary"]]
    assert medians == [("single", 22), ("anneal", 13)] * 2
    assert all(run["evaluations"] <= 50 for run in found["runs"])
    with open("runs.csv", newline="") as file:
        assert [row["model"] for row in csv.DictReader(file)] == ["model"] * 4 + ["'=cmd"] * 4


def test_compare_goes_on_past_a_method_that_fails(cli):
    Path("lab.toml").write_text(CLUSTER_TEXT.replace("100 MB", "2.5 MB"))
    done = cli("compare", "model.txt", "--cluster", "lab.toml", "--methods", "single,heft", "--seeds", 1)
    assert done.status == 0 and "no plan" in done.out and "13.00 ms" in done.out
    assert "single gave no plan" in done.err


@pytest.mark.skipif(os.name == "nt", reason="sends SIGINT")
def test_ctrl_c_saves_the_best_plan_so_far(cli):
    words = *PLACE, "--method", "random", "--seconds", "600"
    env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    with subprocess.Popen(
        [sys.executable, "-m", "placement", *words],
        stderr=subprocess.PIPE,
        text=True,
        env=env,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as search:
        next(line for line in search.stderr if "best 13.00 ms predicted" in line)
        search.send_signal(signal.SIGINT)
        assert "the best plan so far is saved" in search.stderr.read()
    assert cli("simulate", "model.txt", "plan.json", "--json").json["predicted_seconds"] == pytest.approx(
        0.013
    )
