"""A real Ray cluster of two nodes, inside a network namespace that has nothing but loopback."""

import contextlib
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

# The process namespace ends whatever Ray leaves behind. The private mount hides the name servers from it.
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SET_UP = "ip link set lo up && mount --bind /dev/null /etc/resolv.conf"
ISOLATED = [*UNSHARE, "sh", "-c", f'{SET_UP} && "$@"', "sh"]


def run_isolated(module):
    """Run `python -m module` where no other host can be reached, and return what it prints."""
    pytest.importorskip("ray")
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray runs only in a network namespace, and `unshare` and `ip` cannot make one here")
    with tempfile.TemporaryDirectory() as home:  # a short path, since Ray's sockets go below it
        # Without this file the head asks cloud metadata servers where it runs, even with reports off.
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 0\n")
        env = {
            name: value
            for name, value in os.environ.items()
            if not name.startswith(("RAY_", "OMP_", "CUDA_"))
        } | {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: use loopback, seek no outer address
            "RAY_health_check_timeout_ms": "600000",  # a busy node is not dead; a dead one refuses at once
            "RAY_health_check_period_ms": "500",
            "RAY_enable_worker_prestart": "0",
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        }
        command = [*ISOLATED, sys.executable, "-m", module]
        done = subprocess.run(command, env=env, cwd=home, capture_output=True, text=True, timeout=1800)
    assert done.returncode == 0, done.stderr
    return done.stdout


@contextlib.contextmanager
def two_nodes():
    """One core on the head, and two on a node that also has the resource "second" and claims a GPU."""
    assert [name for _, name in socket.if_nameindex()] == ["lo"], "not in a namespace of its own"
    import ray
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    common = {"node_ip_address": "127.0.0.1", "include_log_monitor": False}
    try:
        cluster.add_node(num_cpus=1, resources={"TPU": 0}, include_dashboard=False, no_monitor=True, **common)
        cluster.add_node(num_cpus=2, num_gpus=1, resources={"TPU": 0, "second": 1}, **common)
        yield cluster
    finally:
        ray.shutdown()
        cluster.shutdown()
