"""A traced model as a list of steps, the graph that it makes, and the pieces that run its stages."""

import hashlib
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

from placement.graphs.formats.dims import check_sizes
from placement.graphs.formats.traced.ranges import Ranges, Shapes, resized
from placement.graphs.formats.traced.signature import Signature
from placement.graphs.graph import Graph, Op, Source, Tensor
from placement.graphs.support.errors import InputError, some


@dataclass(frozen=True, eq=False)
class Step:
    """One primitive of the framework. `run(device, *inputs)` gives its outputs, and changes none of them."""

    name: str
    type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    run: Callable[..., Sequence[Any]]
    flops: float | None
    light: bool = False  # cheap and repeatable, so on weights alone it belongs to the ops that use it
    effect: bool = False  # runs even if nothing reads it
    after: tuple[str, ...] = ()  # outputs of earlier steps that it waits for without reading them
    group: str | None = None
    modules: tuple[str, ...] = ()  # the PyTorch modules whose calls it is inside, outermost first
    key: str = ""  # equal for steps that do the same work on inputs of the same shapes


@dataclass(frozen=True)
class Layout:
    """A PyTorch module's tree, by dotted path. What is registered twice maps to its first path."""

    modules: Mapping[str, str]
    tensors: Mapping[str, str]  # parameters and buffers, used or not
    values: Mapping[str, str]  # a weight or state of the program -> a path of `tensors`


@dataclass(frozen=True)
class TracedPiece:
    """The steps of one stage."""

    steps: tuple[Step, ...]
    inputs: tuple[str, ...]  # model inputs, state, and tensors of other stages
    weights: tuple[str, ...]
    outputs: tuple[str, ...]

    @cached_property
    def _last_used(self) -> list[list[str]]:
        """For each step, the values that nothing needs after it."""
        last = {name: i for i, step in enumerate(self.steps) for name in (*step.inputs, *step.outputs)}
        last_used: list[list[str]] = [[] for _ in self.steps]
        for name in last.keys() - self.outputs:
            last_used[last[name]].append(name)
        return last_used

    def run(self, device: Any, weights: Sequence[Any], inputs: Sequence[Any]) -> list[Any]:
        values = dict(zip((*self.weights, *self.inputs), (*weights, *inputs), strict=True))
        for step, last_used in zip(self.steps, self._last_used, strict=True):
            for i, value in enumerate(step.run(device, *map(values.__getitem__, step.inputs))):
                values[step.outputs[i]] = value
            for name in last_used:
                del values[name]
        return [values[name] for name in self.outputs]


class Names:
    """Hands out distinct names, the same ones on every load."""

    def __init__(self) -> None:
        self._taken: set[str] = set()
        self._counts: Counter[str] = Counter()

    def new(self, wish: str) -> str:
        name = wish
        while name in self._taken:
            self._counts[wish] += 1
            name = f"{wish}_{self._counts[wish]}"
        self._taken.add(name)
        return name


