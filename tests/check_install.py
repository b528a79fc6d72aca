"""Install as a user would, into a new environment outside the checkout. Slow: `make test-install` runs it.

It gets the newest libraries that setup.cfg allows. PLACEMENT_USER_PYTHON picks the Python.
"""

import json
import os
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.conftest import ROOT
from tests.envs.measure.workers.ray_cluster import ISOLATED

ENV = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and "TELEMETRY" not in name}
MODEL = "zoo:two-tower-lstm"
FRAMEWORK_TESTS = (  # they reach the private parts of torch and jax
    "tests/graphs/formats/test_programs.py",
    "tests/envs/executors/test_ranged.py",
    "tests/placement/tune/jobs/test_jit.py",
    "tests/placement/test_changed_modules.py",
)


def run(*words, cwd=None):
    env = {name: value for name, value in ENV.items() if name != "CI"}  # some libraries stay quiet in CI
    done = subprocess.run(list(map(str, words)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a user é")
    run("git", "clone", ROOT, folder / "clone")
    run(sys.executable, "-m", "build", "--outdir", folder, folder / "clone")  # the wheel comes from the sdist
    run(os.environ.get("PLACEMENT_USER_PYTHON") or sys.executable, "-m", "venv", folder / "venv")
    pip(folder, *folder.glob("*.whl"))
    ENV["PLACEMENT_CACHE"] = str(folder / "cache")
    yield folder
    shutil.rmtree(folder / "venv")  # on Linux, torch brings gigabytes of CUDA


def pip(home, *words):
    run(home / "venv/bin/python", "-m", "pip", "install", "--no-compile", *words)


def place(home, *words):
    return json.loads(
        run(home / "venv/bin/placement", "place", *words, "-o", "plan.json", "--json", cwd=home)
    )


def check_main_job_and_shipped_policy(home):
    assert place(home, MODEL)["measured_seconds"] > 0
    assert json.loads(run(home / "venv/bin/placement", "run", MODEL, "plan.json", "--json", cwd=home))[
        "outputs_match"
    ]
    cluster = ROOT / "examples/clusters/four-gpus.toml"
    found = place(home, "family:nmt/test/0", "--cluster", cluster, "--method", "pretrained")
    assert found["predicted_seconds"] < found["baseline_predicted_seconds"]


def test_the_wheel_holds_the_whole_tree_under_one_name(home):
    tracked = run("git", "ls-files", "placement", "graphs", "envs", cwd=home / "clone").splitlines()
    expected = {name if name.startswith("placement/") else f"placement/{name}" for name in tracked}
    shipped = {name for name in zipfile.ZipFile(*home.glob("*.whl")).namelist() if ".dist-info/" not in name}
    assert shipped == expected - {"placement/graphs", "placement/envs"}


def test_from_the_wheel(home):
    check_main_job_and_shipped_policy(home)


def attempts(home, script):
    """Connections, datagrams and unroutable packets, counted in a namespace with only loopback."""
    lines = run(*ISOLATED, "sh", "-ec", f"{script} >/dev/null; cat /proc/net/snmp", cwd=home).splitlines()
    pairs = zip(lines[::2], lines[1::2], strict=True)
    counts = {n.split()[0] + key: x for n, v in pairs for key, x in zip(n.split(), v.split(), strict=True)}
    return sum(int(counts[key]) for key in ("Ip:OutNoRoutes", "Tcp:ActiveOpens", "Udp:OutDatagrams"))


def test_the_demo_attempts_no_connection(home):
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("`unshare` and `ip` cannot make a network namespace here")
    to_itself = (
        "from socket import *; s = create_server(('127.0.0.1', 0)); create_connection(s.getsockname())"
    )
    assert attempts(home, f'venv/bin/python -c "{to_itself}"') == 1
    demo = [
        f"place {MODEL} --method structure-aware -o plan.json",
        f"run {MODEL} plan.json",
        f"report {MODEL} plan.json -o r.html",
    ]
    assert attempts(home, " >/dev/null; ".join(f"venv/bin/placement {words}" for words in demo)) == 0


def test_the_newest_torch_and_jax(home):
    pip(home, f"{next(home.glob('*.whl'))}[jax]", "pytest", "hypothesis")
    run(home / "venv/bin/python", "-m", "pytest", "-q", *FRAMEWORK_TESTS, cwd=home / "clone")


def test_from_a_git_url(home):
    pip(home, "--force-reinstall", "--no-deps", f"git+{ROOT.as_uri()}")
    check_main_job_and_shipped_policy(home)
