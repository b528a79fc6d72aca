"""One process owns an accelerator, for profiling and for tuning."""

import json
import os
import subprocess
import sys

from tests.conftest import ROOT
from tests.placement.tune.programs import FAST, FILE

OWNER = f"""
import json, os, subprocess, sys
import jax
jax.devices()
import placement as pl
from placement.envs.executors import unsplit_plan
from placement.envs.executors.traced import jax_backend
from placement.envs.measure.stopwatch import Stopwatch
from placement.tune import confirmation, search
from tests.placement.tune.programs import quick

search.SECONDS_A_TRIAL = search.MAX_SECONDS_A_STEP = confirmation.LONGEST_TIMING = 0
graph, devices = pl.load_graph({f"{FILE}:quick"!r}), jax_backend.find_devices()
with Stopwatch(graph, pl.Cluster(devices)) as stopwatch:
    outcome = stopwatch.outputs(unsplit_plan(graph, devices[0].name))
seen = {{"device": devices[0].target, "error": outcome.error}}
tuned = pl.autotune(*quick(), store="tuned.jsonl", space=sys.argv[1], seconds=1e5)
seen |= {{"sizes": tuned.sizes, "processes": tuned.evidence.processes, "refused": os.path.exists("refused")}}
rival = subprocess.run([sys.executable, "-m", "placement", "tune", "flags"], capture_output=True, text=True)
print(json.dumps(seen | {{"rival": [rival.returncode, rival.stderr]}}))
"""


def test_the_owner_of_a_tpu_starts_no_worker_on_it_and_a_rival_does_not_fall_back(tmp_path, no_flags):
    path = os.pathsep.join([str(ROOT), str(ROOT / "tests" / "pretend_tpu"), *sys.path])
    env = os.environ | {"JAX_PLATFORMS": "", "PRETEND_TPU": str(tmp_path), "PYTHONPATH": path}
    done = subprocess.run(
        [sys.executable, "-c", OWNER, no_flags], cwd=tmp_path, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    status, message = seen.pop("rival")
    assert seen == {
        "device": "tpu:0",
        "error": "",
        "sizes": {"rounds": FAST},
        "processes": 1,
        "refused": False,
    }
    assert (status, "another process holds the TPU" in message) == (1, True), message
