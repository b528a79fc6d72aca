"""A graph as flat arrays, for compiled loops.

Ops are numbered as in Graph.ops. A pair `x_ptr`, `x` is a list of lists: row i is x[x_ptr[i]:x_ptr[i + 1]].
"""

from collections.abc import Iterable

import numpy as np

from placement.graphs.ops import Parts
from placement.graphs.support.garbage import without_collecting
from placement.graphs.support.structs import Struct


class GraphArrays(Struct):
    input_ptr: np.ndarray  # op -> the distinct tensors that it reads
    inputs: np.ndarray
    output_ptr: np.ndarray  # op -> the tensors that it makes
    outputs: np.ndarray
    reader_ptr: np.ndarray  # tensor -> the ops that read it
    readers: np.ndarray
    parent_ptr: np.ndarray  # op -> the distinct ops that it reads from
    parents: np.ndarray
    child_ptr: np.ndarray  # op -> the distinct ops that read from it
    children: np.ndarray
    weight_ptr: np.ndarray  # op -> its weights
    weights: np.ndarray
    producer: np.ndarray  # (tensors,) the op that makes it; -1 for a model input
    tensor_bytes: np.ndarray  # (tensors,) float64, in the order of Graph.tensors
    is_output: np.ndarray  # (tensors,) bool
    weight_bytes: np.ndarray  # (weights,) float64
    state_bytes: np.ndarray  # (ops,) float64

    @property
    def edges(self) -> np.ndarray:
        """(2, edges): each distinct producer above its consumer."""
        return np.stack([self.parents, row_numbers(self.parent_ptr)])

    @property
    def op_output_bytes(self) -> np.ndarray:
        return sum_rows(self.output_ptr, self.tensor_bytes[self.outputs])

    @property
    def op_input_bytes(self) -> np.ndarray:
        return sum_rows(self.input_ptr, self.tensor_bytes[self.inputs])

    @property
    def op_weight_bytes(self) -> np.ndarray:
        """A shared weight counts for each of its users."""
        return sum_rows(self.weight_ptr, self.weight_bytes[self.weights])

    @property
    def op_resident_share(self) -> np.ndarray:
        """Bytes of weights and state, with a shared weight split among its users."""
        users = np.bincount(self.weights, minlength=len(self.weight_bytes))
        return (
            sum_rows(self.weight_ptr, self.weight_bytes[self.weights] / users[self.weights])
            + self.state_bytes
        )

    @property
    def op_working_bytes(self) -> np.ndarray:
        """An op's inputs and outputs are live together."""
        return self.op_input_bytes + self.op_output_bytes


def row_numbers(ptr: np.ndarray) -> np.ndarray:
    """The row of each entry of a list of lists."""
    return np.repeat(np.arange(len(ptr) - 1, dtype=np.int32), np.diff(ptr))


def sum_rows(ptr: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(row_numbers(ptr), values, len(ptr) - 1).astype(np.float64)


def group_by(rows: np.ndarray, values: np.ndarray, row_count: int) -> tuple[np.ndarray, np.ndarray]:
    """A list of lists from (row, value) pairs, keeping their order within a row."""
    ptr = np.concatenate([[0], np.cumsum(np.bincount(rows, minlength=row_count))])
    return ptr.astype(np.int32), values[np.argsort(rows, kind="stable")].astype(np.int32)


def _number(rows: Iterable[Iterable[str]], names: Iterable[str]) -> tuple[np.ndarray, np.ndarray]:
    number = {name: index for index, name in enumerate(names)}
    ptr, values = [0], []
    for row in rows:
        values += [number[name] for name in dict.fromkeys(row)]
        ptr.append(len(values))
    return np.array(ptr, np.int32), np.array(values, np.int32)


@without_collecting()
def build_arrays(graph: Parts) -> GraphArrays:
    count = len(graph.ops)
    input_ptr, inputs = _number((op.inputs for op in graph.ops), graph.tensors)
    output_ptr, outputs = _number((op.outputs for op in graph.ops), graph.tensors)
    producer = np.full(len(graph.tensors), -1, np.int32)
    producer[outputs] = row_numbers(output_ptr)
    reader, maker = row_numbers(input_ptr), producer[inputs]
    child, parent = np.divmod(np.unique((reader.astype(np.int64) * count + maker)[maker >= 0]), count)
    model_outputs = set(graph.outputs or ())
    return GraphArrays(
        input_ptr,
        inputs,
        output_ptr,
        outputs,
        *group_by(inputs, reader, len(graph.tensors)),
        *group_by(child, parent, count),
        *group_by(parent, child, count),
        *_number((op.weights for op in graph.ops), graph.weights),
        producer=producer,
        tensor_bytes=np.array([tensor.nbytes for tensor in graph.tensors.values()], np.float64),
        is_output=np.array([name in model_outputs for name in graph.tensors], np.bool_),
        weight_bytes=np.array(list(graph.weights.values()), np.float64),
        state_bytes=np.array([op.state_bytes for op in graph.ops], np.float64),
    )
