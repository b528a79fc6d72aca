"""The tests of the cache compile a tiny loop from files of their own, as a new process would."""

import importlib
import subprocess
import sys
import tempfile
from contextlib import suppress
from dataclasses import fields

import numpy as np
import pytest

import placement as pl
from placement.graphs.support import loops, progress
from placement.graphs.support.compiler import cache as loop_cache
from placement.graphs.support.structs import Struct
from tests.builders import random_problem
from tests.conftest import ROOT

CALLEE = """
from placement.graphs.support.loops import inlined
STEP = {step}

@inlined
def raised(values, i):
    return values[i] {sign} STEP
"""
CALLER = """
from loop_callee import raised
from placement.graphs.support.loops import compiled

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

    def fresh_loop(step=1, sign="+"):
        for name, text in (("loop_callee", CALLEE.format(step=step, sign=sign)), ("loop_caller", CALLER)):
            (tmp_path / f"{name}.py").write_text(text)
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return importlib.import_module("loop_caller").last_raised

    return fresh_loop


def run(loop):
    """Its result, and whether it had to be compiled."""
    reports = []
    with progress.listening(reports.append):
        return loop(VALUES), any("compiling" in report for report in reports)


def test_a_loop_is_compiled_again_only_when_code_in_it_changes(load):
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


def test_a_loop_runs_where_there_is_no_temporary_folder(load, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    assert run(load()) == (11, True)


def test_each_kind_of_array_gets_code_of_its_own(load):
    loop, values = load(), np.arange(6)
    assert [loop(x) for x in (values, values * 0.5, values[::2], values.astype(np.int8))] == [6, 3.5, 5, 6]


def test_only_a_large_job_waits_for_the_compiler(load, monkeypatch):
    monkeypatch.setattr(loops._waits, "interpreted_seconds", 0.0)
    loop = load()
    assert run(loops.sized(loop, 100)) == (11, False)
    assert not loop_cache.has(loop.source)
    assert run(loops.sized(loop, 1e9)) == (11, True)


def test_simulating_a_plan_imports_no_compiler():
    code = (
        "import sys, placement as pl; from tests.builders import diamond, two_devices;"
        "problem = pl.Problem(diamond(), two_devices());"
        "print(pl.simulate(problem, pl.place(problem, 'single')).latency, 'numba' in sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    latency, has_numba = done.stdout.split()
    assert (float(latency), has_numba) == (pytest.approx(0.022), "False")


class NoNegativeIndex(np.ndarray):
    def _checked(self, index):
        for axis in index if isinstance(index, tuple) else [index]:
            assert not (isinstance(axis, int | np.integer) and axis < 0), "a negative index"
        return index

    def __getitem__(self, index):
        return super().__getitem__(self._checked(index))

    def __setitem__(self, index, value):
        super().__setitem__(self._checked(index), value)


def strict(value):
    if isinstance(value, Struct):
        return value._replace(**{field.name: strict(getattr(value, field.name)) for field in fields(value)})
    return value.view(NoNegativeIndex) if isinstance(value, np.ndarray) else value


@pytest.mark.parametrize("method", ["etf", "contiguous", "sweep", "anneal"])
def test_no_loop_uses_a_negative_index(method, monkeypatch):
    """As plain Python it would count from the end, and compiled it would be out of range."""
    ran = set()

    def run_strictly(loop, *arguments):
        ran.add(loop)
        with np.errstate(all="ignore"):
            return loop.function(*map(strict, arguments))

    monkeypatch.setattr(loops.Loop, "__call__", run_strictly)
    monkeypatch.setattr(loops.Loop, "_interpret", run_strictly)
    for seed in range(12):
        problem = random_problem(np.random.default_rng(seed), 8, 3, limits=seed % 2 == 1)
        with suppress(pl.InfeasibleError):
            pl.place(problem, method, budget=40 if method == "anneal" else 3)
    assert len(ran) > 3
