"""The real llama.cpp on Mesa's software Vulkan devices, which show memory and nothing of speed."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path

HOW = "needs llama.cpp on PATH (conda-forge has it) and Mesa's Vulkan driver (Debian: mesa-vulkan-drivers)"
MIB = 2**20


def environment():
    drivers = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    plain = {key: value for key, value in os.environ.items() if not key.startswith("LLAMA_ARG_")}
    return plain | {"VK_ICD_FILENAMES": ":".join(map(str, drivers)), "GGML_VK_VISIBLE_DEVICES": "0,0,0,0"}


def run(program, *words, env=None):
    command = [program, *map(str, words)]
    done = subprocess.run(command, env=environment() | (env or {}), capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stderr[-2000:]}"
    return done.stdout


@cache
def free_mib():
    """What each Vulkan device says that it has; 0 without llama.cpp or the driver."""
    listed = run("llama-fit-params", "--list-devices") if shutil.which("llama-fit-params") else ""
    return int(match[1]) if (match := re.search(r"Vulkan1: .* (\d+) MiB free", listed)) else 0


def use(monkeypatch, gpus=2):
    """From here on, this process's llama.cpp has so many software GPUs."""
    monkeypatch.setenv("VK_ICD_FILENAMES", environment()["VK_ICD_FILENAMES"] if gpus else os.devnull)
    monkeypatch.setenv("GGML_VK_VISIBLE_DEVICES", ",".join("0" * gpus))


def hide(monkeypatch):
    folders = os.environ["PATH"].split(os.pathsep)
    kept = [folder for folder in folders if not shutil.which("llama-fit-params", path=folder)]
    monkeypatch.setenv("PATH", os.pathsep.join(kept))


def count(model, arguments, env=None):
    """Each device's MiB of weights, cache and working memory, rounded down."""
    arguments = arguments[: arguments.index("--cache-ram")] if "--cache-ram" in arguments else arguments
    rows = map(
        str.split, run("llama-fit-params", "-m", model, "-fitp", "on", *arguments, env=env).splitlines()
    )
    return {"CPU" if name == "Host" else name: tuple(map(int, figures)) for name, *figures in rows}
