import csv
import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import placement as pl
from placement.learn import reinforce
from placement.matrix import runs
from placement.matrix.records import read_record
from placement.matrix.runs import MatrixResult
from tests.builders import chain, diamond, two_devices, write_task_graphs
from tests.conftest import SAMPLES
from tests.envs.measure.workers.ray_cluster import run_isolated
from tests.placement.matrix.on_ray import WORDS

BRIEF = pl.Contender("hsdag", {"updates": 4}, test_budget=2)
FORKS = {"forks": [pl.Problem(diamond(), two_devices())]}
CHAINS = {"chains": [pl.Problem(chain(3), two_devices())]}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def jobs(monkeypatch):
    """Those that were started."""
    started, run_job = [], runs.run_job
    monkeypatch.setattr(runs, "run_job", lambda job: started.append(job) or run_job(job))
    return started


def curves_of(result):
    return [json.loads(line) for line in Path(result.folder, "curves.jsonl").read_text().splitlines()]


def test_the_command_gives_a_cell_for_each_pair_of_families(cli, jobs):
    write_task_graphs("=$mine$", 4)
    write_task_graphs("extra", 3, branches=3)
    sizes = "--ops", 20, "--train-count", 2, "--test-count", 2, "--seeds", 2, "--test-budget", 2
    words = "matrix", "cnn", "=$mine$/", "--test", "extra", *sizes, "--set", "updates=2", "-o", "study"
    found = cli(*words, "--vary", "width=8", "--json").json
    cells = {(x["method"], x["trained_on"], x["tested_on"]): x for x in found["matrix"]}
    counts = {"cnn": 2, "=$mine$": 1, "extra": 3}
    assert {key: cell["problems"] for key, cell in cells.items()} == {
        ("hsdag width=8", trained, tested): counts[tested]
        for trained in list(counts)[:2]
        for tested in counts
    }

    # A cell is what its runs' saved policies give.
    own = [x for x in found["runs"] if (x["trained_on"], x["tested_on"]) == ("=$mine$", "=$mine$")]
    (problem,) = pl.problems("=$mine$", "test")
    policies = [pl.load_policy(Path(x["folder"], "policy.safetensors")) for x in own]
    assert {policy.network.settings.width for policy in policies} == {8}
    assert problem.graph.name not in policies[0].training["graphs"]
    plans = [pl.place(problem, policy, budget=2, seed=seed) for seed, policy in enumerate(policies)]
    first, second, heft = (x.results["predicted_seconds"] for x in (*plans, pl.place(problem, "heft")))
    assert cells["hsdag width=8", "=$mine$", "=$mine$"]["ratio"] == pytest.approx(
        (first * second) ** 0.5 / heft
    )

    with open("study/runs.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == 2 * 3 * 6 and {row["trained_on"] for row in rows} == {"", "cnn", "'=$mine$"}
    assert "validation_over_unsplit" in curves_of(MatrixResult(**found["runs"][0]))[-1]
    assert Path("study/matrix.png").read_bytes().startswith(b"\x89PNG")
    again = cli(*words, "--vary", "width=8")
    assert len(jobs) == 6 and f"{cells['hsdag width=8', 'cnn', 'extra']['ratio']:.3f}" in again.out


def test_only_what_is_new_or_changed_runs_again(jobs):
    def started(methods, train, test):
        jobs.clear()
        pl.run_matrix(methods, train, test, "study", seeds=[0])
        return [(job.training is not None, len(job.tests)) for job in jobs]

    assert started({"a": BRIEF, "heft": "heft"}, FORKS, FORKS) == [(True, 1), (False, 1)]
    assert started({"a": BRIEF}, FORKS, FORKS | CHAINS) == [(False, 1)]
    assert started({"a": replace(BRIEF, test_budget=3)}, FORKS, FORKS) == [(False, 1)]
    assert started({"a": replace(BRIEF, settings={"updates": 1})}, FORKS, FORKS) == [(True, 1)]
    slower = {"forks": [pl.Problem(diamond(), two_devices(transfer_ms=2))]}
    assert started({"a": BRIEF}, slower, FORKS) == [(True, 1)]
    assert started({"a": BRIEF, "heft": "heft"}, FORKS, FORKS) == []


def test_a_run_that_is_cut_short_resumes_from_its_checkpoint(monkeypatch):
    methods = {"heft": "heft", "a": replace(BRIEF, settings={"updates": 4, "checkpoint_seconds": 0})}
    whole = pl.run_matrix(methods, FORKS, FORKS, "whole", seeds=[0])
    update, calls = reinforce.Reinforce.update, []

    def interrupted(*args):
        calls.append(args)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return update(*args)

    monkeypatch.setattr(reinforce.Reinforce, "update", interrupted)
    with pytest.raises(KeyboardInterrupt):
        pl.run_matrix(methods, FORKS, FORKS, "cut", seeds=[0])
    assert len(Path("cut/runs.csv").read_text().splitlines()) == 2
    resumed = pl.run_matrix(methods, FORKS, FORKS, "cut", seeds=[0])
    assert len(calls) == 5 and resumed[1].predicted_seconds == whole[1].predicted_seconds
    assert [x["mean_reward"] for x in curves_of(resumed[1])] == [
        x["mean_reward"] for x in curves_of(whole[1])
    ]


def test_a_failed_run_is_a_result_and_is_tried_again(jobs):
    methods = {"bad": pl.Contender("hsdag", {"widht": 8}), "heft": "heft"}
    for _ in range(2):
        bad, heft = pl.run_matrix(methods, FORKS, FORKS, "study", seeds=[0])
    assert "did you mean 'width'" in bad.error and len(jobs) == 3
    assert pl.paired_ratio([bad], [heft]) == (pytest.approx(4), None, None, 1, 1)


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (("cnnn",), "did you mean 'cnn'"),
        (("cnn", "--set", "widht=8"), "did you mean 'width'"),
        (("cnn", "--vary", "encoder=none,dagn"), "did you mean 'dagnn'"),
        (("cnn", "--methods", "sweep", "--set", "width=8"), "no method here is trained"),
        (("cnn", "--methods", "heft"), "--against must name one row beside"),
        (("one",), "one: has no model for the split 'test'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(cli, words, cause):
    write_task_graphs("one", 1)
    done = cli("matrix", *words, "-o", "study")
    assert done.status == 2 and cause in done.err and not Path("study").exists()


def results(times):
    """From (problems, seeds) seconds."""
    return [
        MatrixResult("m", "", seed, "f", i, predicted_seconds=x) for (i, seed), x in np.ndenumerate(times)
    ]


def test_intervals_are_paired_by_problem_and_count_the_seeds():
    sizes = np.geomspace(1e-3, 1e3, 20)[:, None]
    assert pl.paired_ratio(results(sizes * [0.9] * np.ones(3)), results(sizes))[:3] == pytest.approx(
        [0.9] * 3
    )
    lucky = pl.paired_ratio(results(sizes * [0.5, 1, 2]), results(sizes))
    assert lucky[:3] == pytest.approx([1, 0.5, 2])  # a resample is all of one seed in 3.7% of draws
    assert pl.paired_ratio(results(sizes * 2), results(sizes[:7]))[:4] == (pytest.approx(2), None, None, 7)


def test_the_record_of_version_1_opens():
    record = read_record(SAMPLES / "matrix-run-v1.json")
    assert record.training.updates == 4
    assert [test.predicted_seconds for test in record.tests.values()] == [pytest.approx(0.013)]


def test_on_ray_it_gives_the_same_times_and_resumes(cli):
    seen = json.loads(run_isolated("tests.placement.matrix.on_ray").splitlines()[-1])
    assert (seen["first"]["calls to Ray"], seen["again"]["calls to Ray"]) == (2, 0)
    assert seen["files"] == ["curves.jsonl", "policy.safetensors", "run.json"]
    write_task_graphs("mine", 4)
    here = cli(*WORDS, "-o", "study", "--json").json
    assert seen["first"]["matrix"] == seen["again"]["matrix"] == here["matrix"]
