"""The ops that the analysis knows. Any other that the batch reaches rules shards out."""

from collections.abc import Callable, Container
from typing import NamedTuple

from placement.graphs.rewrites.rows import arithmetic, movement
from placement.graphs.rewrites.rows.facts import Fact
from placement.graphs.rewrites.rows.step import Step

ANY = range(2**31)


class Rule(NamedTuple):
    """`follow` gives the outputs, or raises Refusal. The rest are positions of inputs."""

    follow: Callable[[Step], Fact | list[Fact]]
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
    _POINTWISE: Rule(arithmetic.pointwise, rows=ANY),
    "Cast": Rule(arithmetic.cast),
    "CastLike": Rule(arithmetic.like_first, rows=ANY, sizes=(1,), row_numbers=(1,)),
    "Clip": Rule(arithmetic.like_first),
    "Dropout": Rule(lambda step: [arithmetic.like_first(step)] * 2),
    "QuantizeLinear DequantizeLinear": Rule(arithmetic.quantise),
    "MatMul": Rule(arithmetic.matmul, rows=ANY),
    "Gemm": Rule(arithmetic.gemm, rows=ANY),
    "Einsum": Rule(arithmetic.einsum, rows=ANY),
    _REDUCTIONS: Rule(arithmetic.reduction),
    "ArgMax ArgMin": Rule(arithmetic.position_of_extreme),
    "Softmax LogSoftmax Hardmax": Rule(arithmetic.softmax),
    "LpNormalization": Rule(arithmetic.lp_normalisation),
    "LayerNormalization RMSNormalization": Rule(arithmetic.layer_normalisation),
    "CumSum": Rule(arithmetic.running_sum),
    "Trilu": Rule(arithmetic.triangle),
    "TopK": Rule(arithmetic.top_k),
    # Their further outputs are not listed: statistics of the batch, and positions counted through it.
    "BatchNormalization GroupNormalization InstanceNormalization LRN": Rule(arithmetic.each_image),
    "AveragePool LpPool MaxPool GlobalAveragePool GlobalLpPool GlobalMaxPool": Rule(arithmetic.pool),
    "Conv ConvTranspose": Rule(arithmetic.convolution),
    "DepthToSpace SpaceToDepth": Rule(arithmetic.rearranged_image),
    "LSTM GRU RNN": Rule(arithmetic.recurrence, rows=(0, 4, 5, 6)),
    "Shape": Rule(movement.shape_of, row_numbers=(0,)),
    "Size": Rule(movement.size_of, row_numbers=(0,)),
    "ConstantOfShape": Rule(movement.filled, rows=(), sizes=(0,)),
    "Range": Rule(movement.count, rows=(), sizes=(1,)),
    "Expand": Rule(movement.expand, sizes=(1,)),
    "Tile": Rule(movement.tile, sizes=(1,)),
    "Identity": Rule(movement.identity),
    "Transpose": Rule(movement.transpose),
    "Unsqueeze": Rule(movement.unsqueeze),
    "Squeeze": Rule(movement.squeeze),
    "Flatten": Rule(movement.flatten),
    "Reshape": Rule(movement.reshape, sizes=(1,)),
    "Concat": Rule(movement.concat, rows=ANY),
    "Split": Rule(movement.split),
    "Slice": Rule(movement.sliced),
    "Pad": Rule(movement.pad),
    "Resize": Rule(movement.resize, sizes=(3,)),
    "Gather": Rule(movement.gather, rows=ANY, row_numbers=(1,)),
    "GatherElements": Rule(movement.gather_elements, rows=ANY),
}
RULES = {op: rule for ops, rule in _GROUPS.items() for op in ops.split()}
