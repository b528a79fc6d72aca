"""Flags and value types that several commands share."""

import argparse
import math
import os
import re
from pathlib import Path
from typing import Any

from placement.cli import language
from placement.graphs.rewrites.model_lists import SEPARATOR, listed_models
from placement.graphs.support.errors import InputError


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


Size = int | tuple[int, int]

# A name may hold any character but "=". A comma, semicolon or space after a size starts the next name.
_DIMENSION = re.compile(r"\s*(?P<name>[^=]+?)\s*=\s*(?P<low>\d+)(\s*:\s*(?P<high>\d+))?([,;\s]+|$)", re.ASCII)


def _dimensions(text: str) -> list[tuple[str, Size]]:
    found: list[tuple[str, Size]] = []
    position = 0
    while match := _DIMENSION.match(text, position):
        low, high = int(match["low"]), int(match["high"] or match["low"])
        if low > high:
            raise argparse.ArgumentTypeError(f"a range is LOW:HIGH, and {match[0].strip()!r} runs backwards")
        found.append((match["name"], low if low == high else (low, high)))
        position = match.end()
    if not found or position < len(text):
        raise argparse.ArgumentTypeError(f"expected NAME=N or NAME=LOW:HIGH in whole numbers, not {text!r}")
    return found


class _AddDimensions(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        sizes = dict(args.dim)
        for name, size in values:
            if sizes.setdefault(name, size) != size:
                raise argparse.ArgumentError(self, f"{name!r} is given two sizes; a range is {name}=LOW:HIGH")
        args.dim = list(sizes.items())


class _JoinModels(argparse.Action):
    def __call__(self, parser: Any, args: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        args.model = SEPARATOR.join(map(_at_home, values))


def add_model(parser: argparse.ArgumentParser, several: bool = False) -> None:
    """With `several`, `args.models` lists separate problems. Otherwise `args.model` names one request's."""
    text = "a model or profile file, hf:ORG/NAME[/FILE], zoo:NAME, or file.py:function"
    if several:
        parser.add_argument("models", nargs="+", metavar="MODEL", help=f"{text}; or a folder of them")
    else:
        text += "; several ONNX models run as one request"
        parser.add_argument("model", nargs="+", action=_JoinModels, metavar="MODEL", help=text)
    add_dim(parser)
    language.add_options(parser)


def add_dim(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dim",
        type=_dimensions,
        action=_AddDimensions,
        default=[],
        metavar="NAME=N",
        help="the size of a symbolic dimension, or NAME=LOW:HIGH for a range; may repeat",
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


def add_objective(parser: argparse.ArgumentParser) -> None:
    """If it is not given, it is that of the plan or the saved problem, or else latency."""
    parser.add_argument(
        "--objective",
        choices=("latency", "throughput"),
        help="the time of one request, or the period of a pipeline of many",
    )


def add_budget(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--budget", type=positive_int, metavar="N", help="most simulator evaluations")
    parser.add_argument("--seconds", type=positive_float, metavar="S", help="most search time")


def add_methods(parser: argparse.ArgumentParser, default: str) -> None:
    text = f"names, policy files or folders of them; may repeat (default {default})"
    parser.add_argument("--methods", "--method", action="append", metavar="A,B", help=text)


def add_runs(parser: argparse.ArgumentParser) -> None:
    """How often each method runs, and where."""
    parser.add_argument("--seeds", type=positive_int, default=3, metavar="N", help="how many (default 3)")
    add_seed(parser)
    parser.add_argument("--workers", type=positive_int, metavar="N", help="run in this many processes")
    add_ray(parser)


def check_not_input(output: str, *inputs: str | None) -> None:
    """Refuse to write over a file that the command reads."""
    for given in (path for name in inputs if name for path in listed_models(name)):
        if os.path.isfile(given) and os.path.isfile(output) and os.path.samefile(given, output):
            raise InputError(f"{output}: is an input of this command; choose another name for the output")


def holds_data(output: str) -> bool:
    return os.path.isfile(output) and os.path.getsize(output) > 0


def set_aside(output: str) -> str:
    """Where work that Ctrl-C cut short is saved, so that it does not replace an earlier, whole result."""
    stem, suffix = os.path.splitext(output)
    return f"{stem}.interrupted{suffix}"


def expand_home(args: argparse.Namespace) -> None:
    """A shell leaves the ~ of `--output=~/out` as it is."""
    for key, value in vars(args).items():
        setattr(args, key, [*map(_at_home, value)] if isinstance(value, list) else _at_home(value))


def _at_home(value: Any) -> Any:
    if isinstance(value, Path):
        return Path(os.path.expanduser(value))
    return os.path.expanduser(value) if isinstance(value, str) else value
