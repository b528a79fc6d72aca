"""The tuner's files hold no array of the user's, unless the user asks."""

import json
import shutil
import zipfile

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

import placement as pl
from placement.envs.measure.workers import Outcome
from placement.tune import xla
from placement.tune.failures import Failures
from placement.tune.jobs.program import load_capture
from placement.tune.jobs.stablehlo import as_text, without_printed_arrays
from placement.tune.jobs.store import CompilerSettings, Store
from placement.tune.jobs.usage import save_records
from placement.tune.runner import TrialRunner
from placement.tune.workers import TuningWorkers
from placement.tune.workload import capture_call
from tests.placement.tune.jobs.entries import entry_for, here
from tests.placement.tune.programs import FAST, SLOW, WRONG, settle

pytestmark = pytest.mark.usefixtures("inline")
RNG = np.random.default_rng(7)
LARGE, SMALL, INPUT = (RNG.random(size, np.float32) for size in (1000, 5, 64))


def private(x, rounds=SLOW):
    inner = jax.jit(lambda y: y * jnp.sqrt(SMALL).sum())
    return settle(x, rounds) + inner(x) / 9 + jnp.sqrt(LARGE)[:64]


def sized(**keywords):
    return pl.jit(private, sizes={"rounds": [FAST, WRONG]}, **keywords)


def leaked(folder):
    """The arrays of which some file has two neighbouring values, as bytes, hexadecimal or decimals."""
    contents = []
    for path in filter(lambda path: path.is_file(), folder.rglob("*")):
        contents.append(path.read_bytes())
        if path.suffix == ".stablehlo":
            contents.append(as_text(contents[-1]).encode())
        if path.suffix == ".zip":
            with zipfile.ZipFile(path) as archive:
                contents += map(archive.read, archive.namelist())
    written = b"".join(contents)

    def is_there(array):
        raw, decimals = array[1:3].tobytes(), [f"{value:.9f}"[:7].encode() for value in array[1:3]]
        return raw in written or raw.hex().upper().encode() in written or all(d in written for d in decimals)

    arrays = {"large": LARGE, "small": SMALL, "input": INPUT}
    return {name for name, array in arrays.items() if is_there(array)}


def run(module, *inputs):
    executable = xla.compile_module(here(), module, {})
    return xla.load(here(), executable, xla.put(here(), inputs), [False] * len(inputs))()


def stored(function, args, folder):
    capture = capture_call(function, args, {}).capture
    return load_capture(folder, capture.save(folder).fingerprint)


@pytest.mark.parametrize("asked", [False, True])
def test_tuning_a_call_writes_its_data_only_when_asked(cli, store, no_flags, tmp_path, asked):
    result = pl.autotune(sized(), (INPUT,), store=store, space=no_flags, seconds=1e5, keep_data=asked)
    assert (result.sizes, len(result.failures)) == ({"rounds": FAST}, 1)
    assert leaked(tmp_path) == ({"large", "small", "input"} if asked else set())
    again = cli("tune", "reproduce", *result.failures)
    assert (again.status, "made-up values" in again.err) == (1, not asked)
    (row,) = cli("tune", "recheck", "--store", store, "--seconds", 1e5, "--json").json["entries"]
    assert row["action"] == "kept"


@pytest.mark.parametrize("asked", [False, True])
def test_records_are_tuned_and_applied_and_pass_no_data_on(cli, store, no_flags, tmp_path, asked):
    records = tmp_path / "records"
    expected = sized(record=records, keep_data=asked)(INPUT)
    save_records()
    assert leaked(records) == ({"large", "small"} if asked else set())
    words = "--store", store, "--records", records, "--space", no_flags, "--seconds", 1e5, "--json"
    (result,) = cli("tune", *words).json["programs"]
    assert (result["sizes"], len(result["failures"])) == ({"rounds": FAST}, 1)
    shutil.rmtree(records)
    assert np.allclose(sized(store=store, record=tmp_path / "later")(INPUT), expected)
    save_records()
    (job,) = tmp_path.glob("later/jobs/*")
    assert json.loads(job.read_text())["uses"][0]["delivery"] == "applied"
    assert leaked(tmp_path) == set()


