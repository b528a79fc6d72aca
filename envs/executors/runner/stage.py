"""What the scheduler needs of a stage, which is a part of the model compiled for one device."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np

Values = dict[str, Any]
Entry = Mapping[str, Any]  # a part of manifest.json
Bounds = Sequence[int]  # low and high, both included


class StageCall(Protocol):
    """One request's use of a stage, with output buffers of its own."""

    def __call__(self, values: Values, /) -> None:
        """Read the inputs from `values`, and put the outputs there."""

    def reset(self) -> None: ...


class CompiledStage(Protocol):
    """Made from a stage's entry in the manifest. Only the whole model has "alone_for" there: the objective
    that it is compiled for, since no other stage needs its cores."""

    inputs: Sequence[str]
    outputs: Sequence[str]
    precision: str  # what it computes in, such as "f32" or "bf16"
    width: int  # how many requests it runs at once
    reuses_buffers: bool  # a call's next use overwrites its outputs
    survives_fork: bool  # a child can go on using it, if it was idle
    reloads_after_fork: bool  # a child can compile it again

    def new_call(self) -> StageCall: ...


def as_bits(array: np.ndarray) -> np.ndarray:
    return array.view(f"u{array.itemsize}")
