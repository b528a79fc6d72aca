"""Where each op is drawn: left to right in the order of the data, and in the band of its device."""

from collections import defaultdict

import numpy as np

from placement.graphs.graph import Graph

MAX_ROWS = 5  # of one device; more ops that could run at once spill into later columns


def lay_out(graph: Graph, device_of: np.ndarray) -> tuple[list[int], list[int]]:
    """Each op's column, which is right of all its parents', and its row in its device's band."""
    g, devices = graph.arrays, device_of.tolist()
    taken: dict[tuple[int, int], set[int]] = defaultdict(set)
    skips: dict[tuple[int, int], int] = {}  # (device, full column) -> a later column to try
    columns: list[int] = []
    rows: list[int] = []
    for op, device in enumerate(devices):
        parents = g.parents[g.parent_ptr[op] : g.parent_ptr[op + 1]].tolist()
        passed = [max((columns[parent] + 1 for parent in parents), default=0)]
        while (device, passed[-1]) in skips:
            passed.append(skips[device, passed[-1]])
        column = passed.pop()
        skips.update({(device, full): column for full in passed})
        cell = taken[device, column]
        wish = min((rows[parent] for parent in parents if devices[parent] == device), default=0)
        row = min(set(range(MAX_ROWS)) - cell, key=lambda free: (abs(free - wish), free))
        cell.add(row)
        if len(cell) == MAX_ROWS:
            skips[device, column] = column + 1
        columns.append(column)
        rows.append(row)
    return columns, rows
