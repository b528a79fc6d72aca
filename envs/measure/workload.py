"""Which inputs a plan is run on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from placement.envs.executors.interface import Executor, Values
from placement.graphs.graph import Graph


@dataclass(frozen=True)
class Workload:
    """By default the user's example inputs, or seeded ones at the top of any range."""

    sizes: tuple[tuple[str, int], ...] = ()  # of ranged dimensions
    varied_along: str | None = None  # a dimension whose rows are made to differ widely

    def inputs(self, graph: Graph, executor: Executor) -> Values:
        if self.sizes:
            inputs = executor.example_inputs(sizes=dict(self.sizes))
        else:
            inputs = graph.source.inputs or executor.example_inputs()
        return inputs if self.varied_along is None else varied_rows(graph, inputs, self.varied_along)


EXAMPLE = Workload()


def varied_rows(graph: Graph, inputs: Values, dim: str) -> dict[str, Any]:
    """An ONNX model's inputs with rows that differ: floats get a scale for each, and masks a length."""
    from placement.graphs.rewrites.rows.analysis import input_axes

    varied = dict(inputs)
    for name, axis in input_axes(graph.source.model, dim).items():
        if name not in inputs:
            continue
        rows = np.moveaxis(inputs[name], axis, -1)
        if "mask" not in name.lower() and rows.dtype.kind == "f":
            rows = rows * np.geomspace(0.25, 4, rows.shape[-1])
        elif "mask" in name.lower() and rows.ndim == 2 and rows.all():
            rows = np.arange(len(rows))[:, None] < np.linspace(len(rows), 1, rows.shape[-1])
        varied[name] = np.ascontiguousarray(np.moveaxis(rows, -1, axis), inputs[name].dtype)
    return varied
