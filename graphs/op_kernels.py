"""The kernels that a runtime would launch for each op, from the op's type, FLOPs and tensors.

Products run at the rate for their precision, without TF32. Views and broadcasts are free. Pointwise ops are
fused into the op before them, except in PyTorch. Attention reads its cache once, and only the experts that an
even router reaches count as work. An unknown op counts 100 FLOPs a byte.
"""

from collections import defaultdict
from math import prod

from placement.graphs import work
from placement.graphs.graph import Graph
from placement.graphs.ops import Kernel, Op

# An op that the importer does not understand counts as this much work for each byte that it touches.
GUESSED_FLOPS_PER_BYTE = 100.0
# Above this, an op of no known kind is costed as a product of square matrices.
HEAVY_FLOPS_PER_BYTE = 8.0
FUSING_FORMATS = ("onnx", "openvino", "jax")  # PyTorch runs each op by itself

# Op types by what they do. Lower-case ones are PyTorch's and JAX's; the others, ONNX's and OpenVINO's.
_TYPES = {
    "view": """_unsafe_view alias as_strided broadcast_in_dim chunk detach diagonal expand expand_dims flatten
        identity narrow permute reshape select slice split split_with_sizes squeeze stop_gradient t transpose
        unbind unflatten unfold unsqueeze view Assign Broadcast Dropout Expand Flatten Identity ReadValue
        Reshape Shape ShapeOf Size Squeeze Unsqueeze""",
    "lookup": """dynamic_slice embedding gather index index_select Embedding Gather GatherElements GatherND
        Slice StridedSlice""",
    "update": """dynamic_update_slice index_copy index_put scatter select_scatter slice_scatter
        ScatterElements ScatterND ScatterNDUpdate ScatterUpdate TensorScatter""",
    "matmul": """_int_mm _scaled_mm addmm baddbmm bmm dot_general einsum linear matmul mm Einsum FusedGemm
        FusedMatMul Gemm MatMul MatMulInteger MatMulNBits QLinearMatMul""",
    "conv": """conv1d conv2d conv3d conv_general_dilated convolution Conv ConvInteger Convolution FusedConv
        GroupConvolution QLinearConv""",
    "experts": "_grouped_mm grouped_mm grouped_mm_fallback ragged_dot ragged_dot_general MoE QMoE",
    "attention": """scaled_dot_product_attention Attention GroupQueryAttention MultiHeadAttention
        ScaledDotProductAttention""",
    "softmax": "_log_softmax _safe_softmax _softmax log_softmax softmax LogSoftmax SoftMax Softmax",
    "norm": """group_norm instance_norm layer_norm native_group_norm native_layer_norm rms_norm
        GroupNormalization InstanceNormalization LayerNormalization MVN RMSNormalization
        SimplifiedLayerNormalization SkipLayerNormalization SkipSimplifiedLayerNormalization""",
    "pointwise": """abs add convert_element_type cos div erf exp integer_pow log logistic max min mul neg pow
        relu rsqrt select_n sin sqrt square sub tanh Abs Add BatchNormInference BatchNormalization Cast Clamp
        Clip Convert Div Divide Elu Erf Exp Gelu HSigmoid HSwish HardSigmoid HardSwish LeakyRelu Max Maximum
        Min Minimum Mish Mul Multiply Neg Negative PRelu Pow Power Reciprocal Relu Select Sigmoid Sqrt Sub
        Subtract Swish Tanh Where""",
}
_ROLES = {name: role for role, names in _TYPES.items() for name in names.split()}


def find_kernels(graph: Graph) -> list[tuple[Kernel, ...]]:
    """For each op, its own kernels if it lists them. A view has none."""
    reader = _KernelFinder(graph)
    return [reader.kernels(op) if op.kernels is None else op.kernels for op in graph.ops]


def framework_of(graph: Graph) -> str:
    return (graph.source.original or graph).source.format


def _role(op: Op) -> str:
    """Backward ops do their forward op's kind of work."""
    return _ROLES.get(op.type.removesuffix("Grad"), "")


