"""One node, with what is known of its inputs."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import onnx
from onnx import helper

from placement.graphs.rewrites.rows.facts import Refusal, RowFact, Size

ACROSS = "works across the batch"


@dataclass(frozen=True)
class NodeFacts:
    node: onnx.NodeProto
    inputs: Sequence[RowFact | None]  # None for one that is left out
    opset: int

    def __getitem__(self, position: int) -> RowFact:
        if (fact := self.optional(position)) is None:
            raise Refusal("lacks an input")
        return fact

    def optional(self, position: int) -> RowFact | None:
        return self.inputs[position] if position < len(self.inputs) else None

    @property
    def given(self) -> list[RowFact]:
        return [fact for fact in self.inputs if fact is not None]

    def setting(self, name: str, default: Any = None) -> Any:
        found = (helper.get_attribute_value(x) for x in self.node.attribute if x.name == name)
        return next(found, default)

    def axis(self, default: int = 0) -> int:
        """The attribute, as an axis of the first input."""
        return counted(self.setting("axis", default), self[0].rank)

    def formulas(self, position: int) -> list[Size]:
        if (data := self[position].data) is None:
            raise Refusal("takes sizes or axes that only a request shows")
        return list(data.flat)

    def numbers(self, position: int, name: str = "") -> list[int] | None:
        """A constant input, which older opsets give as the attribute `name`. None if it is left out."""
        if (fact := self.optional(position)) is None:
            return self.setting(name)
        if fact.numbers is None:
            raise Refusal("takes sizes or axes that are not constant")
        return fact.numbers


def counted(axis: int, rank: int) -> int:
    """From the front."""
    if not -rank <= axis < rank:
        raise Refusal("names an axis that its input lacks")
    return axis % rank


def within_rows(fact: RowFact, axes: Iterable[int]) -> set[int]:
    """The axes that an op works along, counted from the front. The batch may not be one."""
    found = {counted(axis, fact.rank) for axis in axes}
    if fact.axis in found:
        raise Refusal(ACROSS)
    return found
