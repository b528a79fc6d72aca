"""The ops that the analysis knows. Any other that the batch reaches rules shards out."""

from collections.abc import Callable, Container
from typing import NamedTuple

from placement.graphs.rewrites.rows import arithmetic, movement
from placement.graphs.rewrites.rows.facts import RowFact
from placement.graphs.rewrites.rows.step import NodeFacts

ANY = range(2**31)


class RowRule(NamedTuple):
    """`follow` gives the outputs, or raises Refusal. The rest are positions of inputs."""

    follow: Callable[[NodeFacts], RowFact | list[RowFact]]
    rows: Container[int] = (0,)  # those that may have rows
    sizes: Container[int] = ()  # those in which `follow` takes care of the batch's size
    row_numbers: Container[int] = ()  # and of the rows' numbers


_POINTWISE = """
    Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Ceil Celu
    Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or PRelu Pow Reciprocal Relu Round Selu
    Shrink Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
"""
_REDUCTIONS = """
    ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare
"""
_GROUPS = {
    _POINTWISE: RowRule(arithmetic.pointwise, rows=ANY),
    "Cast": RowRule(arithmetic.cast),
    "CastLike": RowRule(arithmetic.like_first, rows=ANY, sizes=(1,), row_numbers=(1,)),
    "Clip": RowRule(arithmetic.like_first),
    "Dropout": RowRule(lambda step: [arithmetic.like_first(step)] * 2),
    "QuantizeLinear DequantizeLinear": RowRule(arithmetic.quantise),
    "MatMul": RowRule(arithmetic.matmul, rows=ANY),
    "Gemm": RowRule(arithmetic.gemm, rows=ANY),
    "Einsum": RowRule(arithmetic.einsum, rows=ANY),
    _REDUCTIONS: RowRule(arithmetic.reduction),
    "ArgMax ArgMin": RowRule(arithmetic.position_of_extreme),
    "Softmax LogSoftmax Hardmax": RowRule(arithmetic.softmax),
    "LpNormalization": RowRule(arithmetic.lp_normalisation),
    "LayerNormalization RMSNormalization": RowRule(arithmetic.layer_normalisation),
    "CumSum": RowRule(arithmetic.running_sum),
    "Trilu": RowRule(arithmetic.triangle),
    "TopK": RowRule(arithmetic.top_k),
    # Their further outputs are not listed: statistics of the batch, and positions counted through it.
    "BatchNormalization GroupNormalization InstanceNormalization LRN": RowRule(arithmetic.each_image),
    "AveragePool LpPool MaxPool GlobalAveragePool GlobalLpPool GlobalMaxPool": RowRule(arithmetic.pool),
    "Conv ConvTranspose": RowRule(arithmetic.convolution),
    "DepthToSpace SpaceToDepth": RowRule(arithmetic.rearranged_image),
    "LSTM GRU RNN": RowRule(arithmetic.recurrence, rows=(0, 4, 5, 6)),
    "Shape": RowRule(movement.shape_of, row_numbers=(0,)),
    "Size": RowRule(movement.size_of, row_numbers=(0,)),
    "ConstantOfShape": RowRule(movement.filled, rows=(), sizes=(0,)),
    "Range": RowRule(movement.count, rows=(), sizes=(1,)),
    "Expand": RowRule(movement.expand, sizes=(1,)),
    "Tile": RowRule(movement.tile, sizes=(1,)),
    "Identity": RowRule(movement.identity),
    "Transpose": RowRule(movement.transpose),
    "Unsqueeze": RowRule(movement.unsqueeze),
    "Squeeze": RowRule(movement.squeeze),
    "Flatten": RowRule(movement.flatten),
    "Reshape": RowRule(movement.reshape, sizes=(1,)),
    "Concat": RowRule(movement.concat, rows=ANY),
    "Split": RowRule(movement.split),
    "Slice": RowRule(movement.sliced),
    "Pad": RowRule(movement.pad),
    "Resize": RowRule(movement.resize, sizes=(3,)),
    "Gather": RowRule(movement.gather, rows=ANY, row_numbers=(1,)),
    "GatherElements": RowRule(movement.gather_elements, rows=ANY),
}
RULES = {op: rule for ops, rule in _GROUPS.items() for op in ops.split()}
