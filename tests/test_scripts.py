"""The benchmark scripts that researchers run with flags of their own."""

import csv
import re
import signal
import subprocess
import sys
import time

import placement as pl
from tests.conftest import ROOT


def script(name, *words):
    return [sys.executable, "-m", f"benchmarks.{name}", *map(str, words)]


def first_device(problem, budget):
    return pl.plan_from(problem, problem.allowed.argmax(axis=1))


def test_a_family_script_stops_on_ctrl_c_and_resumes(tmp_path):
    output, curves = tmp_path / "policy.safetensors", tmp_path / "curves.jsonl"
    words = script("train_cnn", "--set", "width=8", "--graphs", 2, "--ops", 20)
    words += ["-o", output, "--curves", curves, "--tensorboard", tmp_path / "board"]
    with subprocess.Popen(
        [*words, "--set", "updates=150"],
        cwd=ROOT,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job ignores it
    ) as run:
        while not (curves.exists() and curves.stat().st_size):
            assert run.poll() is None, run.stderr.read()
            time.sleep(0.01)
        run.send_signal(signal.SIGINT)
        assert "The same command resumes" in run.stderr.read() and run.wait() == 130
    resumed = subprocess.run([*words, "--set", "updates=150"], cwd=ROOT, capture_output=True, text=True)
    assert "Resuming from" in resumed.stderr and "| cnn |" in resumed.stdout
    policy = pl.load_policy(output)
    assert (policy.network.settings.width, policy.training["updates"]) == (8, 150)
    assert any((tmp_path / "board").iterdir())


def test_the_study_of_placeto_pairs_its_rows_and_draws_their_curves(tmp_path):
    words = script("placeto", "--quick", "--out", tmp_path, "--picture", tmp_path / "curves.png")
    words += ["--regimes", "overlap", "--rows", "structure-aware", "placeto", "replay, none"]
    done = subprocess.run(words, cwd=ROOT, check=True, capture_output=True, text=True)
    assert re.search(r"\| `placeto` \| `structure-aware` \| [\d.]+ \| [\d.]+ \|", done.stdout)
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_quick_study_takes_a_placer_of_ones_own_and_resumes(tmp_path):
    own = "tests.test_scripts:first_device"
    words = script("cross_family", "--quick", "--placer", own, "--out", tmp_path, "--regimes", "overlap")
    words += ["--rows", "sweep"]
    subprocess.run(words, cwd=ROOT, check=True, capture_output=True)
    finished = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("run.json")}
    again = subprocess.run([*words, "structure-aware"], cwd=ROOT, check=True, capture_output=True, text=True)
    assert finished and all(path.stat().st_mtime_ns == then for path, then in finished.items())
    assert f"`{own}`" in again.stdout and " to " not in again.stdout  # one seed supports no interval
    with (tmp_path / "overlap-quick" / "runs.csv").open(encoding="utf-8") as file:
        assert {line["method"] for line in csv.DictReader(file)} == {own, "sweep", "structure-aware"}
