import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from placement import InputError
from placement.tune.jobs.identity import fingerprint
from placement.tune.jobs.jit import jit
from placement.tune.jobs.program import Input, load_capture
from placement.tune.jobs.store import Store
from placement.tune.jobs.usage import read_job, save_records
from tests.placement.tune.jobs.entries import entry_for

X = np.arange(4, dtype=np.float32)
SIZES = {"step": [1, 2, 3]}


def shift(x, step=1):
    """Its size shows in its result, so a test can see which variant ran."""
    return x + step


def store_with(tmp_path, function, args, declared=None, **entry):
    store = Store(tmp_path / "tuned.jsonl")
    store.put(entry_for(jit(function, sizes=declared).tunable.capture(args, {}), **entry))
    return store.path


def uses(folder):
    save_records()
    return [use for path in (folder / "jobs").glob("*.json") for use in read_job(path)]


def test_stored_flags_reach_the_compiler(tmp_path):
    def double(x):
        return x * 2

    path = store_with(tmp_path, double, (X,), flags={"xla_dump_to": str(tmp_path / "dump")})
    assert jit(double, store=path)(X[:3]).tolist() == [0, 2, 4]
    assert not (tmp_path / "dump").exists()
    assert jit(double, store=path)(X).tolist() == [0, 2, 4, 6]
    assert any((tmp_path / "dump").iterdir())


def test_each_signature_gets_its_own_entry_and_transformations_still_work(tmp_path, monkeypatch):
    monkeypatch.setenv(
        "PLACEMENT_TUNE_STORE", str(store_with(tmp_path, shift, (X,), SIZES, sizes={"step": 3}))
    )
    tuned = jit(sizes=SIZES)(shift)
    for _ in range(3):
        assert (tuned(X)[0], tuned(X[:2])[0], tuned(jax.device_put(X, jax.devices()[0]))[0]) == (3, 1, 3)
    assert jax.grad(lambda x: tuned(x).sum())(X).tolist() == [1, 1, 1, 1]
    assert jax.jit(tuned)(X)[0] == jax.vmap(tuned)(X[None])[0, 0] == 1
    assert tuned.lower(X).compile()(X)[0] == 1
    assert tuned.__name__ == "shift"


@pytest.mark.parametrize("record", [False, True])
def test_static_and_donated_arguments_and_methods_behave_as_in_jax(tmp_path, record):
    where = {"store": store_with(tmp_path, shift, (X,)), "record": tmp_path / "records" if record else None}

    class Model:
        @jit(static_argnums=0, static_argnames="power", donate_argnums=1, **where)
        def apply(self, x, *, power):
            return x**power

    model, x = Model(), jnp.arange(4.0)
    assert model.apply(x, power=2).tolist() == [0, 1, 4, 9]
    assert x.is_deleted()
    assert model.apply(jnp.arange(4.0), power=3).tolist() == [0, 1, 8, 27]
    with pytest.raises(TypeError, match="broadcast"):
        jit(jnp.add, **where)(X, X[:3])


@pytest.mark.parametrize(
    "change", [{"compiler": "jaxlib 0.0.1"}, {"hardware": "cpu: another, cores=64"}, {"status": "retired"}]
)
def test_an_entry_for_elsewhere_or_a_retired_one_is_a_miss(tmp_path, change):
    path = store_with(tmp_path, shift, (X,), SIZES, sizes={"step": 3}, **change)
    assert jit(shift, store=path, sizes=SIZES)(X)[0] == 1


def test_a_missing_or_damaged_store_gives_the_defaults(tmp_path):
    assert jit(shift, store=tmp_path / "absent")(X)[0] == 1
    path = store_with(tmp_path, shift, (X,), SIZES, sizes={"step": 3})
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.warns(UserWarning, match=r"tuned.jsonl: line 2 is not valid JSON"):
        assert jit(shift, store=path, sizes=SIZES)(X)[0] == 1


@pytest.mark.parametrize(
    "entry", [{"flags": {"xla_no_such_flag": True}}, {"sizes": {"step": 3}, "variant": "0" * 20}]
)
def test_a_tuned_compile_that_fails_gives_the_defaults_and_is_recorded(tmp_path, entry):
    path = store_with(tmp_path, shift, (X,), SIZES, **entry)
    with pytest.warns(UserWarning, match="its tuned ones failed"):
        assert jit(shift, store=path, record=tmp_path, sizes=SIZES)(X)[0] == 1
    assert [use.delivery for use in uses(tmp_path)] == ["failed"]


def test_a_record_counts_calls_and_says_what_was_applied(tmp_path):
    path = store_with(tmp_path, shift, (X,), SIZES, sizes={"step": 3})
    tuned = jit(shift, store=path, record=tmp_path, sizes=SIZES)
    for _ in range(5):
        tuned(X[:2])
    for _ in range(500):
        tuned(X)
    jax.vmap(tuned)(X[None])
    found = uses(tmp_path)
    assert [(use.delivery, use.calls, use.speedup) for use in found] == [
        ("missed", 5, 1),
        ("applied", 500, 1.25),
    ]
    assert all(use.seconds > 0 for use in found)
    program = load_capture(tmp_path, found[1].program).program
    assert program.inputs == (Input((4,), "f32", False),)
    assert [variant.sizes for variant in program.variants] == [{}, {"step": 2}, {"step": 3}]


def test_a_record_holds_no_arguments_keys_or_source_paths(tmp_path):
    private = np.random.default_rng(0).random(8, dtype=np.float32)
    jit(lambda tree: {"diagnosis": tree["patient"] * 2}, record=tmp_path)({"patient": private})
    save_records()
    written = b"".join(path.read_bytes() for path in tmp_path.rglob("*.*"))
    assert b"StableHLO" in written
    for secret in (private.tobytes()[:8], b"patient", b"diagnosis", b"test_jit"):
        assert secret not in written


def test_what_cannot_be_recorded_still_runs(tmp_path):
    def calls_back(x):
        return jax.pure_callback(np.negative, jax.ShapeDtypeStruct(x.shape, x.dtype), x)

    with pytest.warns(UserWarning, match="calls back into Python"):
        assert jit(calls_back, record=tmp_path)(X)[1] == -1
    (tmp_path / "file").touch()
    with pytest.warns(UserWarning, match="is not recorded"):
        assert jit(shift, record=tmp_path / "file")(X)[0] == 1


def test_a_fingerprint_follows_the_work_and_not_the_process_or_the_weights():
    def name(function, x=X, **options):
        return fingerprint(jax.jit(function).lower(x), options)

    script = (
        "import jax, numpy; from placement.tune.jobs.identity import fingerprint\n"
        "print(fingerprint(jax.jit(lambda y: {'out': y + 1}).lower(numpy.ones(4, 'f4')), {}))"
    )
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=env, text=True).strip() == name(shift)
    assert len({name(shift), name(shift, X[:2]), name(lambda x: x + 2), name(shift, xla_cpu_ftz=False)}) == 4
    old, new = np.random.default_rng(0).random((2, 4, 100), dtype=np.float32)
    assert name(lambda x: x @ old) == name(lambda x: x @ new)


@pytest.mark.parametrize("sizes", [{"tile": [1]}, {"x": [1]}, {"step": 4}, {"step": range(300)}])
def test_sizes_that_cannot_work_are_refused(sizes):
    with pytest.raises(InputError, match="shift"):
        jit(shift, sizes=sizes)
