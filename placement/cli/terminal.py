"""What the commands print: results on stdout, notes and progress on stderr, users' text as plain text."""

import json
import math
import shutil
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from placement.graphs.support import progress
from placement.graphs.support.text import printable

QUIET_SECONDS = 2.0
LOG_EVERY_SECONDS = 5.0
CLEAR_LINE = "\r\x1b[K"

_screen = threading.Lock()


def _write(text: str, stream: Any) -> None:
    with _screen:
        if sys.stderr.isatty():
            print(CLEAR_LINE, end="", file=sys.stderr, flush=True)
        encoding = getattr(stream, "encoding", None) or "utf-8"
        print(text.encode(encoding, "backslashreplace").decode(encoding), file=stream, flush=True)


def say(text: object = "") -> None:
    _write(printable(text), sys.stdout)


def note(text: object) -> None:
    _write(printable(text), sys.stderr)


def say_json(result: Mapping[str, Any]) -> None:
    _write(json.dumps(_strict(result), indent=2, allow_nan=False), sys.stdout)


def _strict(value: Any) -> Any:
    """JSON has no NaN or infinity, and knows no NumPy types."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, Mapping):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def say_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(Text(printable(title)), overflow="fold") for title in header)
    table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    console = Console(width=None if sys.stdout.isatty() else 240)
    with console.capture() as drawn:
        console.print(table)
    _write("\n".join(line.rstrip() for line in drawn.get().splitlines()), sys.stdout)


@contextmanager
def showing_progress() -> Iterator[None]:
    """Once work has taken two seconds, show its latest report: in place on a terminal, else as log lines."""
    latest = ["working"]
    finished = threading.Event()
    started = time.monotonic()
    stream = sys.stderr

    def remember(status: str) -> None:
        latest[0] = status

    def show() -> None:
        wait = QUIET_SECONDS
        while not finished.wait(wait):
            line = printable(f"[{time.monotonic() - started:3.0f} s] {latest[0]}")
            with _screen:
                if stream.isatty():
                    width = shutil.get_terminal_size().columns - 1
                    print(CLEAR_LINE + line[:width], end="", file=stream, flush=True)
                else:
                    print(line, file=stream, flush=True)
            wait = 0.5 if stream.isatty() else LOG_EVERY_SECONDS

    painter = threading.Thread(target=show, daemon=True)
    painter.start()
    try:
        with progress.listening(remember):
            yield
    finally:
        finished.set()
        painter.join()
        if stream.isatty():
            print(CLEAR_LINE, end="", file=stream, flush=True)
