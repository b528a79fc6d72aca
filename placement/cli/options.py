"""Flags and value types that several commands share."""

import argparse
import math
import os

from placement.graphs.errors import InputError


def positive_int(text: str) -> int:
    if not text.strip().isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number of 1 or more, not {text!r}")
    return int(text)


def positive_float(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number above 0, not {text!r}")


def seed(text: str) -> int:
    if not text.strip().isdecimal() or int(text) >= 2**32:
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 to 2^32 - 1, not {text!r}")
    return int(text)


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the result as JSON")


def add_seed(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--seed", type=seed, default=0, metavar="N", help="random seed (default 0)")


def add_ray(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--ray", metavar="ADDRESS", help="run the workers on this Ray cluster (default: local processes)"
    )


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name.strip():
        raise argparse.ArgumentTypeError(f"expected NAME=N, not {text!r}")
    return name.strip(), positive_int(size)


def add_model(parser: argparse.ArgumentParser, several: bool = False) -> None:
    parser.add_argument(
        "models" if several else "model",
        nargs="+" if several else None,
        metavar="MODEL",
        help="a model or profile file, zoo:NAME, or file.py:function",
    )
    add_dim(parser)


def add_dim(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dim",
        type=_dimension,
        action="append",
        default=[],
        metavar="NAME=N",
        help="fix a symbolic dimension; may repeat",
    )


def add_cluster(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--cluster", metavar="FILE", help="the devices, as TOML (default: this machine's)")
    parser.add_argument("--profile", metavar="FILE", help="take costs from a file of `placement profile`")
    parser.add_argument(
        "--inputs", metavar="FILE", help="example inputs as .npz (default: seeded random ones)"
    )


def add_plan(parser: argparse.ArgumentParser) -> None:
    """The arguments of a command that takes MODEL PLAN."""
    add_model(parser)
    parser.add_argument("plan", metavar="PLAN", help="a plan file, saved or written by hand")
    add_cluster(parser)


def add_objective(parser: argparse.ArgumentParser, default: str | None = "latency") -> None:
    parser.add_argument(
        "--objective",
        choices=("latency", "throughput"),
        default=default,
        help="the time of one request, or the period of a pipeline of many",
    )


def add_budget(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--budget", type=positive_int, metavar="N", help="most simulator evaluations")
    parser.add_argument("--seconds", type=positive_float, metavar="S", help="most search time")


def check_not_input(output: str, *inputs: str | None) -> None:
    """Refuse to write over a file that the command reads."""
    for given in inputs:
        if given and os.path.isfile(given) and os.path.isfile(output) and os.path.samefile(given, output):
            raise InputError(f"{output}: is an input of this command; choose another name for the output")
