"""Seconds for each command as the first one after installing, when nothing is compiled yet."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.common import add_data_option, cluster_file, data_file, print_table
from benchmarks.real_models import command

COMMANDS = ("place", "simulate", "report", "export", "compile_plan")
RUNNABLE = "zoo:two-tower-lstm"  # a profile can be neither exported nor run
COMPILE_PLAN = "import placement as pl; pl.compile_plan(pl.load_graph({!r}), pl.load_plan({!r})).close()"


def first_seconds(words):
    with tempfile.TemporaryDirectory() as empty:
        os.environ["NUMBA_CACHE_DIR"] = os.environ["PLACEMENT_CACHE"] = empty
        if words[0] == "export":
            return command(*words, "-o", Path(empty) / "deployed")
        if words[0] != "compile_plan":
            return command(*words)
        started = time.perf_counter()
        subprocess.run([sys.executable, "-c", COMPILE_PLAN.format(RUNNABLE, str(words[1]))], check=True)
        return time.perf_counter() - started


def rows(args, folder):
    model, plan = data_file(args.data, "pipedream/nasnetamobile.txt").absolute(), folder / "plan.json"
    cluster, runnable_plan = ("--cluster", cluster_file("four-gpus")), folder / "runnable.json"
    words = {
        "place": ("place", model, *cluster, "--budget", 20_000, "-o", folder / "searched.json"),
        "simulate": ("simulate", model, plan, *cluster),
        "report": ("report", model, plan, *cluster, "-o", folder / "report.html"),
        "export": ("export", RUNNABLE, runnable_plan, "--to", "onnx"),
        "compile_plan": ("compile_plan", runnable_plan),
    }
    for given, path in (((model, *cluster), plan), ((RUNNABLE, "--no-measure"), runnable_plan)):
        command("place", *given, "--method", "heft", "-o", path)
    for name in args.commands:
        yield name, f"{first_seconds(words[name]):.1f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commands", nargs="+", choices=COMMANDS, default=COMMANDS)
    add_data_option(parser)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        print_table(("Command", "Seconds"), rows(args, Path(folder)))


if __name__ == "__main__":
    main()
