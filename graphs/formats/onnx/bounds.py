"""The least and the greatest value that an ONNX node can give, from those of its inputs."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import onnx

from placement.graphs.formats.onnx.walk import attribute


class Bounds(NamedTuple):
    """For floats, an infinite end only says that there is no bound."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def within(self, other: "Bounds") -> bool:
        return other.low <= self.low and self.high <= other.high

    def cut_to(self, other: "Bounds") -> "Bounds":
        return Bounds(max(self.low, other.low), min(self.high, other.high))


Shape = tuple[int, ...]
ANY, ZERO, UNIT, NOT_NEGATIVE = Bounds(), Bounds(0, 0), Bounds(0, 1), Bounds(0, math.inf)

LARGEST_EXPONENT = 80  # that Exp can take in f32, with room to spare
LONGEST_AXIS = 2**22  # of a tensor whose shape depends on the data

# Ops that give each value of their first input again, in another shape.
RESHAPES = {"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Expand", "Tile"}
_SELECTIONS = {"Slice", "Split", "Gather", "GatherElements", "GatherND", "Compress", "Dropout", "Trilu"}
_SELECTIONS |= {"DepthToSpace", "SpaceToDepth"}
# Ops that only copy values, and the inputs that they copy from.
MOVES = dict.fromkeys(RESHAPES | _SELECTIONS, slice(1))
MOVES |= {"Concat": slice(None), "Where": slice(1, 3), "OneHot": slice(2, 3)}
MOVES |= dict.fromkeys(("Pad", "Scatter", "ScatterElements", "ScatterND"), slice(0, 3, 2))
_FILLED_WITH_ZEROS = ("Pad", "Trilu")
_INDEX_OUTPUT = {"ArgMax": 0, "ArgMin": 0, "NonZero": 0, "NonMaxSuppression": 0, "TopK": 1}


def range_of(dtype: str) -> Bounds:
    """What the type can hold."""
    if not dtype.startswith(("int", "uint")):
        return UNIT if dtype == "bool" else ANY
    bits = int(dtype.rpartition("t")[2])
    return Bounds(0, 2**bits - 1) if dtype[0] == "u" else Bounds(-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)


def is_move(node: onnx.NodeProto) -> bool:
    return node.op_type in MOVES and attribute(node, "reduction", b"none") == b"none"


def hull(*parts: Bounds) -> Bounds:
    return Bounds(min(part.low for part in parts), max(part.high for part in parts))


def _sum(*parts: Bounds) -> Bounds:
    return Bounds(sum(part.low for part in parts), sum(part.high for part in parts))


def _negated(a: Bounds) -> Bounds:
    return Bounds(-a.high, -a.low)


def _product(a: Bounds, b: Bounds) -> Bounds:
    corners = [x * y if x and y else 0.0 for x in a for y in b]
    return Bounds(min(corners), max(corners))


def _either_sign(a: Bounds) -> Bounds:
    return Bounds(-a.size, a.size)


def _larger(*parts: Bounds) -> Bounds:
    return Bounds(max(part.low for part in parts), max(part.high for part in parts))


def _smaller(*parts: Bounds) -> Bounds:
    return _negated(_larger(*map(_negated, parts)))


def _clipped(node: onnx.NodeProto, inputs: Sequence[Bounds]) -> Bounds:
    """Before opset 11, the ends are attributes."""
    ends = [Bounds(end, end) for end in (attribute(node, "min", -math.inf), attribute(node, "max", math.inf))]
    for position, name in enumerate(node.input[1:]):
        if name:
            ends[position] = inputs[1 + position]
    return _smaller(_larger(inputs[0], ends[0]), ends[1])


def _power(base: Bounds, exponent: Bounds) -> Bounds:
    is_even = exponent.low == exponent.high and exponent.low % 2 == 0
    return NOT_NEGATIVE if is_even or base.low >= 0 else ANY


def _bits(a: Bounds, b: Bounds) -> Bounds:
    reach = 2 * max(a.size, b.size)
    return Bounds(0 if min(a.low, b.low) >= 0 else -reach, reach)


