"""A PyTorch module as steps: one for each ATen op that `torch.export` records.

The program is first made functional, so an in-place op becomes a plain one, and a write to a buffer or an
input becomes an update. Only then is every order that follows the data flow a correct one.
"""

import contextlib
import copy
import math
import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import GraphModule, Node
from torch.utils import _pytree as pytree

from placement.graphs.formats.traced.failures import describe_failure
from placement.graphs.formats.traced.program import Names, Step, TracedProgram
from placement.graphs.formats.traced.ranges import Ranges
from placement.graphs.formats.traced.signature import Signature
from placement.graphs.formats.traced.torch_flops import FlopCounter, bound_of, is_random, size_of
from placement.graphs.formats.traced.torch_modules import (
    Original,
    as_module,
    module_layout,
    modules_of,
    same_data,
    with_same_tensors,
)
from placement.graphs.formats.traced.torch_sizes import open_axes, shapes_covered, use_example_sizes
from placement.graphs.formats.traced.torch_watch import (
    ModuleSnapshot,
    ModuleWatch,
    autocasts,
    noting_effects,
    without_hooks,
)
from placement.graphs.formats.traced.writes import argument_writers
from placement.graphs.graph import Tensor, check_size
from placement.graphs.ops import BOUND, GUESS, SHAPE
from placement.graphs.support.errors import InputError, some

aten = torch.ops.aten
# A copy to another device, or another kernel, may lay a tensor out differently, and `view` would then fail.
REPLACED: dict[Any, Any] = {
    aten.view.default: aten.reshape.default,
    aten._unsafe_view.default: aten.reshape.default,
}


def kind_of(value: Any) -> tuple[tuple[int, ...], Any] | None:
    return (tuple(value.shape), value.dtype) if isinstance(value, torch.Tensor) else None


def _signature(
    model: Any, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], names: Names
) -> Signature:
    if isinstance(model, ExportedProgram) and not (args or kwargs):
        if not model.example_inputs:
            raise InputError("the exported program holds no example inputs; give some")
        args, kwargs = model.example_inputs
    function = module.forward if isinstance(model, torch.nn.Module | ExportedProgram) else model
    return Signature(function, args, kwargs, pytree, kind_of, names.new)


