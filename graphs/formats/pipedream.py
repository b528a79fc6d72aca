"""PipeDream's layer profiles: a line for each layer with its recorded times, then a line for each edge.

An op takes its layer's forward time.
"""

import math
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from placement.graphs.graph import Graph, Op, Source, Tensor, check_size
from placement.graphs.support.errors import InputError
from placement.graphs.support.files import PathLike, naming, read_text

MARKER = "forward_compute_time"
FIELDS = (MARKER, "backward_compute_time", "activation_size", "parameter_size")


def read_pipedream(path: PathLike) -> Graph:
    with naming(path):
        text = read_text(path)
        check_size(text.count(MARKER))
        ops, tensors = [], []
        weights: dict[str, int] = {}
        parents = defaultdict(set)
        for number, line in enumerate(text.split("\n"), 1):
            parts = [part.strip() for part in re.split(r"\s--\s", line)]
            if parts == [""]:
                continue
            if (len(parts) == 2 and not line[0].isspace() and "(" in parts[1]) or len(parts) == 1:
                raise InputError(f"line {number} is neither a layer nor an edge; is the file cut short?")
            if len(parts) == 2:
                parents[parts[1]].add(parts[0])
                continue
            op, activation, parameters = _layer(parts, number)
            ops.append(op)
            tensors.append(Tensor(op.name, activation))
            weights.update(dict.fromkeys(op.weights, parameters))
        _check_edges(ops, parents)
        return Graph(
            (replace(op, inputs=tuple(sorted(parents.get(op.name, ())))) for op in ops),
            tensors,
            weights=weights,
            name=Path(path).stem,
            source=Source("pipedream", origin=str(path)),
            canonical=True,
        )


def _layer(parts: list[str], line: int) -> tuple[Op, int, int]:
    """The op, and the bytes of its output and of its weights, which are both named after it."""
    name, description = parts[:2]
    forward, backward, activation, parameters = _figures(", ".join(parts[2:]), line)
    if description.startswith("Input"):  # its recorded time is that of loading data
        description, forward, backward = "Input", 0.0, 0.0
    op = Op(
        name,
        description.partition("(")[0].strip(),
        outputs=(name,),
        weights=(name,) if parameters else (),
        seconds=forward / 1e3,
        backward_seconds=backward / 1e3,
    )
    return op, round(activation), round(parameters)


def _figures(text: str, line: int) -> list[float]:
    given = {key.strip(): value for key, _, value in (part.partition("=") for part in text.split(","))}
    figures = []
    for field in FIELDS:
        if field not in given:
            raise InputError(f"line {line} has no {field}; is the file cut short?")
        try:
            parts = [float(part) for part in given[field].strip("[] \t").split(";")]
        except ValueError:
            parts = [math.nan]
        if not (min(parts) >= 0 and math.isfinite(sum(parts))):
            raise InputError(f"line {line}: {field} is {given[field]!r}, not a number of 0 or more")
        figures.append(sum(parts))
    return figures


def _check_edges(ops: list[Op], parents: dict[str, set[str]]) -> None:
    names = {op.name for op in ops}
    for child, sources in parents.items():
        if missing := ({child} | sources) - names:
            raise InputError(f"an edge names {min(missing)!r}, which has no layer line")
