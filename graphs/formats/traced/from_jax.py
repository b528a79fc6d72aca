"""A JAX function as steps: one for each equation of its jaxpr, with inner `jit` calls opened up."""

import hashlib
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import numpy as np
from jax.extend import core

from placement.graphs.formats.traced.failures import describe_failure
from placement.graphs.formats.traced.jax_flops import count_flops, is_light
from placement.graphs.formats.traced.program import Names, Step, TracedProgram
from placement.graphs.formats.traced.ranges import Ranges
from placement.graphs.formats.traced.signature import Leaf, Signature
from placement.graphs.formats.traced.snapshot import Snapshot
from placement.graphs.graph import Tensor, check_size
from placement.graphs.support.errors import InputError, some

OPENED = {"jit", "pjit", "closed_call", "core_call", "remat2", "checkpoint"}
# The plan decides where values live.
IGNORED = {"device_put", "sharding_constraint"}
WEIGHT_ARGUMENTS = {"params", "parameters", "weights", "variables"}
# Python numbers are traced, as `jit` does, unless the function needs their values.
TRACED_NUMBERS = ((float, complex, int, bool), (float, complex), ())
SETTINGS = (
    "jax_default_matmul_precision",
    "jax_enable_x64",
    "jax_default_prng_impl",
    "jax_threefry_partitionable",
)

_ARRAYS = (jax.Array, np.ndarray, np.generic, jax.ShapeDtypeStruct)


def kind_of(value: Any) -> tuple[tuple[int, ...], Any] | None:
    if isinstance(value, jax.core.Tracer):
        raise InputError("a placed function cannot be inside jit, grad or vmap; place the outer function")
    if isinstance(value, _ARRAYS):
        return value.shape, jax.dtypes.canonicalize_dtype(value.dtype, allow_extended_dtype=True)
    return ((), jax.typeof(value).dtype) if type(value) in TRACED_NUMBERS[0] else None


def jax_inputs(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Signature, dict[str, Any]]:
    """The arrays of a call that are not weights."""
    signature = Signature(function, args, kwargs, jax.tree_util, kind_of, Names().new)
    arrays = [leaf for leaf in signature.leaves if isinstance(leaf.example, _ARRAYS)]
    weights = _weight_arguments(arrays)
    return signature, {leaf.name: leaf.example for leaf in arrays if leaf.argument not in weights}


def trace_jax(
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    ranges: Ranges | None = None,
    first: TracedProgram | None = None,
) -> TracedProgram:
    """`first` is an earlier trace of the function, for other shapes."""
    if first is not None:
        first.watch.check()
    snapshot = Snapshot(function)
    before = snapshot.random_states()
    program = _program(function, args, kwargs, ranges)
    if drawn := [path for path, state in snapshot.random_states().items() if state != before[path]]:
        raise InputError(
            f"the function draws from {some(drawn)}, which a trace does only once; use jax.random"
        )
    program.placed = first.placed if first else program.placed
    program.watch = FunctionWatch(program, snapshot)
    return program


def settings() -> dict[str, Any]:
    """This thread's values of the options that decide what a trace computes."""
    return {name: getattr(jax.config, name, None) for name in SETTINGS}


class FunctionWatch:
    """When a value that the function can read has changed, a new trace tells whether that matters."""

    def __init__(self, program: TracedProgram, snapshot: Snapshot) -> None:
        self._program, self._snapshot, self.settings = program, snapshot, settings()
        self._outline, self._turn = _outline(program), threading.Lock()

    def check(self) -> None:
        if not (changes := self._snapshot.changes()):
            return
        with self._turn:
            function, *call = self._program.retrace[1]
            snapshot = Snapshot(function)
            new = _program(function, *call)
            if _outline(new) != self._outline or not all(
                _equal(x, new.weights[name])
                for name, x in self._program.weights.items()
                if isinstance(x, jax.Array)
            ):
                raise InputError(
                    f"the function has changed since it was placed: {', '.join(map(str, changes[:3]))}; "
                    "place it again, or pass what changes as an argument"
                )
            self._snapshot = snapshot


