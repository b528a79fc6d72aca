"""What the benchmark scripts share. Run each from the repository's root: python -m benchmarks.NAME"""

import argparse
import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

ROOT = Path(__file__).parent.parent
RUNS = ROOT / "runs"  # raw results; not tracked


def add_data_option(parser: argparse.ArgumentParser) -> None:
    default = os.environ.get("PLACEMENT_DATA", ROOT.parent / "shared" / "data")
    parser.add_argument("--data", type=Path, default=default, help="folder of the public graphs and timings")


def data_file(folder: Path, name: str) -> Path:
    path = folder / name
    if not path.exists():
        print(f"skipped: {path} is absent; give --data or set PLACEMENT_DATA")
        sys.exit(0)
    return path


def cluster_file(name: str) -> Path:
    return ROOT / "examples" / "clusters" / f"{name}.toml"


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, a row as soon as it is ready."""
    print("| " + " | ".join(header) + " |\n|" + "---|" * len(header), flush=True)
    for row in rows:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
