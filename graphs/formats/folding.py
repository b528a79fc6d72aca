"""From a file's nodes to ops: weights, the chains that prepare them and shape arithmetic join their users."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from placement.graphs.graph import Graph, Op, Source, Tensor, scaled, size_notes, with_bytes
from placement.graphs.ops import BOUND, GUESS

# A constant made from more weights than this counts as its own result, which keeps long chains linear.
MAX_SOURCES = 32
MAX_RANK = 16  # a longer list of numbers is data, and not a shape
MAX_BOUND = 2**50  # bytes. A larger one says nothing, and sums of such would overflow
# Types of ONNX and OpenVINO whose outputs have no more elements than their first input.
_NEVER_GROW = re.compile(
    "Reshape|Flatten|Squeeze|Unsqueeze|Transpose|Identity|Cast|Convert|Slice|StridedSlice|(Variadic)?Split"
    "|Compress|Unique|TopK|Reduce[A-Z].*|Arg(Max|Min)|CumSum|(Log)?Soft[mM]ax|Dropout|Clip|Clamp|(Logical)?Not"
    "|Abs|Neg(ative)?|Exp|Log|Sqrt|Erf|Floor|Ceil(ing)?|Round|Sin|Cos|Tanh|Sigmoid|(Leaky)?Re[lL][uU]|Gelu"
)


@dataclass(frozen=True, slots=True)
class Node:
    op: Op  # with every input, constants included
    pure: bool = True  # constant inputs give a constant result
    reads_shape: bool = False  # reads only a shape, and that shape is known
    body_bytes: int = 0  # weights inside its subgraphs


def never_grows(kind: str) -> bool:
    return _NEVER_GROW.fullmatch(kind) is not None


def distinct_names(wishes: Sequence[tuple[str, str]]) -> list[str]:
    """For each (name, fallback): the name, unless it is empty or repeated."""
    counts = Counter(name for name, _ in wishes)
    taken = {name for name, count in counts.items() if name and count == 1}
    names = [name if name in taken else "" for name, _ in wishes]
    tries: Counter[str] = Counter()
    for index in sorted((i for i, name in enumerate(names) if not name), key=lambda i: wishes[i][1]):
        name = fallback = wishes[index][1]
        while name in taken:
            tries[fallback] += 1
            name = f"{fallback}_{tries[fallback] + 1}"
        taken.add(name)
        names[index] = name
    return names


def fold(
    nodes: Iterable[Node],
    tensors: Mapping[str, Tensor],
    *,
    stored: Iterable[str],
    inputs: Sequence[str],
    outputs: Sequence[str],
    name: str,
    source: Source,
    most_bytes: Mapping[str, int],
) -> Graph:
    """`nodes` are in topological order. `tensors` describes every value, the `stored` weights too.

    A tensor with no shape takes its `most_bytes`, if it has any, in place of the reader's guess.
    Reading a shape that varies within a range is an op. The arithmetic on its result still joins its users.
    """
    # Each constant, and the weights that it is made from.
    sources: dict[str, tuple[str, ...]] = {weight: (weight,) for weight in stored}
    # Each result of arithmetic on shapes that vary, and the shapes that it is made from.
    shapes: dict[str, tuple[str, ...]] = {}
    results, varying = set(outputs), set(source.axes)
    ops, weights = [], {}
    for node in nodes:
        op = node.op
        used = tuple(dict.fromkeys(weight for x in op.inputs for weight in sources.get(x, ())))
        read = tuple(y for x in op.inputs for y in shapes.get(x, () if x in sources else (x,)))
        if not varying.isdisjoint(op.inputs):
            varying.update(op.outputs)
            if node.reads_shape:
                shapes.update({made: (made,) for made in op.outputs})
            elif all(x in shapes for x in read) and _is_arithmetic(node, tensors, results):
                shapes.update(dict.fromkeys(op.outputs, tuple(dict.fromkeys(read))))
                sources.update(dict.fromkeys(op.outputs, used))
                continue
        elif (node.reads_shape or (node.pure and not read)) and results.isdisjoint(op.outputs):
            if node.reads_shape:
                sources.update(dict.fromkeys(op.outputs, ()))
            elif node.body_bytes or len(used) > MAX_SOURCES or _generates(op, tensors):
                sources.update({made: (made,) for made in op.outputs})
            else:
                sources.update(dict.fromkeys(op.outputs, used))
            continue
        weights.update({weight: tensors[weight].nbytes for weight in used})
        if node.body_bytes:
            used += (body := f"{op.name} (subgraphs)",)
            weights[body] = node.body_bytes
        ops.append(replace(op, inputs=read, weights=used))

    made = sorted(x for op in ops for x in op.outputs)
    sized = {x: tensors[x] for x in (*inputs, *made)}
    if shapeless := [x for x in made if tensors[x].shape is None]:
        for x in shapeless:
            is_bounded = most_bytes.get(x, MAX_BOUND) < MAX_BOUND
            sized[x] = (
                with_bytes(sized[x], most_bytes[x], BOUND)
                if is_bounded
                else replace(sized[x], sized_by=GUESS)
            )
        ops = [scaled(op, tensors, sized) for op in ops]
        source = replace(source, notes=(*source.notes, *size_notes(sized.values())))
    flowing = sized.values()
    weights = dict(sorted(weights.items()))
    return Graph(ops, flowing, weights=weights, outputs=outputs, name=name, source=source, canonical=True)


def _is_arithmetic(node: Node, tensors: Mapping[str, Tensor], results: set[str]) -> bool:
    made = [tensors[x].shape for x in node.op.outputs]
    short = all(shape is not None and len(shape) <= 1 and math.prod(shape) <= MAX_RANK for shape in made)
    return short and node.pure and not node.body_bytes and results.isdisjoint(node.op.outputs)


def _generates(op: Op, tensors: Mapping[str, Tensor]) -> bool:
    """Whether it makes more values than it reads, as ConstantOfShape does. Then its result is the weight."""
    read, made = (sum(math.prod(tensors[x].shape or ()) for x in side) for side in (op.inputs, op.outputs))
    return made > read