@dataclass(eq=False)
class TracedProgram:
    """A PyTorch or JAX model as steps over named values. from_torch and from_jax fill it in."""

    framework: str
    signature: Signature
    # A function and its arguments. Steps cannot be pickled, so a worker traces the model again.
    retrace: tuple[Callable[..., "TracedProgram"], tuple[Any, ...]]
    names: Names
    steps: list[Step] = field(default_factory=list)
    tensors: dict[str, Tensor] = field(default_factory=dict)  # every value
    examples: dict[str, Any] = field(default_factory=dict)  # the model's inputs
    weights: dict[str, Any] = field(default_factory=dict)
    state: dict[str, Any] = field(default_factory=dict)  # buffers that a call changes, as they start
    updates: dict[str, str] = field(default_factory=dict)  # state or input -> its value after a call
    results: list[str] = field(default_factory=list)  # the leaves of what the model returns
    assemble: Callable[[list[Any]], Any] = list  # those leaves -> what the model returns
    original: Any = None  # the model uncut: for JAX a function of the traced leaves; see also torch_modules
    hollow: list[str] = field(default_factory=list)  # weights and examples that are only shapes
    layout: Layout | None = None
    writers: frozenset[str] = frozenset()  # PyTorch modules that write to a tensor that they were given
    notes: list[str] = field(default_factory=list)
    watch: Any = None  # its `check()` raises once the model is no longer what was traced
    effects: list[str] = field(default_factory=list)  # what a call of a PyTorch module does besides its steps
    ranges: Ranges | None = None
    guard: Callable[[Shapes], bool] | None = None  # whether the steps hold for shapes besides the example's
    placed: WeakValueDictionary | None = None  # weights on devices, shared by the traces of one model

    def __reduce__(self) -> tuple[Any, ...]:
        return self.retrace

    def set_ranges(self, ranges: Ranges | None) -> None:
        if ranges is not None:
            self.ranges, self.placed = ranges, WeakValueDictionary()
            for leaf in self.signature.leaves:
                leaf.varies = leaf.name in ranges.inputs

    def covers(self, shapes: Shapes) -> bool:
        is_example = all(self.tensors[name].shape == shape for name, shape in shapes.items())
        return is_example or (self.guard is not None and self.guard(shapes))

    def traced_for(self, shapes: Shapes) -> "TracedProgram":
        """Another trace of the same model, for other shapes of its inputs."""
        trace, (model, *_) = self.retrace
        examples = {name: resized(self.examples[name], shape) for name, shape in shapes.items()}
        try:
            return trace(model, *self.signature.call(examples), self.ranges, self)
        except InputError as error:
            where = ", ".join(f"{name}{list(shape)}" for name, shape in shapes.items())
            raise InputError(f"for {where}, {error}") from error

    @cached_property
    def outputs(self) -> tuple[str, ...]:
        """The results, then the new values of the inputs that the model writes to."""
        written = [new for old, new in self.updates.items() if old not in self.state]
        return tuple(dict.fromkeys([*self.results, *written]))

    @cached_property
    def digest(self) -> str:
        """Unlike a graph's fingerprint, it covers each step's settings and the bodies of loops."""
        keys = re.sub(r" at 0x[0-9a-f]+", "", "\n".join(step.key for step in self.steps))
        return hashlib.sha256(keys.encode()).hexdigest()[:32]

    @cached_property
    def live(self) -> dict[str, Step]:
        """The steps that a result, an update or a side effect needs."""
        needed = {*self.results, *self.updates.values()}
        live = []
        for step in reversed(self.steps):
            if step.effect or not needed.isdisjoint(step.outputs):
                needed.update(step.inputs)
                live.append(step)
        return {step.name: step for step in reversed(live)}

    @cached_property
    def _folded(self) -> dict[str, Step]:
        """Values that come cheaply from weights alone, with the step that makes each."""
        final = {*self.results, *self.updates.values()}
        folded: dict[str, Step] = {}
        for step in self.live.values():
            constant = all(name in self.weights or name in folded for name in step.inputs)
            if constant and step.light and not step.effect and final.isdisjoint(step.outputs):
                folded.update(dict.fromkeys(step.outputs, step))
        return folded

    @cached_property
    def ops(self) -> dict[str, Step]:
        """The steps that are placed."""
        folded = set(self._folded.values())
        return {name: step for name, step in self.live.items() if step not in folded}

    @cached_property
    def _position(self) -> dict[Step, int]:
        return {step: position for position, step in enumerate(self.steps)}

    @cached_property
    def _readers(self) -> dict[str, set[str]]:
        readers: dict[str, set[str]] = {}
        for step in self.ops.values():
            for name in (*step.inputs, *step.after):
                readers.setdefault(name, set()).add(step.name)
        return readers

    def chain(self, steps: Iterable[Step]) -> list[Step]:
        """The folded steps behind these, in running order."""
        found: set[Step] = set()
        waiting = list(steps)
        while waiting:
            for name in waiting.pop().inputs:
                if (maker := self._folded.get(name)) and maker not in found:
                    found.add(maker)
                    waiting.append(maker)
        return sorted(found, key=self._position.__getitem__)

    def cut(self, ops: Sequence[str]) -> TracedPiece:
        """`ops` must be in a runnable order. A weight's chain runs just before its first user."""
        inside = set(ops)
        steps = dict.fromkeys(s for op in ops for s in (*self.chain([self.ops[op]]), self.ops[op]))
        made = {name for step in steps for name in step.outputs}
        read = dict.fromkeys(n for step in steps for n in (*step.inputs, *step.after) if n not in made)
        final = {*self.results, *self.updates.values()}
        outputs = [
            name
            for op in ops
            for name in self.ops[op].outputs
            if name in final or not self._readers.get(name, inside) <= inside
        ]
        return TracedPiece(
            tuple(steps),
            tuple(name for name in read if name not in self.weights),
            tuple(name for name in read if name in self.weights),
            tuple(outputs),
        )

    def check_runnable(self) -> None:
        if self.hollow:
            raise InputError(
                f"{some(self.hollow, 3)} are shapes without values, so the model cannot run; "
                "plan for described devices with --cluster, or load its weights"
            )

    def to_graph(self, name: str) -> Graph:
        if not self.ops:
            raise InputError("the model computes nothing, so there is nothing to place")
        groups = self._groups()
        state_bytes: Counter[str] = Counter()
        for old in self.state:
            state_bytes[self.updates[old]] += self.tensors[old].nbytes
        ops = []
        for step in self.ops.values():
            steps = [*self.chain([step]), step]
            read = dict.fromkeys(value for part in steps for value in (*part.inputs, *part.after))
            flowing = [n for n in read if not (n in self.weights or n in self._folded or n in self.state)]
            ops.append(
                Op(
                    step.name,
                    step.type,
                    inputs=tuple(flowing),
                    outputs=step.outputs,
                    weights=tuple(value for value in read if value in self.weights),
                    state_bytes=sum(state_bytes[value] for value in step.outputs),
                    flops=step.flops,
                    group=groups.get(step.name),
                )
            )
        dims, axes = (check_sizes(self.ranges.bounds), self.ranges.axes) if self.ranges else ({}, {})
        flowing = [*self.examples, *(value for op in ops for value in op.outputs)]
        return Graph(
            ops,
            (self.tensors[value] for value in flowing),
            weights={value: self.tensors[value].nbytes for op in ops for value in op.weights},
            outputs=self.outputs,
            name=name,
            source=Source(self.framework, self, notes=tuple(self.notes), dims=dims, axes=axes),
        )

    def _groups(self) -> dict[str, str]:
        """A piece of state stays with the ops that read it and the one that writes it."""
        from scipy.cluster.hierarchy import DisjointSet

        makers = {value: step.name for step in self.ops.values() for value in step.outputs}
        sets: dict[str, list[str]] = {}
        for old in self.state:
            sets[old] = [makers[self.updates[old]], *sorted(self._readers.get(old, ()))]
        for step in self.ops.values():
            if step.group is not None:  # it names a value whose maker the step stays with, or a label
                sets.setdefault(step.group, [makers.get(step.group, step.name)]).append(step.name)
        joined = DisjointSet(op for members in sets.values() for op in members)
        for members in sets.values():
            for op in members:
                joined.merge(members[0], op)
        return {op: joined[op] for op in joined}

    def add_identity_steps(self) -> None:
        """Make every result and update the output of a step, even one that is only a weight or an input."""
        made = {name for step in self.steps for name in step.outputs}

        def of_a_step(value: str) -> str:
            if value in made:
                return value
            name, old = self.names.new(f"{value}/identity"), self.tensors[value]
            self.tensors[name] = Tensor(name, old.nbytes, old.shape, old.dtype)
            self.steps.append(Step(name, "identity", (value,), (name,), lambda _, x: (x,), 0.0))
            return name

        self.results = [of_a_step(value) for value in self.results]
        self.updates = {old: of_a_step(new) for old, new in self.updates.items()}