class _KernelFinder:
    """Takes ops in the graph's order."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._bytes = {name: float(tensor.nbytes) for name, tensor in graph.tensors.items()}  # in memory
        self._makers = {name: op for op in graph.ops for name in op.outputs}
        self._readers: dict[str, list[Op]] = defaultdict(list)
        for op in graph.ops:
            for name in op.inputs:
                self._readers[name].append(op)
        self._outputs = set(graph.outputs)
        self._framework = framework_of(graph)
        self._leaders = self._find_fusions() if self._framework in FUSING_FORMATS else {}
        self._active_experts = 1  # the k of the latest top-k

    def kernels(self, op: Op) -> tuple[Kernel, ...]:
        role = _role(op)
        if self._is_view(op):
            for name in op.outputs:  # reading a broadcast reads only what was broadcast
                self._bytes[name] = min([self._bytes[name], *(self._bytes[x] for x in op.inputs[:1])])
            return ()
        if op.type.lower().replace("_", "") == "topk" and (shape := self._shape(op.outputs)):
            self._active_experts = max(shape[-1], 1)
        nbytes = self._traffic(op, role)
        flops = GUESSED_FLOPS_PER_BYTE * nbytes if op.flops is None else op.flops
        kernel = Kernel("elementwise", flops, nbytes, self._dtype(op))
        if self._leaders.get(op.name, op.name) != op.name:
            return (kernel._replace(kind="fused"),)
        if (shape := self._shape(op.outputs)) and prod(shape) and flops:
            if role in ("softmax", "norm"):
                return (
                    work.by_rows(role, prod(shape[:-1]), shape[-1], kernel.dtype)._replace(nbytes=nbytes),
                )
            if role in ("matmul", "conv", "experts", "attention"):
                return (getattr(self, f"_{role}")(op, kernel._replace(kind="matmul"), shape),)
        if role in ("matmul", "conv") or flops > HEAVY_FLOPS_PER_BYTE * nbytes:
            side = (flops / 2) ** (1 / 3)
            return (kernel._replace(kind="matmul", rows=side, inner=side, columns=side),)
        return (kernel,)

    def _matmul(self, op: Op, kernel: Kernel, shape: tuple[int, ...]) -> Kernel:
        operands = [self._graph.tensors[name].shape or () for name in op.inputs]
        batched = len(shape) > 2 and sum(len(operand) > 2 for operand in operands) > 1
        batch = prod(shape[:-2]) if batched else 1
        inner = kernel.flops / (2 * prod(shape))
        return kernel._replace(
            batch=batch,
            rows=prod(shape[:-1]) / batch,
            inner=inner,
            columns=shape[-1],
            transposed=op.type in ("linear", "Gemm"),
        )

    def _conv(self, op: Op, kernel: Kernel, shape: tuple[int, ...]) -> Kernel:
        """As a product of patches by filters. A 3 x 3 filter with stride 1 has a faster method."""
        inner, source = kernel.flops / (2 * prod(shape)), self._shape(op.inputs) or shape
        if len(source) != len(shape) or len(shape) < 3:
            return self._matmul(op, kernel, shape)
        axis = -1 if op.type == "conv_general_dilated" else 1  # channels are usually last in JAX
        groups = shape[axis] if inner < source[axis] else 1
        unstrided = len(shape) == 4 and source[2] - shape[2] <= 2
        return kernel._replace(
            kind="conv" if unstrided and inner == 9 * source[axis] else "matmul",
            batch=groups,
            rows=prod(shape) / shape[axis],
            inner=inner,
            columns=shape[axis] / groups,
        )

    def _experts(self, op: Op, kernel: Kernel, shape: tuple[int, ...]) -> Kernel:
        """Only the weights of the experts that get a token are read."""
        rows, columns, held = prod(shape[:-1]), shape[-1], self._weight_bytes(op)
        count = (self._shape(op.inputs[1:]) or (0,))[-1]  # from the offsets, or the router's scores
        if not (count and held):
            return self._matmul(op, kernel, shape)
        if op.type.startswith(("MoE", "QMoE")):  # it routes for itself, so its rows are tokens
            each = held / count / (0.5 if op.type.startswith("Q") else work.value_bytes(kernel.dtype))
            active = min(max(round(kernel.flops / (2 * rows * each)), 1), count)
            rows *= active
        else:  # a row for each token and expert
            active = min(self._active_experts, count, rows)
        reached = work.experts_reached(rows / active, count, active)
        return kernel._replace(
            nbytes=kernel.nbytes - held * (1 - reached / count),
            batch=reached,
            rows=rows / reached,
            inner=kernel.flops / (2 * rows * columns),
            columns=columns,
        )

    def _attention(self, op: Op, kernel: Kernel, shape: tuple[int, ...]) -> Kernel:
        queries = shape[-2] if len(shape) > 1 else 1
        width = shape[-1] if len(shape) > 3 else min(shape[-1], 128)  # else the heads are side by side
        keys = kernel.flops / (4 * prod(shape))
        heads = prod(shape) / (queries * width)
        return kernel._replace(kind="attention", batch=heads, rows=queries, inner=width, columns=2 * keys)

    def _traffic(self, op: Op, role: str) -> float:
        leader = self._leaders.get(op.name)
        read = [self._bytes[x] for x in dict.fromkeys(op.inputs) if not self._made_within(x, leader)]
        outputs = op.outputs[:1] if role == "attention" else op.outputs  # the rest is the cache, in place
        made = sum(self._bytes[x] for x in outputs if not self._stays_within(x, leader))
        if role == "lookup":
            return 2 * made
        if role == "update":  # it writes a few rows of a cache, which is a state or its largest input
            return 2 * (sum(read) - (0 if op.state_bytes else max(read, default=0)))
        held = self._weight_bytes(op)
        if op.flops is not None and role != "experts":
            held = min(held, 4 * op.flops + made)  # no op reads more weights than it does arithmetic for
        return sum(read) + made + held + op.state_bytes

    def _find_fusions(self) -> dict[str, str]:
        """For each op that can be part of a fused kernel, the first op of that kernel.

        A pointwise op joins the op that made its latest input, if that is pointwise too or a layer.
        """
        leaders: dict[str, str] = {}
        for op in self._graph.ops:
            role = _role(op)
            if op.kernels is None and op.weights and role in ("matmul", "conv"):
                leaders[op.name] = op.name
            elif op.kernels is None and role == "pointwise":
                makers = [self._makers[name] for name in op.inputs if name in self._makers]
                latest = max(makers, key=lambda maker: self._graph.position[maker.name], default=op)
                same_size = self._shape(latest.outputs) == self._shape(op.outputs)
                leaders[op.name] = leaders.get(latest.name, op.name) if same_size else op.name
        return leaders

    def _made_within(self, tensor: str, leader: str | None) -> bool:
        return leader is not None and tensor in self._makers and self._in(self._makers[tensor], leader)

    def _stays_within(self, tensor: str, leader: str | None) -> bool:
        if leader is None or tensor in self._outputs:
            return False
        return all(self._in(reader, leader) for reader in self._readers[tensor])

    def _in(self, op: Op, leader: str) -> bool:
        return self._leaders.get(op.name) == leader

    def _is_view(self, op: Op) -> bool:
        if self._framework == "torch" and op.inputs:  # its reader gives no FLOPs to views alone
            return op.flops == 0
        if not (self._framework in FUSING_FORMATS and op.type == "Transpose"):
            return _role(op) == "view" and not op.flops
        # A product takes its operands in either order of axes.
        readers = [reader for name in op.outputs for reader in self._readers[name]]
        return bool(readers) and all(_role(reader) in ("matmul", "attention") for reader in readers)

    def _weight_bytes(self, op: Op) -> float:
        return sum(self._graph.weights[name] for name in dict.fromkeys(op.weights))

    def _shape(self, tensors: tuple[str, ...]) -> tuple[int, ...] | None:
        return self._graph.tensors[tensors[0]].shape if tensors else None

    def _dtype(self, op: Op) -> str:
        """That of its first operand, unless that is an index or a mask."""
        dtypes = (self._graph.tensors[name].dtype for name in (*op.inputs, *op.outputs))
        return next((dtype for dtype in dtypes if "float" in dtype or dtype.endswith("int8")), "float32")