@pytest.mark.parametrize("shape", [(4, 6), (20, 30)])
@pytest.mark.parametrize(
    "dtype",
    ["f2", "f4", "c8", "i1", "i4", "u4", "?", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4],
)
def test_an_array_of_any_type_and_size_is_replaced(tmp_path, dtype, shape):
    values = np.random.default_rng(1).uniform(-7, 7, shape)
    values = (values > 0 if dtype == "?" else values).astype(dtype)
    (module,) = stored(lambda: values, (), tmp_path).modules.values()
    made = np.asarray(run(module)[0])
    assert (made.shape, made.dtype) == (shape, values.dtype)
    assert (made == values).mean() < 0.75
    assert np.isfinite(made.astype(complex)).all() and len(np.unique(made.astype(complex))) > 1


def test_stand_ins_keep_a_program_well_defined(tmp_path):
    rng = np.random.default_rng(0)
    weights, variance = rng.normal(0, 0.1, (40, 100, 100)).astype("f4"), rng.uniform(1, 900, 100).astype("f4")
    masks = [np.triu(np.full((12, 12), low, "f4"), 1) for low in (-np.inf, np.finfo("f4").min)]
    order, divisors = rng.permutation(100), rng.integers(5, 9, 100)

    def network(x):
        for layer in weights:
            x = x @ layer
        odds = [jax.nn.softmax(x[:12] + mask + mask) for mask in masks]
        noise = jax.random.gamma(jax.random.key(0), 2.0, (9,))
        return jnp.asarray(order), jnp.asarray(divisors), x, x * jax.lax.rsqrt(variance), noise, *odds

    x = np.ones(100, "f4")
    (module,) = stored(network, (x,), tmp_path).modules.values()
    indices, made_divisors, activations, *rest = map(np.asarray, run(module, x))
    assert sorted(indices) == list(range(100)) and made_divisors.min() > 0
    assert 1e-12 < np.abs(activations).max() < 1e12
    assert all(np.isfinite(output).all() for output in rest)


def test_sizes_that_only_reshape_an_array_still_agree(tmp_path):
    def total(x, chunk=10):
        return (x * LARGE.reshape(-1, chunk)).sum(axis=1).sum()

    x = np.float32(2)
    modules = stored(pl.jit(total, sizes={"chunk": [50]}), (x,), tmp_path).modules
    default, other = (float(run(module, x)[0]) for module in modules.values())
    assert other == pytest.approx(default, rel=1e-5)


def test_sizes_that_change_an_array_are_never_judged_on_stand_ins(cli, store, tmp_path):
    def total(x, chunk=500):
        return sum((x * LARGE[start : start + chunk]).sum() for start in range(0, 1000, chunk))

    with pytest.warns(UserWarning, match="only with keep_data"):
        pl.jit(total, sizes={"chunk": [250]}, record=tmp_path / "records")(np.float32(2))
    capture = capture_call(pl.jit(total, sizes={"chunk": [250]}), (np.float32(2),), {}).capture
    Store(store).put(entry := entry_for(capture, sizes={"chunk": 250}))
    capture.save(Store(store).folder)
    outcome = cli("tune", "recheck", "--store", store)
    assert "unchecked" in outcome.out and "--keep-data" in outcome.out
    assert Store(store).active(entry.program, here()) == entry
    assert leaked(tmp_path) == set()


def test_a_compiler_error_that_quotes_the_program_is_kept_without_its_arrays(store, tmp_path, monkeypatch):
    workload, workers = capture_call(private, (INPUT,), {}), TuningWorkers()
    failures = Failures(Store(store), workload, workers.target)
    runner = TrialRunner(workers, workload, failures.keep)
    lowered = jax.jit(private).lower(INPUT)
    quoted = lowered.as_text() + lowered.as_text("hlo")
    monkeypatch.setattr(runner, "_send", lambda *_: Outcome("crash", error=quoted, details=quoted))
    assert runner.compare([CompilerSettings({"xla_detailed_logging": False})], 0)[0].status == "crash"
    assert "f32[64]" in failures.paths[0].read_text()
    assert leaked(tmp_path) == set()


def test_only_the_arrays_of_a_message_are_taken_out():
    message = 'File "a.py", line 12, in f: f32[2,2]{1,0} constant({ { 0.5, -1e-07 }, { inf, 3 } })'
    assert (
        without_printed_arrays(message) == 'File "a.py", line 12, in f: f32[2,2]{1,0} constant({ { ... } })'
    )
