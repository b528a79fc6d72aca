"""The nodes of an ONNX model that OpenVINO would compute otherwise than the model means them.

`python -m benchmarks.operators` looks for more, as a new release of OpenVINO may bring.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

import onnx

from placement.graphs.formats.onnx.bounds import MOVES, Bounds, is_move, range_of
from placement.graphs.formats.onnx.facts import CASTS, COMPARISONS, INT32, MEASURES, Facts, Origin
from placement.graphs.formats.onnx.walk import attribute, bodies, is_quantised, reads, subgraphs

# OpenVINO holds integers in 32 bits, and computes many of them as f32.
EXACT = Bounds(-(2**24), 2**24)
# Ops that give what ONNX Runtime gives for NaN and infinities. No other op may be shown those.
KEEP_NAN = {*MEASURES, "Constant", "IsNaN", "IsInf", "Equal", "Less", "LessOrEqual"}
KEEP_NAN |= {"Add", "Sub", "Mul", "Div", "Neg", "Abs", "Sum", "Mean", "Pow", "Sqrt", "Reciprocal", "Log"}
KEEP_NAN |= {"MatMul", "Gemm", "Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Floor", "Ceil", "Round"}
KEEP_NAN |= {"ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "GlobalAveragePool"}

TOO_WIDE = "its integers may outgrow what OpenVINO computes exactly"
TIES = "OpenVINO breaks its ties in another order"
SETTINGS = "OpenVINO computes it otherwise with these settings"
_ALWAYS = {
    "Hardmax": TIES,
    "NonMaxSuppression": TIES,
    "LpNormalization": "OpenVINO adds a small number to its norm",
    "MeanVarianceNormalization": "OpenVINO adds another small number to its variance",
    "DFT": "OpenVINO reads its axis and `onesided` otherwise",
}


class Hazard(NamedTuple):
    """Why a node stays off OpenVINO."""

    reason: str
    can_be_checked: bool = False  # at each call, so it may run there if no other device can take it


def find_hazards(nodes: Sequence[onnx.NodeProto], outputs: Iterable[str], facts: Facts) -> dict[str, Hazard]:
    """By the nodes' names."""
    inner = [body for node in nodes for body in subgraphs(node)]
    used = {*outputs, *(value.name for body in inner for value in body.output)}
    used.update(name for node in (*nodes, *(x for body in inner for x in body.node)) for name in reads(node))
    return {node.name: hazard for node in nodes if (hazard := _hazard(node, used, facts))}


def worst(hazards: Iterable[Hazard | None]) -> Hazard | None:
    return min(filter(None, hazards), key=lambda hazard: hazard.can_be_checked, default=None)


def keeps_nan(node: onnx.NodeProto, facts: Facts) -> bool:
    if node.op_type in CASTS:
        return {facts[node.input[0]].dtype, facts[node.output[0]].dtype} <= {"float32", "float16", "bfloat16"}
    return node.op_type in KEEP_NAN or is_move(node)


def computes_integers(node: onnx.NodeProto, facts: Facts) -> bool:
    only_copies = is_move(node) or facts.keeps_integers(node) or node.op_type in MEASURES
    return not (only_copies or is_quantised(node)) and any(facts[name].is_integer for name in node.output)


def _hazard(node: onnx.NodeProto, used: Collection[str], facts: Facts) -> Hazard | None:
    if children := [child for body in bodies(node) for child in body.node]:
        # No call can check a value inside If, Loop or Scan.
        has_nan = any(name in facts.not_finite for child in children for name in child.output)
        if has_nan and not all(keeps_nan(child, facts) for child in children):
            return Hazard("OpenVINO may lose a NaN that arises inside it")
        return worst(_hazard(child, used, facts) for child in children)
    if attribute(node, "seed") is not None and node.op_type != "Dropout":
        return Hazard("OpenVINO draws other numbers from a seed")
    if node.op_type in MEASURES or all(facts[name].origin == Origin.WEIGHTS for name in node.output):
        return None
    if reason := _by_settings(node, used, facts) or _by_types(node, facts):
        return Hazard(reason)
    return _by_bounds(node, facts)


