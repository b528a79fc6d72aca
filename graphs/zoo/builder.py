"""Writing an ONNX model layer by layer."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

OPSET, IR_VERSION = 17, 8


class OnnxBuilder:
    """A node and its output share a name, such as `query/layer0/MatMul_1`."""

    def __init__(self, name: str) -> None:
        self.model = onnx.ModelProto(ir_version=IR_VERSION, opset_import=[helper.make_opsetid("", OPSET)])
        self._graph = self.model.graph
        self._graph.name = name
        self._random = np.random.default_rng(0)
        self._prefix = ""
        self._uses: Counter[str] = Counter()

    @contextmanager
    def scope(self, name: str) -> Iterator[None]:
        outer, self._prefix = self._prefix, f"{self._prefix}{name}/"
        yield
        self._prefix = outer

    def _name(self, kind: str) -> str:
        name = self._prefix + kind
        self._uses[name] += 1
        return name if self._uses[name] == 1 else f"{name}_{self._uses[name] - 1}"

    def input(self, name: str, shape: Sequence[int], element: int = onnx.TensorProto.FLOAT) -> str:
        self._graph.input.append(helper.make_tensor_value_info(name, element, shape))
        return name

    def output(self, name: str, shape: Sequence[int]) -> None:
        """The newest node's result, under this name."""
        self._graph.node[-1].output[0] = name
        self._graph.output.append(helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape))

    def constant(self, value: Any, dtype: Any = np.int64) -> str:
        name = self._name("constant")
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def weight(self, *shape: int, spread: float, mean: float = 0.0) -> str:
        """Uniform, with this standard deviation: normal numbers take several times as long to draw."""
        values = self._random.random(shape, np.float32)
        values *= spread * math.sqrt(12)
        values += mean - spread * math.sqrt(3)
        name = self._name("weight")
        data = values.astype("<f4", copy=False).tobytes()
        self._graph.initializer.add(name=name, data_type=onnx.TensorProto.FLOAT, dims=shape).raw_data = data
        return name

    def op(self, kind: str, *inputs: str, **settings: Any) -> str:
        name = self._name(kind)
        self._graph.node.append(helper.make_node(kind, inputs, [name], name, **settings))
        return name

    def dense(self, x: str, inputs: int, outputs: int) -> str:
        product = self.op("MatMul", x, self.weight(inputs, outputs, spread=inputs**-0.5))
        return self.op("Add", product, self.weight(outputs, spread=0.02))
