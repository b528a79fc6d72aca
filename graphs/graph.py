"""The computation graph that every importer makes and every placer reads."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from placement.graphs.ops import GUESS, RUN, Op, Parts, SavedCosts, Tensor
from placement.graphs.support.errors import InputError, some

if TYPE_CHECKING:
    import networkx

    from placement.graphs.arrays import GraphArrays

MAX_OPS = 1_000_000
_SIZES = "the sizes of tensors"


@dataclass(frozen=True)
class Source:
    """The model behind a graph, for the executors and exporters that know its format."""

    format: str
    model: Any = None
    origin: str | None = None  # what load_graph needs to load it again
    dims: Mapping[str, int | tuple[int, int]] = field(default_factory=dict)  # a range is costed at its top
    cluster: Mapping[str, Any] | None = None  # the file's own devices, as the tables of a cluster file
    notes: tuple[str, ...] = ()  # guesses that the user should know of
    inputs: Mapping[str, Any] | None = None  # the user's example values, in place of made ones
    # The shape of each input that has a ranged dimension, with the dimension's name in place of its size.
    axes: Mapping[str, tuple[int | str, ...]] = field(default_factory=dict)
    rewrites: tuple[Mapping[str, Any], ...] = ()  # JSON values: what made this graph from `original`
    original: "Graph | None" = None
    saved: SavedCosts | None = None


def check_size(op_count: int) -> None:
    if op_count > MAX_OPS:
        raise InputError(f"the graph has {op_count:,} ops, over the limit of {MAX_OPS:,}")


class Graph:
    """Ops in topological order and the tensors between them. Treat it as immutable.

    Ops that are given in a valid order keep it. With `canonical`, the order follows from the structure
    alone, so that it does not depend on how a file stored its nodes.
    """

    def __init__(
        self,
        ops: Iterable[Op],
        tensors: Iterable[Tensor],
        *,
        weights: Mapping[str, int] | None = None,
        outputs: Iterable[str] | None = None,
        name: str = "graph",
        source: Source | None = None,
        canonical: bool = False,
    ) -> None:
        given, values = list(ops), list(tensors)
        if not given:
            raise InputError("the graph has no ops")
        check_size(len(given))
        _check_distinct("op", [op.name for op in given])
        _check_distinct("tensor", [tensor.name for tensor in values])
        _check_distinct("op output", [made for op in given for made in op.outputs])
        self.name = name
        self.source = source or Source("graph")
        self.weights: Mapping[str, int] = dict(weights or {})
        self.tensors: Mapping[str, Tensor] = {tensor.name: tensor for tensor in values}
        self._check_references(given)

        makers = {made: position for position, op in enumerate(given) for made in op.outputs}
        read = {used for op in given for used in op.inputs}
        unread = sorted(made for made in makers if made not in read)
        self.inputs = tuple(tensor for tensor in self.tensors if tensor not in makers)
        self.outputs = tuple(unread if outputs is None else outputs)
        if missing := [output for output in self.outputs if output not in self.tensors]:
            raise InputError(f"model outputs {some(missing)} are not tensors of the graph")

        roots = list(range(len(given)))
        if canonical:
            roots.sort(key=lambda position: given[position].name)
            roots = [makers[output] for output in self.outputs if output in makers] + roots
        self.ops = tuple(given[position] for position in _depth_first(given, makers, roots))
        self.position: Mapping[str, int] = {op.name: position for position, op in enumerate(self.ops)}

    def _check_references(self, ops: Sequence[Op]) -> None:
        for op in ops:
            missing = [name for name in (*op.inputs, *op.outputs) if name not in self.tensors]
            missing += [name for name in op.weights if name not in self.weights]
            if missing:
                raise InputError(f"op {op.name!r} uses {some(missing)}, which the graph does not have")
            for amount in (op.state_bytes, op.flops, op.seconds, op.backward_seconds, op.host_seconds):
                _check_amount("op", op.name, amount)
        for tensor in self.tensors.values():
            _check_amount("tensor", tensor.name, tensor.nbytes)
            _check_amount("tensor", tensor.name, tensor.copy_seconds)
        for name, nbytes in self.weights.items():
            _check_amount("weight", name, nbytes)

    def __len__(self) -> int:
        return len(self.ops)

    def __repr__(self) -> str:
        return f"<Graph {self.name!r}: {len(self)} ops, {len(self.tensors)} tensors>"

    @property
    def weight_bytes(self) -> int:
        return sum(self.weights.values())

    @property
    def _parts(self) -> Parts:
        return Parts(self.name, self.ops, self.tensors, self.weights, self.outputs)

    @cached_property
    def arrays(self) -> "GraphArrays":
        from placement.graphs.arrays import build_arrays

        return build_arrays(self._parts)

    @cached_property
    def digests(self) -> Mapping[str, str]:
        """A short hash of each op's type, wiring and sizes; weight values and times are left out."""

        def digest(op: Op) -> str:
            sizes = [
                [(name, _hashed_bytes(self.tensors[name])) for name in names]
                for names in (op.inputs, op.outputs)
            ]
            text = repr((op.type, sizes, sorted(int(self.weights[name]) for name in op.weights)))
            return hashlib.blake2s(text.encode(), digest_size=4).hexdigest()

        return {op.name: digest(op) for op in self.ops}

    @cached_property
    def fingerprint(self) -> str:
        return hashlib.sha256(repr(sorted(self.digests.items())).encode()).hexdigest()[:32]

    def resized(self, sizes: Mapping[str, int]) -> "Graph":
        """A copy with the same fingerprint, in which these tensors have the bytes that a run gave."""
        tensors = dict(self.tensors)
        for name, nbytes in sizes.items():
            tensors[name] = with_bytes(tensors[name], nbytes, RUN)
        ops = (scaled(op, self.tensors, tensors) for op in self.ops) if sizes else self.ops
        notes = [note for note in self.source.notes if not note.startswith(_SIZES)]
        source = replace(self.source, notes=(*notes, *size_notes(tensors.values())))
        copy = Graph(
            ops, tensors.values(), weights=self.weights, outputs=self.outputs, name=self.name, source=source
        )
        vars(copy)["_made_from"] = self  # which may own the model's temporary files
        return copy

    def to_networkx(self) -> "networkx.DiGraph":
        from placement.graphs.convert import to_networkx

        return to_networkx(self._parts)

    @staticmethod
    def from_networkx(digraph: "networkx.DiGraph") -> "Graph":
        from placement.graphs.convert import from_networkx

        name, ops, tensors, weights, outputs = from_networkx(digraph)
        return Graph(ops, tensors.values(), weights=weights, outputs=outputs, name=name)

    def to_pyg(self) -> Any:
        from placement.graphs.convert import to_pyg

        return to_pyg(self._parts, self.arrays)


