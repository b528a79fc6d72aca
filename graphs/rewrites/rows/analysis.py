"""Follows the batch through every node of an ONNX model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx
import sympy

from placement.graphs.formats.dims import Sizes, ranges_in
from placement.graphs.formats.onnx.model import OnnxModel
from placement.graphs.formats.onnx.values import Value, array_value, stored_value
from placement.graphs.formats.onnx.walk import STANDARD_DOMAINS, is_pure, reads, subgraphs
from placement.graphs.rewrites.rows.facts import (
    BATCH,
    Refusal,
    RowFact,
    from_value,
    is_open,
    is_whole,
    ratio,
    shaped,
)
from placement.graphs.rewrites.rows.movement import SPLITS_ROWS
from placement.graphs.rewrites.rows.step import NodeFacts
from placement.graphs.rewrites.rows.table import RULES
from placement.graphs.support.errors import InputError


def input_axes(model: OnnxModel, dim: str) -> dict[str, int]:
    """The axis along which each input has the dimension, for those that do."""
    return {name: shape.index(dim) for name, shape in model.declared.items() if dim in shape}


def output_axes(model: OnnxModel, dims: Sizes, dim: str, outputs: Sequence[str]) -> dict[str, int]:
    """For each output that `dim` reaches, the axis along which the results of shards join into the whole's.

    Raises InputError unless that holds for every input, and every size in the ranges of `dims`.
    """
    try:
        walk = _RowWalk(model, dims, dim)
        walk.through(model.nodes, model.values)
        return {name: _joining_axis(name, walk.facts[name]) for name in outputs if name in walk.repeated}
    except Refusal as refusal:
        raise InputError(f"{dim!r} cannot be cut into shards: {refusal}") from None


def _joining_axis(name: str, fact: RowFact) -> int:
    if fact.holds_row_numbers:
        raise Refusal(f"the output {name!r} holds the rows' numbers")
    if fact.axis is None or fact.outer != 1:
        raise Refusal(f"the output {name!r} has no axis with one row after another")
    return fact.axis


class _RowWalk:
    def __init__(self, model: OnnxModel, dims: Sizes, dim: str) -> None:
        self._model = model
        ranges = {name: low for name, (low, _) in ranges_in(dims).items() if name != dim}
        symbols = {
            name: sympy.Dummy(name, integer=True, **{"positive" if low else "nonnegative": True})
            for name, low in ranges.items()
        }
        sizes: dict = {**dims, **symbols, dim: BATCH}
        made = {name for node in model.nodes for name in node.output}
        self.facts = {name: from_value(value) for name, value in model.values.items() if name not in made}
        for name, shape in model.declared.items():
            if shape.count(dim) > 1:
                raise Refusal(f"the input {name!r} has it twice")
            self.facts[name] = shaped(sizes.get(size, size) for size in shape)
        # Values that each shard computes for itself, and those whose inferred sizes hold only at the top.
        self.repeated = set(input_axes(model, dim))
        self._ranged = {name for name, shape in model.declared.items() if ranges.keys() & shape}

    def through(self, nodes: Iterable[onnx.NodeProto], inferred: Mapping[str, Value]) -> None:
        for node in nodes:
            for reached in (self.repeated, self._ranged):
                if not reached.isdisjoint(reads(node)):
                    reached.update(filter(None, node.output))
            try:
                facts = self._outputs(node, inferred if self._ranged.isdisjoint(node.output) else {})
            except Refusal as refusal:
                raise Refusal(f"op {node.name or node.output[0]!r} ({node.op_type}) {refusal}") from None
            self.facts.update(facts)

    def _outputs(self, node: onnx.NodeProto, inferred: Mapping[str, Value]) -> dict[str, RowFact]:
        names, read = [name for name in node.output if name], [self._fact(name) for name in reads(node)]
        step = NodeFacts(node, [self.facts[name] if name else None for name in node.input], self._model.opset)
        if not self.repeated.isdisjoint(names) and _may_be_random(step):
            raise Refusal("is not known to give each shard what it gives the whole batch")
        meets_batch = any(fact.has_rows or fact.holds_batch_size for fact in read)
        if not meets_batch and all(name in inferred for name in names):
            return {name: from_value(inferred[name]) for name in names}
        try:
            facts = self._follow(step)
            if any(node.output[len(facts) :]):
                raise Refusal("has an output that spans the batch")
        except Refusal:
            if meets_batch:
                raise
            return dict.fromkeys(names, RowFact(None))
        pairs = zip(node.output, facts, strict=False)
        return {name: _with_sizes(fact, inferred.get(name)) for name, fact in pairs if name}

    def _fact(self, name: str) -> RowFact:
        if name not in self.facts:
            raise Refusal(f"reads {name!r} before it is made")
        return self.facts[name]

    def _follow(self, step: NodeFacts) -> list[RowFact]:
        kind = step.node.op_type if step.node.domain in STANDARD_DOMAINS else None
        if kind == "If":
            return self._either_branch(step)
        if kind == "Constant":
            return [self._constant(step)]
        if kind not in RULES:
            raise Refusal("is not known to keep the rows apart")
        return _apply_rule(step)

    def _constant(self, step: NodeFacts) -> RowFact:
        value = step.setting(step.node.attribute[0].name)
        if isinstance(value, onnx.TensorProto):
            return from_value(stored_value(value, self._model.folder))
        return (
            from_value(array_value(np.array(value))) if np.array(value).dtype.kind in "if" else RowFact(None)
        )

    def _either_branch(self, step: NodeFacts) -> list[RowFact]:
        condition, names = step[0], ["else_branch", "then_branch"]
        if condition.has_rows or condition.holds_batch_size:
            raise Refusal("chooses its branch by the batch")
        if condition.numbers:
            return self._branch(step.setting(names[condition.numbers[0]]))
        return list(map(_either, *(self._branch(step.setting(name)) for name in names)))

    def _branch(self, body: onnx.GraphProto) -> list[RowFact]:
        """Its names are its own, and nothing was inferred for them."""
        outside = self.facts, self.repeated, self._ranged
        stored = {x.name: from_value(stored_value(x, self._model.folder)) for x in body.initializer}
        self.facts, self.repeated, self._ranged = self.facts | stored, set(self.repeated), set(self._ranged)
        try:
            self.through(body.node, {})
            return [self._fact(value.name) for value in body.output]
        finally:
            self.facts, self.repeated, self._ranged = outside


def _may_be_random(step: NodeFacts) -> bool:
    """A Dropout is random in training, also inside a subgraph."""
    nodes = [step.node, *(child for body in subgraphs(step.node) for child in body.node)]
    training = step.optional(2) if step.node.op_type == "Dropout" else None
    if training is not None and training.numbers == [0]:
        return False
    return not is_pure(step.node) or any(x.op_type == "Dropout" and any(x.input[2:]) for x in nodes)


def _apply_rule(step: NodeFacts) -> list[RowFact]:
    """The checks around the rule refuse whatever it does not expressly carry along."""
    rule = RULES[step.node.op_type]
    given = [(position, fact) for position, fact in enumerate(step.inputs) if fact is not None]
    if any(fact.has_rows and position not in rule.rows for position, fact in given):
        raise Refusal("takes its weights, sizes or settings from the rows")
    try:
        found = rule.follow(step)
    except (IndexError, ValueError) as error:  # a malformed node, which only a run would have shown
        raise Refusal(f"does not fit its inputs ({error})") from error
    facts = found if isinstance(found, list) else [found]
    for fact in facts:
        if fact.data is None and any(x.holds_batch_size and n not in rule.sizes for n, x in given):
            raise Refusal("uses the batch's size as a value")
        if fact.index is None and any(x.holds_row_numbers and n not in rule.row_numbers for n, x in given):
            raise Refusal("uses the rows' numbers as values")
        if fact.layout and not (is_whole(fact.outer) and is_whole(ratio(fact.layout[0], BATCH * fact.outer))):
            raise Refusal(SPLITS_ROWS)
    return facts


def _either(first: RowFact, second: RowFact) -> RowFact:
    if any(fact.holds_batch_size or fact.holds_row_numbers for fact in (first, second)):
        raise Refusal("uses the batch's size as a value")
    if (first.rank, first.axis, first.layout) != (second.rank, second.axis, second.layout):
        raise Refusal("has branches that put the batch in different places")
    return first.computed(a if a == b else None for a, b in zip(first.shape, second.shape, strict=True))


def _with_sizes(fact: RowFact, inferred: Value | None) -> RowFact:
    """Where no range is in play, ONNX's inference knows the sizes that a rule leaves open."""
    if inferred is None or inferred.dims is None or fact.sizes is None or len(inferred.dims) != fact.rank:
        return fact
    pairs = zip(fact.shape, inferred.dims, strict=True)
    return replace(fact, sizes=shaped(n if is_open(x) and n is not None else x for x, n in pairs).shape)
