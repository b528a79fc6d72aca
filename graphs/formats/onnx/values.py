"""What is known of one ONNX value before a run."""

import math
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx.external_data_helper import uses_external_data

from placement.graphs.formats.onnx.data import embed
from placement.graphs.formats.onnx.walk import count_bytes, dtype_name
from placement.graphs.support.errors import InputError

# Contents are followed only where they could decide a shape: short lists of sizes, and a few scales.
MAX_SIZES, MAX_SCALES = 512, 8
_CONTAINERS = ("sequence_type", "optional_type")


@dataclass(frozen=True, eq=False)
class Value:
    type: onnx.TypeProto
    data: np.ndarray | None = None
    held_bytes: int = 0  # of a sequence, optional or map

    @property
    def is_tensor(self) -> bool:
        return self.type.HasField("tensor_type")

    @property
    def element(self) -> int:
        return self.type.tensor_type.elem_type

    @cached_property
    def dims(self) -> tuple[int | None, ...] | None:
        """None if the rank is not known."""
        if not self.type.tensor_type.HasField("shape"):
            return None
        dims = self.type.tensor_type.shape.dim
        return tuple(d.dim_value if d.HasField("dim_value") and d.dim_value >= 0 else None for d in dims)

    @cached_property
    def shape(self) -> tuple[int, ...] | None:
        """None unless every dimension is known."""
        return None if self.dims is None or None in self.dims else tuple(size or 0 for size in self.dims)

    @property
    def count(self) -> int:
        return self.held_bytes // 4 if self.shape is None else math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.held_bytes if self.shape is None else count_bytes(self.element, self.shape)

    @property
    def is_small(self) -> bool:
        if self.shape is None:
            return False
        return self.count <= (MAX_SIZES if self.dtype.startswith(("int", "bool")) else MAX_SCALES)

    @cached_property
    def dtype(self) -> str:
        """Such as "float32" or "sequence(int64)"."""
        kinds, inner = _unwrap(self.type)
        name = dtype_name(inner.tensor_type.elem_type) if inner.HasField("tensor_type") else "map"
        return "".join(f"{kind.removesuffix('_type')}(" for kind in kinds) + name + ")" * len(kinds)

    @cached_property
    def key(self) -> tuple[bytes, bytes | None]:
        return self.type.SerializeToString(), None if self.data is None else self.data.tobytes()


def _unwrap(kind: onnx.TypeProto) -> tuple[list[str], onnx.TypeProto]:
    containers = []
    while (field := kind.WhichOneof("value")) in _CONTAINERS:
        containers.append(str(field))
        kind = getattr(kind, str(field)).elem_type
    return containers, kind


def without_symbols(kind: onnx.TypeProto) -> Value | None:
    """Runtimes take dimensions of one name to be equal, so names are dropped. None if it has no type."""
    copy = onnx.TypeProto()
    copy.CopyFrom(kind)
    containers, inner = _unwrap(copy)
    if not (inner.tensor_type.elem_type or inner.HasField("map_type")):
        return None
    if containers and inner.HasField("tensor_type"):
        inner.tensor_type.ClearField("shape")  # the members of a sequence may differ
    for dim in inner.tensor_type.shape.dim:
        if dim.HasField("dim_param") or dim.dim_value < 0:
            dim.Clear()
    return Value(copy)


def tensor_value(element: int, dims: tuple[int | None, ...] | None, data: np.ndarray | None = None) -> Value:
    return Value(helper.make_tensor_type_proto(element, dims), data)


def array_value(data: np.ndarray) -> Value:
    return tensor_value(helper.np_dtype_to_tensor_dtype(data.dtype), data.shape, data)


def stored_value(tensor: onnx.TensorProto, folder: Path) -> Value:
    value = tensor_value(tensor.data_type, tuple(tensor.dims))
    if value.shape is None:
        raise InputError(f"the weight {tensor.name!r} has a negative dimension")
    if not value.is_small or value.dtype == "object":
        return value
    if uses_external_data(tensor):
        try:
            embed(tensor, folder)
        except InputError:  # planning needs no weights; running reports the file
            return value
    return Value(value.type, numpy_helper.to_array(tensor))