def _outline(program: TracedProgram) -> Any:
    """All that a program computes, but for its JAX arrays. Closed-over NumPy arrays can change under it."""
    arguments = {leaf.name for leaf in program.signature.leaves}
    constants = [
        hashlib.sha256(np.asarray(x).tobytes()).digest()
        for name, x in program.weights.items()
        if name not in arguments and not isinstance(x, jax.Array)
    ]
    wiring = [(step.inputs, step.outputs) for step in program.steps]
    result = jax.tree.structure(program.assemble([0] * len(program.results)))
    return program.digest, wiring, program.results, result, program.tensors, constants


def _equal(first: jax.Array, second: Any) -> bool:
    return first is second or bool((first == second).all())


def _program(
    function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], ranges: Ranges | None
) -> TracedProgram:
    names = Names()
    signature = Signature(function, args, kwargs, jax.tree_util, kind_of, names.new)
    program = TracedProgram("jax", signature, (trace_jax, (function, args, kwargs, ranges)), names)
    program.set_ranges(ranges)
    leaves, closed, tree = _trace(function, signature)
    weights = _weight_arguments(leaves)
    if weights:
        program.notes.append(f"the arrays in {some(weights)} count as weights, which stay on their devices")
    for leaf, variable in zip(leaves, closed.jaxpr.invars, strict=True):
        leaf.kind = kind_of(leaf.example)
        program.tensors[leaf.name] = _tensor(leaf.name, variable.aval)
        (program.weights if leaf.argument in weights else program.examples)[leaf.name] = leaf.example
        if isinstance(leaf.example, jax.ShapeDtypeStruct):
            program.hollow.append(leaf.name)
    program.results = _JaxprReader(program).read(
        closed.jaxpr, closed.consts, [leaf.name for leaf in leaves], ""
    )
    program.add_identity_steps()
    program.assemble = tree.unflatten

    def whole(*values: Any) -> list[Any]:
        args, kwargs = signature.call({leaf.name: x for leaf, x in zip(leaves, values, strict=True)})
        return jax.tree.leaves(function(*args, **kwargs))

    program.original = whole
    return program


def _trace(function: Callable[..., Any], signature: Signature) -> tuple[list[Leaf], Any, Any]:
    attempts = [
        [x for x in signature.leaves if isinstance(x.example, _ARRAYS) or type(x.example) in numbers]
        for numbers in TRACED_NUMBERS
    ]
    for leaves in {len(attempt): attempt for attempt in attempts}.values():

        def flat(*values: Any, leaves: list[Leaf] = leaves) -> Any:
            args, kwargs = signature.call({leaf.name: x for leaf, x in zip(leaves, values, strict=True)})
            return function(*args, **kwargs)

        try:
            closed, shapes = jax.make_jaxpr(flat, return_shape=True)(*(leaf.example for leaf in leaves))
        except Exception as error:
            failure = error
        else:
            return leaves, closed, jax.tree.structure(shapes)
    raise InputError(f"JAX cannot trace the function: {describe_failure(failure)}") from failure


def _weight_arguments(leaves: Sequence[Leaf]) -> list[str]:
    """By convention the weights come first, in a container, and the data after them."""
    arguments = list(dict.fromkeys(leaf.argument for leaf in leaves if isinstance(leaf.example, _ARRAYS)))
    chosen = [name for name in arguments if name in WEIGHT_ARGUMENTS]
    if not chosen and arguments and any(x.nested for x in leaves if x.argument == arguments[0]):
        chosen = arguments[:1]
    return chosen if len(chosen) < len(arguments) else []


def _tensor(name: str, aval: Any) -> Tensor:
    if isinstance(aval, jax.ref.AbstractRef):
        raise InputError("the function uses a mutable array (jax.Ref), which cannot move between devices")
    if not hasattr(aval, "dtype"):  # a token
        return Tensor(name, 0)
    return Tensor(name, math.prod(aval.shape) * aval.dtype.itemsize, tuple(aval.shape), str(aval.dtype))


