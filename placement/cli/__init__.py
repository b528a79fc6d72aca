"""The `placement` command.

Each command is a module here with `configure(parser)` and `run(args) -> int`. Its docstring is its help:
a summary line, then examples. It imports heavy libraries inside `run`, so that `--help` stays quick.
"""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from placement import __version__
from placement.cli import options
from placement.cli.terminal import note, showing_progress
from placement.graphs.support.errors import InputError, PlacementError, unwrapping_interrupts

COMMANDS: tuple[str, ...] = (
    "place",
    "run",
    "simulate",
    "inspect",
    "devices",
    "profile",
    "compare",
    "train",
    "matrix",
    "export",
    "report",
    "rank",
    "tune",
)

DESCRIPTION = """Decide which op of a neural network runs on which device, run it, and measure the gain.

examples:
  placement place model.onnx -o plan.json
  placement run model.onnx plan.json
  placement place zoo:two-tower-lstm -o plan.json
"""


def build_parser() -> argparse.ArgumentParser:
    layout = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(prog="placement", description=DESCRIPTION, formatter_class=layout)
    parser.add_argument("--version", action="version", version=f"device-placement {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name in COMMANDS:
        module = importlib.import_module(f"placement.cli.{name}")
        text = module.__doc__ or name
        command = commands.add_parser(
            name, help=text.splitlines()[0], description=text, formatter_class=layout
        )
        command.set_defaults(run=module.run)
        module.configure(command)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    options.expand_home(args)
    # JAX would take 75% of each GPU as soon as it lists them, and leave little for the other runtimes.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    try:
        with showing_progress(), unwrapping_interrupts():
            return int(args.run(args))
    except PlacementError as error:
        note(f"error: {error}")
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        note("interrupted")
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        sys.stdout = None
        return 0
