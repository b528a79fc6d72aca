import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import placement as pl
from placement.tune.jobs.store import CompilerSettings, Store
from placement.tune.jobs.usage import save_records
from placement.tune.journal import Journal
from placement.tune.runner import TrialRunner
from placement.tune.workers import TuningWorkers
from placement.tune.workload import TuningWorkload, capture_call
from tests.placement.tune.programs import FAST, FILE, SLOW, WRONG, X, settle, sized

pytestmark = pytest.mark.usefixtures("inline")
AMPLE = 1e5  # seconds, so that a space is used up before the time is
IDLE = CompilerSettings({"xla_detailed_logging": False})


def test_the_whole_loop_from_records_to_adoption(cli, store, no_flags, tmp_path):
    def job(*shapes):
        function = sized(FAST, WRONG, store=store, record=tmp_path / "records")
        for x, calls in shapes:
            for _ in range(calls):
                assert np.allclose(function(x), x + 0.739085)
        save_records()

    job((X[:8], 1), (X, 60))
    job((X[:8], 1))
    common = "--store", store, "--records", tmp_path / "records", "--json"
    before = cli("tune", "status", *common)
    assert (before.status, "tuned.jsonl" in before.err) == (2, True)

    (first,) = cli("tune", *common, "--space", no_flags, "--top", 1, "--seconds", AMPLE).json["programs"]
    assert (first["sizes"], first["cached"], len(first["failures"])) == ({"rounds": FAST}, False, 1)
    status = cli("tune", "status", *common).json
    assert [(row["calls"], row["tuned"]) for row in status["programs"]] == [(60, True), (2, False)]
    assert (status["adoption"], status["estimated_seconds_saved"]) == (0, 0)
    assert 0.5 < status["coverage"] < 1
    assert status["seconds_spent"] == pytest.approx(first["seconds"], abs=0.02)
    assert status["settings"] == [
        {"setting": "rounds=60", "entries": 1, "effect": pytest.approx(first["speedup"])}
    ]

    job((X, 5))
    status = cli("tune", "status", *common).json
    assert 0 < status["adoption"] < 1
    assert status["estimated_seconds_saved"] > 0
    assert "coverage: " in cli("tune", "status", *common[:-1]).out
    assert cli("tune", "reproduce", *status["failures"]).status == 1


def test_an_idle_flag_is_dropped_from_the_winner_or_shown_as_idle(store, tmp_path):
    space = tmp_path / "space.toml"
    space.write_text("builtin = false\n[cpu]\nxla_detailed_logging = [false]\n")
    result = pl.autotune(sized(FAST), (X,), store=store, space=space, seconds=AMPLE)
    (entry,) = Store(store).read().values()
    assert (result.trials, result.sizes) == (3, {"rounds": FAST})
    assert max(entry.effects, key=entry.effects.get) == "rounds"


def test_no_gain_stores_nothing_and_is_remembered_until_more_is_asked(store, no_flags):
    def tune(**options):
        return pl.autotune(sized(SLOW * 10), (X,), store=store, space=no_flags, **options)

    first, second, longer = tune(seconds=100), tune(seconds=50), tune(seconds=200)
    assert (first.speedup, first.cached, first.trials, Store(store).read()) == (1, False, 1, {})
    assert (second.speedup, second.cached) == (1, True)
    assert (longer.cached, longer.trials, longer.resumed_trials) == (False, 0, 1)


def test_searching_again_keeps_the_entry_unless_it_is_beaten(store, no_flags):
    def tune(*rounds):
        return pl.autotune(sized(*rounds), (X,), store=store, space=no_flags, seconds=AMPLE)

    assert tune(600).sizes == {"rounds": 600}
    assert tune(600, FAST).sizes == {"rounds": FAST}
    kept = store.read_text()
    assert tune(600, FAST, 900).sizes == {"rounds": FAST}
    assert store.read_text() == kept


def test_a_torn_journal_loses_only_its_last_line(store, no_flags):
    def tune(trials):
        function = sized(*range(SLOW * 9, SLOW * 9 + 4))
        return pl.autotune(function, (X,), store=store, space=no_flags, seconds=AMPLE, trials=trials)

    tune(2)
    (path,) = Store(store).folder.glob("trials/*")
    path.write_text("\n".join(path.read_text().splitlines()[:-1])[:-9])
    result = tune(None)
    assert (result.resumed_trials, result.trials) == (1, 3)
    assert len(Journal(Store(store), path).trials) == 4