def torch_inputs(
    model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[Signature, dict[str, Any]]:
    """The tensors of a call."""
    signature = _signature(model, as_module(model), args, kwargs, Names())
    return signature, {leaf.name: leaf.example for leaf in signature.leaves if kind_of(leaf.example)}


def trace_torch(
    model: Any,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    ranges: Ranges | None = None,
    first: TracedProgram | None = None,
) -> TracedProgram:
    """`first` is an earlier trace of the module, for other shapes."""
    module, names = as_module(model), Names()
    signature = _signature(model, module, args, kwargs, names)
    again = module if isinstance(model, ExportedProgram) else model
    program = TracedProgram("torch", signature, (trace_torch, (again, *signature.call({}), ranges)), names)
    program.set_ranges(ranges)
    for leaf in signature.leaves:
        leaf.kind = kind_of(leaf.example)
        if leaf.kind is not None:
            program.examples[leaf.name] = leaf.example.detach()
    if first is not None:
        first.watch.check(hooks=False)
    # Exporting swaps a module's tensors for a while, and a later trace comes when the module may be in use.
    traced = module if first is None else with_same_tensors(module)
    with without_hooks(traced):
        snapshot = ModuleSnapshot(traced)
        try:
            exported = _export(traced, program)
        finally:
            snapshot.restore()
    reader = _ExportReader(program, exported)
    reader.read()
    if first is None:
        tensors = (*module.parameters(), *module.buffers())
        read = {id(x): name for x in tensors if (name := reader.held.get(same_data(x)))}
        program.watch = ModuleWatch(snapshot, read, program.state)
    else:
        known = {same_data(tensor): tensor for tensor in first.weights.values()}
        program.weights = {name: known.get(same_data(x), x) for name, x in program.weights.items()}
        program.placed, program.watch = first.placed, first.watch
    program.add_identity_steps()
    held = {**program.weights, **program.state, **program.examples}
    program.hollow = [name for name, tensor in held.items() if tensor.is_meta]
    program.original = Original(module, program, reader.is_result, exported.call_spec.out_spec)
    program.layout = module_layout(module, reader.held)
    if random := [step.name for step in program.ops.values() if step.name in reader.random]:
        program.notes.append(
            f"the ops {some(random, 3)} are random, so no two runs match; call eval() first?"
        )
    if reader.guessed:
        program.notes.append(f"the sizes of {some(reader.guessed, 3)} depend on the data, and are guessed")
    return program


def _export(module: torch.nn.Module, program: TracedProgram) -> ExportedProgram:
    hollow = any(tensor.is_meta for tensor in (*module.parameters(), *module.buffers()))
    # Copies, since export takes a tensor that is given twice for one input.
    examples = {name: x.to("meta" if hollow else x.device, copy=True) for name, x in program.examples.items()}
    args, kwargs = program.signature.call(examples)
    varying: Any = program.ranges and open_axes(examples, program.ranges)
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad(), contextlib.ExitStack() as plain:
            for kind in autocasts():  # a worker's trace would have none
                plain.enter_context(torch.autocast(kind, enabled=False))
            with noting_effects(module, program.effects):
                exported = torch.export.export(module, args, kwargs, dynamic_shapes=varying, strict=False)
            program.writers = argument_writers(exported)
            exported = exported.run_decompositions({})
    except Exception as error:
        hint = "; give use_cache=False" if "transformers.cache_utils" in str(error) else ""
        raise InputError(f"torch.export cannot trace the module: {describe_failure(error)}{hint}") from error
    return exported


class _ExportReader:
    def __init__(self, program: TracedProgram, exported: ExportedProgram) -> None:
        self.program, self._exported = program, exported
        self.held: dict[Any, str] = {}  # a tensor's data -> its name as a weight or state
        self.is_result: list[bool] = []  # for each leaf of what the module returns
        self.random: set[str] = set()
        self.guessed: list[str] = []
        self._known: dict[Node, Any] = {}  # a value's name, or a list of names
        self._fixed: dict[Node, Any] = {}  # Python values and subgraphs
        self._by_target: dict[str, str] = {}  # a buffer's path, or an input's name in the graph -> its name
        self._flops = FlopCounter()

    def read(self) -> None:
        graph = self._exported.graph
        check_size(len(graph.nodes))
        if (ranges := self.program.ranges) is not None:
            specs = zip(
                graph.find_nodes(op="placeholder"), self._exported.graph_signature.input_specs, strict=True
            )
            given = (node for node, spec in specs if spec.kind == InputKind.USER_INPUT)
            nodes = {leaf.name: node for leaf, node in zip(self.program.signature.leaves, given, strict=True)}
            self.program.guard = shapes_covered({name: nodes[name] for name in ranges.inputs})
            use_example_sizes(graph)
        self._inputs(graph.find_nodes(op="placeholder"))
        for node in graph.nodes:
            if node.op == "get_attr":
                self._fixed[node] = operator.attrgetter(node.target)(self._exported.graph_module)
            elif node.target is operator.getitem and isinstance(self._known.get(node.args[0]), list):
                self._known[node] = self._known[node.args[0]][node.args[1]]
            elif node.target is aten.clone.default and "dropout" in str(node.meta.get("torch_fn")):
                self._known[node] = self._known[
                    node.args[0]
                ]  # it is switched off, and eagerly copies nothing
            elif node.op == "call_function" and node.target is not aten._assert_tensor_metadata.default:
                self._step(node)
        self._outputs(graph.find_nodes(op="output")[0].args[0])

    def _inputs(self, nodes: Sequence[Node]) -> None:
        program, exported = self.program, self._exported
        stored = {**exported.state_dict, **exported.constants}
        leaves = iter(program.signature.leaves)
        for node, spec in zip(nodes, exported.graph_signature.input_specs, strict=True):
            if spec.kind == InputKind.USER_INPUT:
                leaf = next(leaves)
                if leaf.kind is None:
                    self._fixed[node] = leaf.example
                    continue
                name = self._by_target[node.name] = leaf.name
            elif isinstance(tensor := stored.get(spec.target or ""), torch.Tensor):
                if (data := same_data(tensor)) not in self.held:  # tied weights are one weight
                    self.held[data] = program.names.new(str(spec.target))
                    program.weights[self.held[data]] = tensor.detach()
                name = self._by_target[str(spec.target)] = self.held[data]
            else:
                raise InputError(
                    f"the module needs {node.name!r}, which is not a tensor and cannot be placed"
                )
            self._known[node] = name
            self._describe(name, node.meta["val"])

    def _outputs(self, values: Sequence[Any]) -> None:
        program, fixed = self.program, []
        for value, spec in zip(values, self._exported.graph_signature.output_specs, strict=True):
            name = self._known.get(value) if isinstance(value, Node) else None
            if spec.kind == OutputKind.USER_OUTPUT:
                self.is_result.append(name is not None)
                program.results += [] if name is None else [name]
                fixed.append(self._fixed.get(value) if isinstance(value, Node) else value)
            else:
                old = self._by_target[str(spec.target)]
                program.updates[old] = str(name)
                if old in program.weights:
                    program.state[old] = program.weights.pop(old).clone()
        tree, is_result = self._exported.call_spec.out_spec, self.is_result

        def assemble(results: list[Any]) -> Any:
            found = iter(results)
            leaves = [next(found) if wanted else x for wanted, x in zip(is_result, fixed, strict=True)]
            return pytree.tree_unflatten(leaves, tree)

        program.assemble = assemble

    def _step(self, node: Node) -> None:
        program, modules, made = self.program, modules_of(node), node.meta.get("val")
        name = program.names.new(f"{modules[-1]}/{node.name}" if modules else node.name)
        several = isinstance(made, tuple | list)
        values = list(made) if isinstance(made, tuple | list) else [made]
        outputs = [program.names.new(f"{name}:{i}") for i in range(len(values))] if several else [name]
        for output, value in zip(outputs, values, strict=True):
            self._describe(output, value)
        self._known[node] = outputs if several else name
        read = [source for source in node.all_input_nodes if source not in self._fixed]
        inputs = tuple(self._known[source] for source in read)
        kind = getattr(getattr(node.target, "overloadpacket", node.target), "__name__", str(node.target))
        flops, light = self._flops.count(node)
        if is_random(node):
            self.random.add(name)
        program.steps.append(
            Step(
                name,
                kind,
                inputs,
                tuple(outputs),
                _runner(node, read, self._fixed, several),
                flops,
                light=light and name not in self.random,
                effect=kind.startswith("_assert"),
                group=inputs[0] if kind.startswith("as_strided") else None,  # it reads its input's storage
                modules=modules,
                key=str((node.target, torch.fx.map_arg((node.args, node.kwargs), lambda _: None))),
            )
        )

    def _describe(self, name: str, value: Any) -> None:
        if not isinstance(value, torch.Tensor):
            self.program.tensors[name] = Tensor(name, 0)
            return
        static = all(isinstance(size, int) for size in value.shape)
        sized_by = SHAPE if static else GUESS if None in map(bound_of, value.shape) else BOUND
        self.guessed += [name] * (sized_by == GUESS)
        nbytes = math.prod(map(size_of, value.shape)) * value.element_size()
        dtype = str(value.dtype).removeprefix("torch.")
        self.program.tensors[name] = Tensor(
            name, nbytes, tuple(value.shape) if static else None, dtype, sized_by=sized_by
        )


def _runner(
    node: Node, read: Sequence[Node], fixed: Mapping[Node, Any], several: bool
) -> Callable[..., Sequence[Any]]:
    target: Any = REPLACED.get(node.target, node.target)
    mentioned: list[Node] = []
    torch.fx.map_arg((node.args, node.kwargs), mentioned.append)
    inputs_lead = mentioned == list(read) == list(node.args[: len(read)])  # as most ops are, and it is quick

    @cache
    def arguments_on(device: torch.device) -> Any:
        """Ops that make or convert a tensor name the device that the trace saw."""

        def moved(value: Any) -> Any:
            value = fixed.get(value, value) if isinstance(value, Node) else value
            return _moved_subgraph(value, device) if isinstance(value, GraphModule) else _moved(value, device)

        args, kwargs = torch.fx.node.map_aggregate((node.args, node.kwargs), moved)
        parameters = getattr(getattr(target, "_schema", None), "arguments", ())
        is_factory = not read and any(parameter.name == "device" for parameter in parameters)
        return args, {**kwargs, "device": device} if is_factory else dict(kwargs)

    def run(device: torch.device, *values: Any) -> Sequence[Any]:
        args, kwargs = arguments_on(device)
        if inputs_lead:
            made = target(*values, *args[len(values) :], **kwargs)
        else:
            args, kwargs = torch.fx.map_arg((args, kwargs), dict(zip(read, values, strict=True)).__getitem__)
            made = target(*args, **kwargs)
        return made if several else (made,)

    return run


def _moved(value: Any, device: torch.device) -> Any:
    return device if isinstance(value, torch.device) else value


def _moved_subgraph(subgraph: GraphModule, device: torch.device) -> GraphModule:
    """A branch or body of `torch.cond` and its like."""
    subgraph = copy.deepcopy(subgraph)
    for part in subgraph.modules():
        if isinstance(part, GraphModule):
            for node in list(part.graph.nodes):
                node.args, node.kwargs = torch.fx.node.map_aggregate(
                    (node.args, node.kwargs), lambda value: _moved(value, device)
                )
            part.recompile()
    return subgraph
