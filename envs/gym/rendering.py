"""An episode's schedule as a Gantt chart, in text or in pixels. Its times are predicted."""

from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from placement.envs.problem.problem import Problem
from placement.envs.simulator import plan_from, simulate
from placement.envs.simulator.growing.state import NONE, Growing
from placement.envs.simulator.schedule import op_starts
from placement.graphs.support.text import format_seconds, printable

RENDER_MODES = ("ansi", "rgb_array")
CELLS, NAME_LETTERS = 80, 12
# In pixels. Video encoders want a frame's sides to be multiples of 16.
WIDTH, LINE, MARGIN, NAME_WIDTH, FONT_SIZE = 800, 32, 8, 104, 12
BLUES = ("#0072b2", "#3a94c9")  # in turns, so that neighbours stay apart


class Gantt(NamedTuple):
    """Each array is (ops,), and times are in seconds."""

    devices: np.ndarray  # NONE for an op that is not placed
    starts: np.ndarray
    ends: np.ndarray


def empty_gantt(problem: Problem) -> Gantt:
    return Gantt(np.full(len(problem.graph), NONE), *np.zeros((2, len(problem.graph))))


def placed_gantt(problem: Problem, devices: np.ndarray, order: np.ndarray | None) -> Gantt:
    starts = op_starts(problem, simulate(problem, plan_from(problem, devices, order)))
    return Gantt(devices, starts, starts + problem.seconds[np.arange(len(devices)), devices])


def growing_gantt(grown: Growing) -> Gantt:
    """One that grows from the outputs is turned round, so that time runs to the right."""
    devices, starts, ends = (grown.ops[name] for name in ("placed_on", "start", "finish"))
    if grown.way.backward:
        last = ends.max(where=devices != NONE, initial=0.0)
        starts, ends = last - ends, last - starts
    return Gantt(devices, starts, ends)


def _length(gantt: Gantt) -> float:
    return float(gantt.ends.max(where=gantt.devices != NONE, initial=0.0))


def _one_line(name: str) -> str:
    return printable(name).replace("\n", "\\n")


def _title(problem: Problem, gantt: Gantt) -> str:
    placed = f"{(gantt.devices != NONE).sum():,} of {len(problem.graph):,} ops"
    return f"{placed} in {format_seconds(_length(gantt))} predicted: {_one_line(problem.graph.name)}"


def _bars(problem: Problem, gantt: Gantt, device: int, cells: int) -> Iterator[tuple[str, int, int]]:
    """Each op of a device from left to right: its name, its first cell, and its length of one or more."""
    ops, scale = np.flatnonzero(gantt.devices == device), cells / (_length(gantt) or 1.0)
    for op in ops[np.lexsort((gantt.ends[ops], gantt.starts[ops]))].tolist():
        first = min(round(gantt.starts[op] * scale), cells - 1)
        yield _one_line(problem.graph.ops[op].name), first, max(1, round(gantt.ends[op] * scale) - first)


def as_text(problem: Problem, gantt: Gantt) -> str:
    """A line for each device. An op reads `|name===`, and idle time is dots."""
    names = [_one_line(name)[:NAME_LETTERS] for name in problem.cluster.names]
    lines = [_title(problem, gantt)]
    for device, device_name in enumerate(names):
        cells = ["."] * CELLS
        for name, first, length in _bars(problem, gantt, device, CELLS):
            cells[first : first + length] = f"|{name}".ljust(length, "=")[:length]
        lines.append(f"{device_name:{max(map(len, names))}} {''.join(cells)}")
    return "\n".join(lines) + "\n"


@cache
def _font() -> Any:
    from PIL import ImageFont

    return ImageFont.load_default(FONT_SIZE)


def as_pixels(problem: Problem, gantt: Gantt, rows: int) -> np.ndarray:
    """(height, width, 3) bytes, with room for `rows` devices, so that all frames have one size."""
    from PIL import Image, ImageDraw

    image = Image.new("RGB", (WIDTH, LINE * (rows + 1)), "white")
    draw, font = ImageDraw.Draw(image), _font()
    draw.text((MARGIN, MARGIN), _title(problem, gantt), "black", font)
    for device, device_name in enumerate(problem.cluster.names):
        top, bottom = LINE * (device + 1), LINE * (device + 2) - MARGIN
        draw.text((MARGIN, top + 4), _one_line(device_name)[:NAME_LETTERS], "black", font)
        draw.rectangle((NAME_WIDTH, top, WIDTH - MARGIN - 1, bottom), "#eeeeee")
        bars = _bars(problem, gantt, device, WIDTH - MARGIN - NAME_WIDTH)
        for turn, (name, first, length) in enumerate(bars):
            left = NAME_WIDTH + first
            draw.rectangle((left, top, left + length - 1, bottom), BLUES[turn % 2])
            if length > FONT_SIZE and font.getlength(name) + 4 <= length:
                draw.text((left + 2, top + 4), name, "white", font)
    return np.array(image)