class _JaxprReader:
    def __init__(self, program: TracedProgram) -> None:
        self.program = program
        self._closed_over: dict[int, str] = {}
        self._last_effect: tuple[str, ...] = ()

    def read(self, jaxpr: Any, consts: Sequence[Any], inputs: Sequence[str], scope: str) -> list[str]:
        """Add a jaxpr's steps, and give the names of its results."""
        known = dict(zip(jaxpr.invars, inputs, strict=True))
        known |= {v: self._weight(x, v.aval) for v, x in zip(jaxpr.constvars, consts, strict=True)}

        def name_of(atom: Any) -> str:
            return self._literal(atom) if isinstance(atom, core.Literal) else known[atom]

        for equation in jaxpr.eqns:
            here = scope + "".join(
                f"{part}/" for part in str(equation.source_info.name_stack).split("/") if part
            )
            if equation.primitive.name in OPENED:
                inner = equation.params.get("jaxpr") or equation.params["call_jaxpr"]
                here += f"{equation.params['name']}/" if "name" in equation.params else ""
                given = [name_of(atom) for atom in equation.invars]
                made = self.read(getattr(inner, "jaxpr", inner), getattr(inner, "consts", ()), given, here)
            elif equation.primitive.name in IGNORED:
                made = [name_of(atom) for atom in equation.invars]
            else:
                made = self._step(equation, known, here)
            known.update(zip(equation.outvars, made, strict=True))
        return [name_of(atom) for atom in jaxpr.outvars]

    def _weight(self, value: Any, aval: Any) -> str:
        if id(value) not in self._closed_over:
            name = self._closed_over[id(value)] = self.program.names.new("constant")
            self.program.tensors[name] = _tensor(name, aval)
            self.program.weights[name] = value
        return self._closed_over[id(value)]

    def _literal(self, literal: Any) -> str:
        name = self.program.names.new("literal")
        self.program.tensors[name] = _tensor(name, literal.aval)
        step = Step(name, "literal", (), (name,), lambda _: (literal.val,), 0, light=True, key=repr(literal))
        self.program.steps.append(step)
        return name

    def _step(self, equation: Any, known: Mapping[Any, str], scope: str) -> list[str]:
        program, kind = self.program, _type_of(equation)
        check_size(len(program.steps))
        name, count = program.names.new(scope + kind), len(equation.outvars)
        outputs = [name] if count == 1 else [program.names.new(f"{name}:{i}") for i in range(count)]
        for output, variable in zip(outputs, equation.outvars, strict=True):
            program.tensors[output] = _tensor(output, variable.aval)
        read = list(dict.fromkeys(atom for atom in equation.invars if not isinstance(atom, core.Literal)))
        inputs = tuple(known[variable] for variable in read)
        flops = count_flops(equation)
        literals = [
            atom.val if isinstance(atom, core.Literal) else read.index(atom) for atom in equation.invars
        ]
        step = Step(
            name,
            kind,
            inputs,
            tuple(outputs),
            _runner(equation, read),
            flops,
            light=is_light(equation, flops),
            key=repr((kind, equation.params, literals)),
        )
        program.steps.append(self._in_turn(step) if equation.effects else step)
        return outputs

    def _in_turn(self, step: Step) -> Step:
        """Prints and callbacks keep their order, on one device: each waits for a mark of the one before."""
        mark = self.program.names.new(f"{step.name}:done")
        self.program.tensors[mark] = Tensor(mark, 1, (), "bool")
        after, self._last_effect = self._last_effect, (mark,)
        return replace(
            step,
            outputs=(*step.outputs, mark),
            run=lambda *given: (*step.run(*given), np.True_),
            effect=True,
            after=after,
            group="effects",
        )


def _type_of(equation: Any) -> str:
    """A function with its own derivative stays whole, under its own name."""
    if equation.primitive.name.startswith("custom_") and "call_jaxpr" in equation.params:
        return str(equation.params["call_jaxpr"].jaxpr.debug_info.func_name)
    return str(equation.primitive.name)


def _runner(equation: Any, read: Sequence[Any]) -> Callable[..., Sequence[Any]]:
    def run(_device: Any, *values: Any) -> Sequence[Any]:
        outputs = [core.Var(variable.aval) for variable in equation.outvars]
        about = core.DebugInfo("placement", equation.primitive.name, None, None)
        jaxpr = core.Jaxpr([], read, outputs, [equation.replace(outvars=outputs)], equation.effects, about)
        return jax.core.eval_jaxpr(jaxpr, [], *values)

    return run
