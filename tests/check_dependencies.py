"""Check the dependencies that setup.cfg declares. Both parts need a package index, and neither runs in CI.

wheels             every dependency has a wheel for Windows, macOS on Arm and Linux, on each supported Python
lowest [TEST...]   the core tests pass with each dependency at its lower bound, in runs/lowest
"""

import argparse
import configparser
import os
import subprocess
import sys
import venv
from itertools import product
from pathlib import Path

ROOT = Path(__file__).parent.parent
PYTHONS = ("3.11", "3.12", "3.13", "3.14")
PLATFORMS = (
    "x86_64-pc-windows-msvc",
    "aarch64-apple-darwin",
    "aarch64-manylinux_2_35",
    "x86_64-manylinux_2_28",
)
OLDEST_MACOS = "14.0"
EXTRAS = ("jax", "plot", "ray", "tensorboard")
CORE_TESTS = (  # few enough to be quick, and each library is reached
    "tests/graphs/test_kernels.py",
    "tests/graphs/support/test_tensor_file.py",
    "tests/graphs/test_coarsening.py",
    "tests/envs/simulator/test_simulator.py",
    "tests/envs/gym/test_version0.py",
    "tests/placement/learn/test_version1.py",
    "tests/placement/placers/test_limits.py::test_pins_and_groups",
    "tests/envs/executors/test_serving.py",
    "tests/envs/executors/test_staged.py",
    "tests/envs/executors/test_accelerators.py",
    "tests/graphs/formats/test_onnx.py",
    "tests/graphs/formats/test_ir.py",
)


def declared(*extras):
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    lists = [
        setup["options"]["install_requires"],
        *(setup["options.extras_require"][name] for name in extras),
    ]
    return [line for text in lists for line in text.splitlines() if line]


def wheels(_):
    failed = 0
    for platform, python in product(PLATFORMS, PYTHONS):
        target = "--python-platform", platform, "--python-version", python
        done = subprocess.run(
            [sys.executable, "-m", "uv", "pip", "compile", "-", "--quiet", "--only-binary", ":all:", *target],
            input="\n".join(declared(*EXTRAS)),
            env=os.environ | {"MACOSX_DEPLOYMENT_TARGET": OLDEST_MACOS},
            capture_output=True,
            text=True,
        )
        print(f"{platform}, Python {python}: {done.stderr.strip() if done.returncode else 'ok'}", flush=True)
        failed += bool(done.returncode)
    return int(failed > 0)


def lowest(words):
    """PyTorch stays at the version in constraints.txt: on Linux any other brings gigabytes of CUDA."""
    folder = ROOT / "runs" / "lowest"
    venv.create(folder, with_pip=not folder.exists(), symlinks=os.name != "nt")
    python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
    pins = [line.replace(">=", "==") for line in declared() if not line.startswith("torch>")]
    install = [
        python,
        "-m",
        "pip",
        "install",
        "--quiet",
        "--no-compile",
        "--only-binary=:all:",
        "--requirement",
        "constraints.txt",
    ]
    subprocess.run([*install, *pins, "pytest", "hypothesis"], cwd=ROOT, check=True)
    tests = words if any(word.startswith("tests") for word in words) else [*CORE_TESTS, *words]
    env = os.environ | {"NUMBA_CACHE_DIR": str(folder / "kernels")}
    return subprocess.run([python, "-m", "pytest", "-q", *tests], cwd=ROOT, env=env).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("part", choices=("wheels", "lowest"))
    args, rest = parser.parse_known_args()
    sys.exit({"wheels": wheels, "lowest": lowest}[args.part](rest))
