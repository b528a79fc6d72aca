"""Calling a placed PyTorch module in the module's stead, so that it gives what the module now gives."""

import contextlib
import os
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.utils import _pytree as pytree

from placement.envs.executors.traced.stages import TracedRunnable, check_process
from placement.envs.executors.traced.torch_stages import TorchSite, home_of
from placement.envs.problem.plan import Plan
from placement.graphs.formats.traced.torch_watch import ModuleSnapshot, ModuleWatch


class _NoBackward(torch.autograd.Function):
    """Without it, a loss that also has other terms would get a wrong gradient, and no error."""

    @staticmethod
    def forward(_context: Any, result: torch.Tensor, *_inputs: torch.Tensor) -> torch.Tensor:
        return result.detach()

    @staticmethod
    def backward(_context: Any, *_slopes: Any) -> Any:
        raise RuntimeError("a placed model runs forward only; call the module itself for gradients")


class PlacedModule:
    """Planning and timing never write to the user's buffers, and these calls do."""

    def __init__(self, runnable: TracedRunnable, plan: Plan, sites: Mapping[str, TorchSite]) -> None:
        self._runnable, self._program = runnable, runnable.program
        self._home = home_of(self._program, plan, sites)
        self._watch, self._process = self._program.watch, os.getpid()

    def call_model(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        check_process(self._process)
        with self._watch.sharing_state() if self._program.state else contextlib.nullcontext():
            if self._home is None:
                result = self._runnable.call_model(args, kwargs)
            else:
                result = self._call_itself(self._home, args, kwargs)
        if not torch.is_grad_enabled():
            return result
        given = [x for x in pytree.tree_leaves((args, kwargs)) if getattr(x, "requires_grad", False)]
        if not given:
            return result
        return pytree.tree_map_only(torch.Tensor, lambda x: _NoBackward.apply(x, *given), result)

    def _call_itself(self, site: TorchSite, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        program = self._program
        inputs = program.signature.bind(args, kwargs)
        if program.ranges is not None:
            program.ranges.sizes_of({name: tuple(inputs[name].shape) for name in program.ranges.inputs})
        if all(tensor.device == site.device for tensor in inputs.values()):
            return site.call(lambda: program.original.module(*args, **kwargs))
        moved = dict(zip(inputs, site.put(list(inputs.values())), strict=True))
        args, kwargs = program.signature.call(moved)
        result = site.call(lambda: program.original.module(*args, **kwargs))
        with torch.no_grad():
            for name in program.updates.keys() & inputs.keys():
                inputs[name].copy_(moved[name])
        device = next(iter(inputs.values())).device
        return pytree.tree_map_only(torch.Tensor, lambda x: x.to(device), result)

    def reset(self) -> None:
        with self._watch.turn:
            self._watch.write_buffers(self._program.state)

    def close(self) -> None:
        self._runnable.close()


class CurrentCopy:
    """A model that is split by layers is a copy of the user's, which is made again when that has changed."""

    def __init__(self, model: torch.nn.Module, split: Any, split_again: Callable[[], Any]) -> None:
        self._model, self._split, self._split_again = model, split, split_again
        self._watch, self._turn = self._new_watch(), threading.Lock()

    def _new_watch(self) -> ModuleWatch:
        return ModuleWatch(ModuleSnapshot(self._model, "generate"), {}, {})

    def _current(self) -> Any:
        with self._turn:
            if self._split is None or self._watch.changes():
                self._split = None  # the devices may have no room for two
                self._split, self._watch = self._split_again(), self._new_watch()
            return self._split

    def call_model(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._current().call_model(args, kwargs)

    def generate(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        return self._current().generate(args, kwargs)

    def reset(self) -> None:
        """Nothing outlives a call."""

    def close(self) -> None:
        self._split = None
