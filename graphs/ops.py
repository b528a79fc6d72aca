"""The parts of a graph: ops, and the tensors between them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

QUANTISED_OPS = ("Quantize", "Dequantize", "QLinear", "Integer", "NBits", "QGemm")  # parts of their types
# A tensor's size is from its shape, the most that the graph allows, a run on example inputs, or a guess.
SHAPE, BOUND, RUN, GUESS = "shape", "bound", "run", "guess"


@dataclass(frozen=True, slots=True)
class Tensor:
    """A value that flows between ops. One that no op makes is a model input."""

    name: str
    nbytes: int
    shape: tuple[int, ...] | None = None
    dtype: str = ""
    copy_seconds: float | None = None  # a recorded copy time, which replaces the link's formula
    sized_by: str = SHAPE
    hashed_bytes: int | None = None  # stands for `nbytes` in fingerprints, which must not depend on the data


class Kernel(NamedTuple):
    """One call on a device, as the cost model sees it. `graphs.work` has a maker for each kind."""

    kind: str  # one of work.KINDS
    flops: float
    nbytes: float  # read and written
    dtype: str = "float32"  # of the arithmetic, not of stored weights
    # A product is `batch` times (rows, inner) by (inner, columns). A softmax or norm has rows and columns.
    batch: float = 1.0
    rows: float = 1.0
    inner: float = 1.0
    columns: float = 1.0
    transposed: bool = False  # the right-hand matrix is stored as (columns, inner), as in a linear layer


@dataclass(frozen=True, slots=True)
class Op:
    """One unit of placement, with the weights and shape arithmetic that belong to it."""

    name: str
    type: str
    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    weights: tuple[str, ...] = ()  # keys of Graph.weights; several ops may share one
    state_bytes: int = 0
    flops: float | None = None  # None: the op is not understood
    seconds: float | None = None  # recorded, on a device of speed 1
    backward_seconds: float | None = None
    host_seconds: float | None = None  # recorded on the host device
    host_only: bool = False
    group: str | None = None  # ops of one group stay on one device
    kernels: tuple[Kernel, ...] | None = None  # its work; None: it follows from its type, flops and tensors
    attributes: Mapping[str, float] = field(default_factory=dict, hash=False)  # the user's own features
    # Recorded on each named device, with inf or no entry where it cannot run. `seconds` is then their mean.
    device_seconds: Mapping[str, float] | None = field(default=None, hash=False)


class SavedCosts(NamedTuple):
    """What a saved problem holds besides its graph and its devices."""

    objective: str
    figures: Mapping[str, Any]  # the fields of saved_problem.SavedFigures


class Parts(NamedTuple):
    """What a Graph is made from."""

    name: str
    ops: Sequence[Op]
    tensors: Mapping[str, Tensor]
    weights: Mapping[str, int]
    outputs: Sequence[str] | None
