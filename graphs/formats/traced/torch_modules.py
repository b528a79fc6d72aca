"""The module behind a PyTorch trace: its tree, its tensors, and running it uncut."""

import copy
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from placement.graphs.formats.traced.program import Layout, TracedProgram
from placement.graphs.support.errors import InputError


class _Function(torch.nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def as_module(model: Any) -> torch.nn.Module:
    if isinstance(model, torch.export.ExportedProgram):
        return model.module()
    return model if isinstance(model, torch.nn.Module) else _Function(model)


def with_same_tensors(module: torch.nn.Module, but: Iterable[torch.Tensor] = ()) -> torch.nn.Module:
    """A copy of the module's tree that shares its hooks, and all its tensors `but` these."""
    parts = list(module.modules())
    loose = [x for part in parts for x in vars(part).values() if isinstance(x, torch.Tensor)]
    hooks = [x for part in parts for x in (*part._forward_pre_hooks.values(), *part._forward_hooks.values())]
    shared = {id(x): x for x in (*module.parameters(), *module.buffers(), *loose, *hooks)}
    for tensor in but:
        shared.pop(id(tensor), None)
    return copy.deepcopy(module, shared)


def same_data(tensor: torch.Tensor) -> Any:
    """Equal for tensors that are one, as tied weights are, on the meta device too."""
    if tensor.layout != torch.strided:
        return id(tensor)
    return (
        tensor.untyped_storage()._cdata,
        tensor.storage_offset(),
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
    )


def modules_of(node: torch.fx.Node) -> tuple[str, ...]:
    """The paths of the modules whose calls made this node, outermost first."""
    paths = [path for path, _ in node.meta.get("nn_module_stack", {}).values()]
    plain = [re.sub(r"\.slice\([^)]*\)|@\d+$", "", path) for path in paths]
    return tuple(dict.fromkeys(path for path in plain if path and not path.startswith("_empty_nn_module")))


def module_layout(module: torch.nn.Module, held: Mapping[Any, str]) -> Layout:
    modules = dict(module.named_modules(remove_duplicate=False))
    tensors: dict[str, torch.Tensor] = dict(module.named_parameters(remove_duplicate=False))
    tensors |= dict(module.named_buffers(remove_duplicate=False))
    first: dict[Any, str] = {}
    return Layout(
        modules={path: first.setdefault(id(part), path) for path, part in modules.items() if path},
        tensors={path: first.setdefault(same_data(x), path) for path, x in tensors.items()},
        values={held[same_data(x)]: path for path, x in tensors.items() if same_data(x) in held},
    )


class Original:
    """Each call gives a function that runs the module itself, on copies of the buffers that it changes."""

    def __init__(
        self, module: torch.nn.Module, program: TracedProgram, is_result: Sequence[bool], tree: Any
    ) -> None:
        self.module, self._program, self._is_result, self._tree = module, program, is_result, tree

    def __call__(self) -> Callable[[Mapping[str, Any]], dict[str, Any]]:
        program = self._program
        module = (
            with_same_tensors(self.module, program.watch.buffers().values()) if program.state else self.module
        )
        written = {old: new for old, new in program.updates.items() if old not in program.state}

        def run(inputs: Mapping[str, Any]) -> dict[str, Any]:
            inputs = {name: x.clone() if name in written else x for name, x in inputs.items()}
            args, kwargs = program.signature.call(inputs)
            with torch.no_grad():
                leaves, tree = pytree.tree_flatten(module(*args, **kwargs))
            if tree != self._tree:
                raise InputError(f"the module returned {self._tree} when it was placed, and now {tree}")
            results = [leaf for leaf, wanted in zip(leaves, self._is_result, strict=True) if wanted]
            outputs = dict(zip(program.results, results, strict=True))
            return outputs | {new: inputs[old] for old, new in written.items()}

        return run
