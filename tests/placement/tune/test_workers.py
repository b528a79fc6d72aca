"""The tuner with real worker processes."""

import json
import os
import subprocess
import sys
import time

from placement.tune.failures import Failures, read_failure, workload_of
from placement.tune.jobs.store import CompilerSettings, Store
from placement.tune.journal import Journal
from placement.tune.runner import TrialRunner
from placement.tune.workers import TuningWorkers
from placement.tune.workload import capture_call
from tests.placement.tune.programs import FAST, FILE, HUNG, WRONG, X, sized

ABORTS = CompilerSettings({"xla_unsupported_crash_on_hlo_pass_noop_change": True})
OVERWRITES_INPUTS = CompilerSettings({"xla_disable_all_hlo_passes": True})


def test_a_killed_tuner_resumes_and_its_confirmed_result_is_then_cached(cli, store, no_flags):
    words = [
        "tune",
        f"{FILE}:many",
        "--store",
        store,
        "--space",
        no_flags,
        "--strategy",
        "exhaustive",
        "--json",
    ]
    words += ["--seconds", 1e5]
    env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}

    def trials():
        return [trial for journal in Journal.all_in(Store(store)) for trial in journal.trials]

    with subprocess.Popen([sys.executable, "-m", "placement", *map(str, words)], env=env) as tuner:
        while not trials():
            assert tuner.poll() is None
            time.sleep(0.02)
        tuner.kill()
    finished = len(trials())
    result = cli(*words).json
    assert (result["resumed_trials"], result["trials"], result["cached"]) == (finished, 21 - finished, False)
    assert len({trial.settings.key for trial in trials()}) == len(trials()) == 21
    assert result["sizes"] == {"rounds": FAST}
    assert result["speedup"] > result["evidence"]["speedup_at_least"] > 1
    assert json.loads(store.read_text().splitlines()[1])["evidence"] == result["evidence"]
    again = cli(*words).json
    assert (again["cached"], again["speedup"], again["trials"]) == (True, result["speedup"], 0)


def test_a_crash_a_hang_and_wrong_numbers_are_kept_and_blame_no_other_candidate(store):
    workload = capture_call(sized(FAST, WRONG, HUNG), (X,), {})
    fast, wrong, hung = (CompilerSettings(sizes={"rounds": rounds}) for rounds in (FAST, WRONG, HUNG))
    with TuningWorkers(timeout=1000) as workers:
        failures = Failures(Store(store), workload, workers.target, keep_data=True)
        runner = TrialRunner(workers, workload, failures.keep)
        timings = runner.screen([ABORTS, OVERWRITES_INPUTS, wrong, fast], 0)
        assert [timing.status for timing in timings] == ["crash", "wrong", "wrong", "ok"]
        runner.run_timeout = 0.5
        assert runner.screen([hung], 0)[0].status == "timeout"
    kept = [read_failure(path) for path in failures.paths]
    assert [failure.settings for failure in kept] == [ABORTS, OVERWRITES_INPUTS, wrong, hung]
    assert "hlo_pass_pipeline" in kept[0].details
    assert workload_of(kept[0], failures.paths[0].parent) == workload