_RULES: dict[str, Callable[..., Bounds]] = {
    "Add": _sum,
    "Sum": _sum,
    "Sub": lambda a, b: _sum(a, _negated(b)),
    "Neg": _negated,
    "Mul": _product,
    "Abs": lambda a: Bounds(max(0, a.low, -a.high), a.size),
    "Sign": lambda a: Bounds(-1, 1),
    "Max": _larger,
    "Min": _smaller,
    "Relu": lambda a: _larger(a, ZERO),
    "Range": lambda start, limit, step: hull(start, limit),
    **dict.fromkeys(("ReduceMax", "ReduceMin", "TopK"), lambda a, *_: a),
}
_INTEGER_RULES: dict[str, Callable[..., Bounds]] = _RULES | {
    "Div": lambda a, b: hull(a, ZERO) if b.low >= 0 else _either_sign(a),
    "Mod": lambda a, b: hull(b, ZERO) if min(a.low, b.low) >= 0 else _either_sign(b),
    **dict.fromkeys(("BitwiseAnd", "BitwiseOr", "BitwiseXor"), _bits),
}
_FLOAT_RULES: dict[str, Callable[..., Bounds]] = _RULES | {
    "Div": lambda a, b: _product(a, Bounds(1 / b.high, 1 / b.low)) if b.low > 0 else ANY,
    "Pow": _power,
    "Sqrt": lambda a: Bounds(*(math.sqrt(max(0, end)) for end in a)),
    **dict.fromkeys(("Floor", "Ceil", "Round"), lambda a: Bounds(0 if a.low >= 0 else a.low - 1, a.high + 1)),
    **dict.fromkeys(("ReduceMean", "GlobalAveragePool", "GlobalMaxPool"), lambda a, *_: a),
    **dict.fromkeys(("Sigmoid", "HardSigmoid", "Softmax"), lambda a: UNIT),
    **dict.fromkeys(("Tanh", "Erf", "Sin", "Cos"), lambda a: Bounds(-1, 1)),
    **dict.fromkeys(("Exp", "Softplus", "ReduceL1", "ReduceL2", "ReduceSumSquare"), lambda *_: NOT_NEGATIVE),
}


def bounds_of_output(
    node: onnx.NodeProto, position: int, inputs: Sequence[Bounds], shape: Shape | None, is_integer: bool
) -> Bounds:
    """`inputs` has ANY for one that is left out. `shape` is the first one's, if it is known."""
    kind = node.op_type
    if _INDEX_OUTPUT.get(kind) == position:
        return Bounds(0, max(shape or [LONGEST_AXIS]))
    if is_move(node):
        given = zip(node.input[MOVES[kind]], inputs[MOVES[kind]], strict=True)
        return hull(*(part for name, part in given if name), *[ZERO] * (kind in _FILLED_WITH_ZEROS))
    if kind in ("ReduceSum", "CumSum"):
        count = math.inf if shape is None or not is_integer else _terms(node, inputs, shape)
        return _product(inputs[0], Bounds(0, count))
    if kind == "Mul" and node.input[0] == node.input[1] and not is_integer:
        return NOT_NEGATIVE
    if kind == "Clip":
        return _clipped(node, inputs)
    rule = (_INTEGER_RULES if is_integer else _FLOAT_RULES).get(kind)
    return ANY if rule is None else rule(*inputs)


def _terms(node: onnx.NodeProto, inputs: Sequence[Bounds], shape: Shape) -> int:
    """The most values that one sum adds up."""
    axis = inputs[1] if len(inputs) > 1 else ANY
    return shape[int(axis.low)] if shape and axis.low == axis.high else math.prod(shape)


def leaves_the_finite(node: onnx.NodeProto, inputs: Sequence[Bounds]) -> bool:
    """Whether finite inputs within these bounds can give NaN or an infinity."""
    x = inputs[0] if inputs else ANY
    match node.op_type:
        case "Div" | "Mod" | "Reciprocal":
            return inputs[-1].low <= 0 <= inputs[-1].high
        case "Sqrt":
            return x.low < 0
        case "Log" | "ReduceLogSum":
            return x.low <= 0
        case "Pow":
            power = inputs[1]
            is_plain = power.low == power.high and 0 <= power.low <= 4
            return not (is_plain and (x.low >= 0 or power.low % 1 == 0))
        case "Exp" | "Sinh" | "Cosh":
            return (x.high if node.op_type == "Exp" else x.size) > LARGEST_EXPONENT
        case "Acos" | "Asin" | "Acosh" | "Atanh" | "ReduceProd":
            return True
    return False
