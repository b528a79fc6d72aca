"""Types and shapes through a whole ONNX graph: what is certain, and a guess at the sizes that are not."""

import contextlib
import copy
import math
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx

from placement.graphs.formats.dims import Sizes, ranges_in, top_of
from placement.graphs.formats.onnx.infer import Found, Inference
from placement.graphs.formats.onnx.values import Value, stored_value, tensor_value, without_symbols
from placement.graphs.formats.onnx.walk import STANDARD_DOMAINS, reads
from placement.graphs.graph import Tensor
from placement.graphs.support.errors import InputError

GUESSED_INPUT_BYTES = 1024  # of a model input that is no tensor


class Shapes:
    """Pieces are declared from `certain`. Sizes and FLOPs come from `likely`, where no dimension is open."""

    def __init__(
        self, model: onnx.ModelProto, folder: Path, sizes: Mapping[str, int], optional: Collection[str] = ()
    ) -> None:
        """`optional` names the stored values that a request may replace."""
        graph = model.graph
        self._folder, self._sizes = folder, sizes
        self._inference = Inference(model)
        self._declared = {value.name: value.type for value in (*graph.value_info, *graph.output)}
        self.certain = {tensor.name: stored_value(tensor, folder) for tensor in graph.initializer}
        for sparse in graph.sparse_initializer:
            self.certain[sparse.values.name] = tensor_value(sparse.values.data_type, tuple(sparse.dims))
        for given in graph.input:
            self.certain[given.name] = Value(sized(given.type, sizes), held_bytes=GUESSED_INPUT_BYTES)
        self.likely = dict(self.certain)
        self.certain |= {name: Value(self.certain[name].type) for name in optional}

    def tensor(self, name: str) -> Tensor:
        return Tensor(name, self.likely[name].nbytes, self.certain[name].shape, self.certain[name].dtype)

    def add(self, node: onnx.NodeProto) -> None:
        """Call it in topological order."""
        names, read = [name for name in node.output if name], reads(node)
        certain = likely = self._constant(node) or self._inference.outputs(node, self.certain)
        if any(self.likely[name] is not self.certain[name] for name in read):
            try:
                likely = self._inference.outputs(node, self.likely)
            except InputError:  # guesses need not fit each other
                likely = certain
        for position, (name, sure, guess) in enumerate(zip(names, certain, likely, strict=True)):
            if sure is not None and sure.shape is not None:
                self.certain[name] = sure
                self.likely[name] = guess if sure.data is None and guess and guess.data is not None else sure
                continue
            declared = self._declared_value(name)
            self.likely[name] = self._guess(node, position, guess or sure, declared, read)
            self.certain[name] = sure or _rank_only(declared) or _type_only(self.likely[name])

    def _constant(self, node: onnx.NodeProto) -> Found | None:
        """Exporters put whole weights in Constant nodes, which inference would copy."""
        if node.op_type == "Constant" and node.domain in STANDARD_DOMAINS and node.attribute[0].HasField("t"):
            return [stored_value(node.attribute[0].t, self._folder)]
        return None

    def _declared_value(self, name: str) -> Value | None:
        """What the file says. Files often keep shapes from an earlier edit, so it is only a hint."""
        if name not in self._declared:
            return None
        return without_symbols(sized(self._declared[name], self._sizes))

    def _guess(
        self, node: onnx.NodeProto, position: int, found: Value | None, declared: Value | None, read: tuple
    ) -> Value:
        """Where nothing better is known, an output is as large as the largest input."""
        inputs = [self.likely[name] for name in read] or [tensor_value(onnx.TensorProto.FLOAT, (1,))]
        like = max(inputs, key=lambda value: value.count)
        if node.op_type == "Loop" and position + 2 < len(node.input):
            like = self.likely[node.input[position + 2]]  # a value carried from step to step
        known = found or declared
        if known is None:
            like = inputs[0]
            known = _type_only(like)
        if not known.is_tensor:
            return Value(known.type, held_bytes=max(8, sum(value.nbytes for value in inputs)))
        if known.shape is not None:
            return known
        if declared and declared.dims is not None and known.dims is None:
            known = tensor_value(known.element, declared.dims)
        if declared and declared.shape is not None and len(declared.shape) == len(known.dims or ()):
            sizes = zip(known.dims or (), declared.shape, strict=True)
            return tensor_value(known.element, tuple(hint if size is None else size for size, hint in sizes))
        if known.dims is None:
            return tensor_value(known.element, (like.count,) if like.shape is None else like.shape)
        fixed = 1 if node.op_type == "NonZero" else math.prod(size or 1 for size in known.dims)
        spare = iter([min(max(1, like.count // fixed), np.iinfo(np.int64).max)])
        return tensor_value(known.element, tuple(next(spare, 1) if d is None else d for d in known.dims))


def sized(kind: onnx.TypeProto, sizes: Mapping[str, int]) -> onnx.TypeProto:
    """Always a copy, since a part of a message keeps the whole of it in memory."""
    kind = copy.deepcopy(kind)
    for dim in kind.tensor_type.shape.dim:
        if dim.dim_param in sizes:
            dim.dim_value = sizes[dim.dim_param]
    return kind


def over_ranges(
    model: onnx.ModelProto,
    nodes: Sequence[onnx.NodeProto],
    folder: Path,
    dims: Sizes,
    top: Mapping[str, Value],
) -> dict[str, Value]:
    """The values of `top`, with each dimension open that is another at the bottom or inside of the ranges.

    Inference with open dimensions would lose most of the fixed ones, which runtimes need for their best
    kernels. A dimension that is wrongly left fixed is refused by the runtime, so it gives no wrong result.
    """
    ranges = ranges_in(dims)
    bottom = {name: low for name, (low, _) in ranges.items()}
    # An odd step, and another for each dimension, shows padding to a multiple and differences of two sizes.
    inside = {
        name: min(high - 1, low + ((high - low) * number // (len(ranges) + 1) | 1))
        for number, (name, (low, high)) in enumerate(ranges.items(), 1)
    }
    others = []
    for sizes in (bottom, inside):
        shapes = Shapes(model, folder, top_of(dims) | sizes)
        with contextlib.suppress(InputError):  # the model need not take every size
            for node in nodes:
                shapes.add(node)
            others.append(shapes.certain)
    return {name: _in_common(value, [other[name] for other in others]) for name, value in top.items()}


def _in_common(value: Value, others: Sequence[Value]) -> Value:
    if value.dims is None or (others and all(other.dims == value.dims for other in others)):
        return value
    if any(other.dims is None or len(other.dims) != len(value.dims) for other in others):
        return _type_only(value)
    columns = zip(value.dims, *(other.dims or () for other in others), strict=True)
    return tensor_value(value.element, tuple(x[0] if others and len(set(x)) == 1 else None for x in columns))


def _rank_only(value: Value | None) -> Value | None:
    if value is None or value.dims is None:
        return value
    return tensor_value(value.element, (None,) * len(value.dims))


def _type_only(value: Value) -> Value:
    return tensor_value(value.element, None) if value.is_tensor else Value(value.type)
