"""Users' text and our quantities, made safe and readable for terminals and spreadsheets."""

import csv
import io
from collections.abc import Mapping, Sequence


def printable(text: object) -> str:
    """Escape control characters, so that a name cannot steer a terminal."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(text))


def csv_cell(value: object) -> object:
    """Mark text that a spreadsheet would otherwise run as a formula."""
    risky = isinstance(value, str) and value.lstrip(" ").startswith(("=", "+", "-", "@", "\t", "\r", "\n"))
    return f"'{value}" if risky else value


def to_csv(rows: Sequence[Mapping[str, object]]) -> str:
    """The first row's keys are the header."""
    text = io.StringIO()
    csv.writer(text).writerows([*rows[:1], *(map(csv_cell, row.values()) for row in rows)])
    return text.getvalue()


def format_seconds(seconds: float) -> str:
    if 0 < abs(seconds) < 1e-3:
        return f"{seconds * 1e6:.1f} us"
    if abs(seconds) < 1:
        return f"{seconds * 1e3:.2f} ms"
    return f"{seconds:.2f} s" if abs(seconds) < 10 else f"{seconds:.1f} s"


def format_bytes(count: float) -> str:
    for unit, size in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if count >= size:
            return f"{count / size:.4g} {unit}"
    return f"{count:.0f} B"
