"""An unoptimised HLO module as nodes, features and edges."""

import math
import re
from typing import Any, NamedTuple

import numpy as np

# Changing either list, or the features below, changes what the columns mean: give COLUMNS a new number.
COLUMNS = "placement-hlo-1"
MAX_RANK = 6
_OPCODES = (  # noqa: SIM905
    "other abs add and broadcast call clamp compare concatenate conditional constant convert convolution "
    "copy cos customcall divide dot dynamicslice dynamicupdateslice erf exp gather gettupleelement iota "
    "isfinite log logistic maximum minimum multiply negate not or pad parameter power reduce reducewindow "
    "reshape reverse rsqrt scatter select selectandscatter sign sin slice sort sqrt subtract tanh "
    "transpose tuple while "
).split()
_TYPES = ("pred", "s32", "u32", "f16", "bf16", "f32", "f64")


class HloGraph(NamedTuple):
    features: np.ndarray
    opcodes: np.ndarray
    edges: np.ndarray  # [u, v] means that u reads v, or calls the computation that ends in v
    parameters: list[int]  # the nodes of the program's arguments
    results: list[int]


def _numbers(pattern: str, text: str) -> list[int]:
    found = re.search(pattern, text)
    return [int(number) for number in re.findall(r"\d+", found[1])] if found else []


def _padded(values: list[int], fill: int = 0) -> list[int]:
    return (values + [fill] * MAX_RANK)[:MAX_RANK]


def _features(text: str) -> list[float]:
    """`text` is what follows the "=" of an instruction. A tuple has no type or shape of its own."""
    shape = _numbers(r"^\w+\[([\d,]*)\]", text)
    features = [float(text.startswith(f"{name}[")) for name in _TYPES]
    features += [len(shape), math.prod(shape), *_padded(shape), *_padded(shape[::-1])]
    features += _padded(_numbers(r"^\w+\[[\d,]*\]\{([\d,]*)", text), -1)
    for key in ("size", "stride", "rhs_dilate"):
        features += _padded(_numbers(rf"window=\{{[^}}]*?\b{key}=([\dx]+)", text))
    for key in ("dimensions", "lhs_contracting_dims", "rhs_contracting_dims", "lhs_batch_dims"):
        axes = _numbers(rf"\b{key}=\{{([\d,]*)", text)
        features += [axis in axes for axis in range(MAX_RANK)]
    return [*features, sum(_numbers(r"feature_group_count=(\d+)", text))]


def read_hlo(lowered: Any) -> HloGraph:
    """From `jax.jit(f).lower(...)`. Computations come before their callers, so the entry is the last."""
    features, edges = [], []
    opcodes: list[int] = []
    roots: dict[str, int] = {}
    for computation in lowered.compiler_ir("hlo").get_hlo_module().computations():
        node_of: dict[str, int] = {}
        parameters: dict[int, int] = {}
        for instruction in computation.instructions():
            node = node_of[instruction.name] = len(opcodes)
            text = instruction.to_string().partition(" = ")[2].partition(", metadata=")[0]
            opcode = instruction.opcode.name.removeprefix("k").lower()
            operands = [node_of[operand.name] for operand in instruction.operands()]
            called = re.findall(r"\b(?:to_apply|body|condition)=%([\w.-]+)", text)
            edges += [(node, other) for other in sorted({*operands, *(roots[name] for name in called)})]
            opcodes.append(_OPCODES.index(opcode) if opcode in _OPCODES else 0)
            features.append([*_features(text), len(operands), len(instruction.users())])
            if opcode == "parameter":
                parameters[_numbers(r"parameter\((\d+)", text)[0]] = node
            else:
                results = operands if opcode == "tuple" else [node]
        roots[computation.name] = node
    return HloGraph(
        np.array(features, np.float32),
        np.array(opcodes),
        np.array(edges, np.int64).reshape(-1, 2),
        [parameters[number] for number in sorted(parameters)],
        results,
    )
