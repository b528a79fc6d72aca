"""The runner's two errors, and the wording of their messages."""

import re
from collections.abc import Iterable


class RefusedError(ValueError):
    """A request or a setting that the model cannot take."""


class RunError(RuntimeError):
    """A runtime could not load or run a stage."""


def listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, names)) or "none"


def one_line(error: Exception) -> str:
    """A runtime's message, without the source locations that OpenVINO wraps it in."""
    lines = [line.strip(" -") for line in str(error).splitlines()]
    kept = [line for line in lines if line and not re.match(r"Exception from |Check '.*' failed at ", line)]
    return " ".join(kept)[:400] or str(error).strip()[:400]