def test_every_kind_of_argument_reaches_the_worker_as_it_was_given():
    def step(state, unused, key, power, *, scale, mask):
        noise = jax.random.normal(key, (3,), jnp.bfloat16)
        return {"w": state["w"] ** power * scale + jnp.where(mask, noise, 0)}

    function = jax.jit(step, static_argnums=3, donate_argnums=0)
    weights, mask = np.arange(3, dtype=np.float32), np.array([True, False, True])
    workload = capture_call(function, ({"w": weights}, X, jax.random.key(7), 2), {"scale": 0.5, "mask": mask})
    key = np.array([0, 7], np.uint32)
    assert workload.example == tuple(x.tobytes() for x in (weights, key, mask, np.float32(0.5)))
    assert [kind.donated for kind in workload.program.inputs] == [True, False, False, False]
    for each in (workload, TuningWorkload(workload.capture)):
        assert TrialRunner(TuningWorkers(), each).compare([IDLE], 0)[0].ok


def test_made_up_inputs_avoid_nan_and_a_program_of_nan_is_refused():
    logs = capture_call(lambda x, rounds=1: jnp.log(x), (X,), {}).capture
    assert TrialRunner(TuningWorkers(), TuningWorkload(logs)).compare([IDLE], 0)[0].ok
    with pytest.raises(pl.PlacementError, match="no finite output"):
        TrialRunner(TuningWorkers(), capture_call(jnp.log, (-1 - X,), {}))


def test_the_users_own_compiler_options_are_not_searched(store, tmp_path):
    space = tmp_path / "space.toml"
    space.write_text("builtin = false\n[cpu]\nxla_cpu_prefer_vector_width = [128]\n")
    function = jax.jit(settle, compiler_options={"xla_cpu_prefer_vector_width": 256})
    assert pl.autotune(function, (X,), store=store, space=space).trials == 0


def test_the_installed_compiler_takes_the_cpu_space(cli):
    rows = cli("tune", "flags", "--numerics", "--json").json["flags"]
    assert "xla_cpu_enable_fast_math" in {row["flag"] for row in rows if not row["refusal"]}


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "give a MODEL"),
        ("staus", "did you mean 'status'"),
        ("zoo:jax-lstm", "--store"),
        ("zoo:jax-lsmt --store STORE", "did you mean 'jax-lstm'"),
        ("model.onnx --store STORE", "model.onnx: the tuner takes a JAX program"),
        ("zoo:jax-lstm --store STORE --strategy anneel", "did you mean 'anneal'"),
        ("zoo:jax-lstm --store STORE --every 5", "only for `recheck`"),
        ("zoo:jax-lstm --store STORE/deeper", "does not exist"),
        ("--records STORE --store STORE", "no job has recorded here"),
        ("recheck --store STORE", "tuned.jsonl"),
        ("reproduce STORE", "tuned.jsonl"),
    ],
)
def test_bad_input_is_named_and_leaves_no_store(cli, store, words, message):
    outcome = cli("tune", *(word.replace("STORE", str(store)) for word in words.split()))
    assert (outcome.status, message in outcome.err, store.exists()) == (2, True, False), outcome.err


def test_a_flag_that_the_compiler_lacks_and_a_file_that_is_no_store_are_refused(cli, store, tmp_path):
    space = tmp_path / "space.toml"
    space.write_text("builtin = false\n[cpu]\nxla_no_such_flag = [true]\n")
    outcome = cli("tune", f"{FILE}:quick", "--store", store, "--space", space)
    assert (outcome.status, "space.toml" in outcome.err, "xla_no_such_flag" in outcome.err) == (2, True, True)
    assert cli("tune", "flags", "--space", space).status == 1
    store.write_text(plan := json.dumps({"version": 1, "stages": []}))
    outcome = cli("tune", f"{FILE}:quick", "--store", store)
    assert (outcome.status, "not a tuning store" in outcome.err, store.read_text()) == (2, True, plan)
