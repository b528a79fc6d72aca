"""Each test compiles a tiny kernel from files of its own, as a new process would."""

import importlib
import subprocess
import sys

import numpy as np
import pytest

from placement.graphs import loop_cache, loops, progress
from tests.conftest import ROOT

CALLEE = """
from placement.graphs.loops import inlined
STEP = {step}

@inlined
def raised(values, i):
    return values[i] {sign} STEP
"""
CALLER = """
from kernel_callee import raised
from placement.graphs.loops import compiled

@compiled
def last_raised(values):
    return raised(values, len(values) - 1)
"""
VALUES = np.array([1.0, 10.0])


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "first"))
    monkeypatch.setenv("PLACEMENT_CACHE", str(tmp_path / "second"))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(tmp_path)

    def fresh_kernel(step=1, sign="+"):
        for name, text in (("kernel_callee", CALLEE.format(step=step, sign=sign)), ("kernel_caller", CALLER)):
            (tmp_path / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("kernel_caller").last_raised

    return fresh_kernel


def run(kernel):
    """Its result, and whether it had to be compiled."""
    reports = []
    with progress.listening(reports.append):
        return kernel(VALUES), any("compiling" in report for report in reports)


def test_a_kernel_is_compiled_again_only_when_code_in_it_changes(load):
    assert run(load()) == (11, True)
    assert run(load()) == (11, False)
    assert run(load(step=2)) == (12, True)
    assert run(load(sign="-")) == (9, True)


@pytest.mark.parametrize(
    "damage",
    [lambda code: b"", lambda code: code[:-99], lambda code: code[:999] + bytes(99) + code[1098:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_cache_heals(load, tmp_path, damage):
    run(load())
    (path,) = tmp_path.rglob("*.nbc")
    path.write_bytes(damage(path.read_bytes()))
    assert run(load()) == (11, True)
    assert run(load()) == (11, False)


def test_a_folder_that_cannot_be_written_is_passed_over(load, tmp_path):
    """A file in a folder's place stops every user, root too."""
    (tmp_path / "first").touch()
    assert [run(load()), run(load())] == [(11, True), (11, False)]
    (tmp_path / "second").rename(tmp_path / "gone")
    (tmp_path / "second").touch()
    assert [run(load()), run(load())] == [(11, True), (11, True)]


def test_only_a_large_job_waits_for_the_compiler(load, monkeypatch):
    monkeypatch.setattr(loops._waits, "interpreted_seconds", 0.0)
    kernel = load()
    assert run(loops.sized(kernel, 100)) == (11, False)
    assert not loop_cache.has(kernel.source)
    assert run(loops.sized(kernel, 1e9)) == (11, True)


def test_simulating_a_plan_imports_no_compiler():
    code = (
        "import sys, placement as pl; from tests.builders import diamond, two_devices;"
        "problem = pl.Problem(diamond(), two_devices());"
        "print(pl.simulate(problem, pl.place(problem, 'single')).latency, 'numba' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    latency, has_numba = done.stdout.split()
    assert (float(latency), has_numba) == (pytest.approx(0.022), "False")