def _hashed_bytes(tensor: Tensor) -> int:
    return int(tensor.nbytes if tensor.hashed_bytes is None else tensor.hashed_bytes)


def with_bytes(tensor: Tensor, nbytes: int, sized_by: str) -> Tensor:
    return replace(tensor, nbytes=nbytes, sized_by=sized_by, hashed_bytes=_hashed_bytes(tensor))


def scaled(op: Op, before: Mapping[str, Tensor], after: Mapping[str, Tensor]) -> Op:
    """Its work is taken to follow its tensors' size. State is as large as the result of reading it."""
    old, new = (sum(side[name].nbytes for name in (*op.inputs, *op.outputs)) for side in (before, after))
    if old == new:
        return op
    state_bytes = op.state_bytes and sum(after[name].nbytes for name in op.outputs)
    return replace(op, flops=op.flops and op.flops * new / max(old, 1), state_bytes=state_bytes)


def size_notes(tensors: Iterable[Tensor]) -> list[str]:
    remarks = {
        GUESS: "are not known before a run, and are guessed",
        RUN: "are those of the example inputs; a request that makes them larger needs more memory",
    }
    listed = [tensor for tensor in tensors if tensor.sized_by in remarks]
    found = {way: [tensor.name for tensor in listed if tensor.sized_by == way] for way in remarks}
    return [f"{_SIZES} {some(names, 3)} {remarks[way]}" for way, names in found.items() if names]


def _check_distinct(kind: str, names: Sequence[str]) -> None:
    if len(set(names)) < len(names):
        repeated = [name for name, count in Counter(names).items() if count > 1]
        raise InputError(f"{kind} names must be distinct, and {some(repeated)} repeat")


def _check_amount(kind: str, name: str, amount: float | None) -> None:
    if amount is not None and not 0 <= amount < math.inf:
        raise InputError(f"{kind} {name!r} has a size or time of {amount}; it must be finite and at least 0")


def _depth_first(ops: Sequence[Op], makers: Mapping[str, int], roots: Iterable[int]) -> list[int]:
    """Each op after its producers. The stack is explicit, since graphs are deeper than Python's."""
    unseen, on_path, done = 0, 1, 2
    state = bytearray(len(ops))
    order = []
    for root in roots:
        if state[root] != unseen:
            continue
        state[root] = on_path
        path = [(root, iter(ops[root].inputs))]
        while path:
            position, inputs = path[-1]
            for name in inputs:
                maker = makers.get(name)
                if maker is None or state[maker] == done:
                    continue
                if state[maker] == on_path:
                    walked = [step for step, _ in path]
                    cycle = [ops[step].name for step in reversed(walked[walked.index(maker) :])]
                    raise InputError(f"the graph has a cycle through the ops {some(cycle, 10)}")
                state[maker] = on_path
                path.append((maker, iter(ops[maker].inputs)))
                break
            else:
                state[position] = done
                order.append(position)
                path.pop()
    return order