def _by_settings(node: onnx.NodeProto, used: Collection[str], facts: Facts) -> str | None:
    def gives(position: int) -> bool:
        return any(name in used for name in node.output[position : position + 1])

    def has(*names: str) -> bool:
        return any(attribute(node, name) for name in names)

    match node.op_type:
        case "TopK" | "Unique" if attribute(node, "sorted") == 0:
            return TIES
        case "TopK" | "MaxPool" if gives(1):
            return TIES
        case "ReduceMax" | "ReduceMin" if facts.may_be_empty(node.input[0]):
            return "OpenVINO gives another value where there is nothing to reduce"
        case "Mod" if facts[node.input[0]].is_float:
            return "OpenVINO rounds the quotient of large floats"
        case "MaxPool" | "AveragePool" if _pool_differs(node):
            return SETTINGS
        case "Pad" if _crops(node, facts):
            return "OpenVINO can crash on amounts below zero"
        case "Resize" if has("antialias", "exclude_outside"):
            return SETTINGS
        case "Resize" if attribute(node, "keep_aspect_ratio_policy", b"stretch") != b"stretch":
            return SETTINGS
        case "LSTM" if any(node.input[7:]) or has("input_forget"):
            return SETTINGS
        case "Attention" if not node.domain and (gives(3) or has("softcap")):
            return SETTINGS
    return _ALWAYS.get(node.op_type)


def _crops(node: onnx.NodeProto, facts: Facts) -> bool:
    """Whether a Pad is known to take away. Before opset 11, the amounts are an attribute."""
    if len(node.input) == 1:
        return min(attribute(node, "pads", [0])) < 0
    return facts.is_known(node.input[1]) and facts[node.input[1]].bounds.low < 0


def _pool_differs(node: onnx.NodeProto) -> bool:
    """It keeps a last window that starts in the padding, and ignores dilations when it pads by itself."""
    if attribute(node, "auto_pad", b"").startswith(b"SAME") and max(attribute(node, "dilations", [1])) > 1:
        return True
    window = attribute(node, "kernel_shape")
    strides = attribute(node, "strides", [1] * len(window))
    after = attribute(node, "pads", [0] * len(window))[-len(window) :]
    can_start_outside = any(step + pad > size for size, step, pad in zip(window, strides, after, strict=True))
    return bool(attribute(node, "ceil_mode")) and can_start_outside


def _by_types(node: onnx.NodeProto, facts: Facts) -> str | None:
    types = {facts[name].dtype for name in (*node.input, *node.output) if facts[name].of_request}
    if "float64" in types and not (node.op_type in CASTS and types <= {"float32", "float64"}):
        return "OpenVINO computes float64 as f32"
    if any(dtype.startswith(("float8", "float4")) for dtype in types):
        return "OpenVINO rounds floats of 8 bits and fewer otherwise"
    return None


def _by_bounds(node: onnx.NodeProto, facts: Facts) -> Hazard | None:
    made = [facts.results[name] for name in node.output if name]
    if not any(fact.of_request for fact in made):  # an end for Slice may be huge, but a result may not
        room = INT32 if all(map(facts.is_known, node.output)) else EXACT
        fits = not computes_integers(node, facts) or all(x.bounds.within(room) for x in made if x.is_integer)
        return None if fits else Hazard(TOO_WIDE)
    given = [facts[name] for name in node.input]
    if not computes_integers(node, facts):
        is_copied = is_move(node) or node.op_type in (*COMPARISONS, *CASTS)
        copied = given[MOVES.get(node.op_type, slice(None))] if is_copied else []
        return None if all(x.bounds.within(INT32) for x in copied if x.is_integer) else Hazard(TOO_WIDE)
    integers = [fact for fact in (*given, *made) if fact.is_integer]
    if not all(fact.bounds.within(range_of(fact.dtype).cut_to(EXACT)) for fact in integers):
        return Hazard(TOO_WIDE)
    is_assumed = any(fact.origin == Origin.ASSUMED for fact in integers)
    return Hazard(TOO_WIDE, can_be_checked=True) if is_assumed else None
