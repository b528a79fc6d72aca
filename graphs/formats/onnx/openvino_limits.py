"""What each call must check for OpenVINO to give the right values of a piece of an ONNX model.

Each node's needs are carried back to the piece's inputs. A value inside it is checked only where the graph
cannot vouch for it, as after a division by something that may be zero.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx

from placement.graphs.formats.onnx.bounds import ANY, MOVES, Bounds, is_move
from placement.graphs.formats.onnx.facts import CARRY_A_MASK, CASTS, MEASURES, SMALL, Facts
from placement.graphs.formats.onnx.openvino_hazards import computes_integers, keeps_nan
from placement.graphs.formats.onnx.walk import bodies, reads

MODERATE = Bounds(-1e18, 1e18)  # floats whose products are still finite
LEAST_FLOAT = float(np.finfo(np.float32).min)
# These lose a lone NaN, but keep a whole row of them, as a softmax over nothing gives.
KEEP_NAN_ROWS = ("Softmax", "LayerNormalization", "RMSNormalization", "Gelu")


def find_limits(nodes: Sequence[onnx.NodeProto], inputs: Iterable[str], facts: Facts) -> dict[str, Bounds]:
    """The values to check, and the bounds that they must keep. `nodes` are in topological order."""
    makers = {name: node for node in nodes for name in node.output}
    limits = facts.table_limits(nodes)  # beyond a table ONNX Runtime fails, and OpenVINO gives zeros
    checked = {*inputs, *(limits.keys() & makers.keys()), *facts.not_finite}
    loses_rows: set[str] = set()  # values from which a row of NaN reaches an op that loses it
    for node in reversed(nodes):
        read = [x for x in reads(node) if facts[x].of_request and not _replaces_nan(node, x, makers)]
        keeps_rows = keeps_nan(node, facts) or node.op_type in KEEP_NAN_ROWS
        if node.op_type not in MEASURES and not (keeps_rows and loses_rows.isdisjoint(node.output)):
            loses_rows.update(name for name in read if facts[name].is_float)
        wanted = [limits[name] for name in node.output if name in limits]
        for name in read if node.op_type not in MEASURES else ():
            if facts[name].is_integer:
                limit = _integer_limit(node, name, wanted, facts)
            else:
                limit = _float_limit(node, wanted, loses_rows, facts) if facts[name].is_float else None
            if limit is not None:
                limits[name] = limit.cut_to(limits.get(name, ANY))
            if limit is SMALL and not facts[name].bounds.within(SMALL):
                checked.add(name)
    checked |= facts.empty_rows & loses_rows
    return {name: limit for name, limit in limits.items() if name in checked}


def _integer_limit(node: onnx.NodeProto, name: str, wanted: Sequence[Bounds], facts: Facts) -> Bounds | None:
    """Arithmetic is exact as long as its operands keep the bounds that were worked out for them."""
    if is_move(node) or facts.keeps_integers(node):
        is_needed = bool(wanted) and name in node.input[MOVES.get(node.op_type, slice(1))]
    else:
        is_needed = computes_integers(node, facts) or bool(bodies(node))
    return facts[name].bounds if is_needed else None


def _float_limit(
    node: onnx.NodeProto, wanted: Sequence[Bounds], loses_rows: set[str], facts: Facts
) -> Bounds | None:
    made = node.output[0]
    if node.op_type in CASTS and facts[made].is_integer:
        return SMALL
    if node.op_type == "Softmax":  # a mask may be as low as it likes
        may_empty = made in facts.empty_rows or made not in loses_rows
        return Bounds(-math.inf if may_empty else LEAST_FLOAT, MODERATE.high)
    if not keeps_nan(node, facts):
        return MODERATE
    if not (wanted and facts[made].is_float):
        return None
    low = max(limit.low for limit in wanted) if node.op_type in CARRY_A_MASK else MODERATE.low
    return Bounds(min(low, MODERATE.low), MODERATE.high)


def _replaces_nan(node: onnx.NodeProto, name: str, makers: Mapping[str, onnx.NodeProto]) -> bool:
    """Where(IsNaN(x), other, x) passes on no NaN of x."""
    test = makers.get(node.input[0]) if node.op_type == "Where" else None
    return test is not None and test.op_type == "IsNaN" and test.input[0] == name == node.input[2]
