"""Running a transformers model with its layers on different devices. Each layer's cache stays with it."""

import contextvars
import copy
from collections import UserDict
from collections.abc import Callable, Mapping
from functools import partial, wraps
from typing import Any

import torch
from torch.utils._pytree import tree_map_only

from placement.envs.executors.traced.torch_stages import TorchSite
from placement.envs.problem.cluster import Cluster
from placement.envs.problem.plan import Plan
from placement.graphs.formats.language.module import ModelParts
from placement.graphs.support.errors import InputError


def _moved(value: Any, device: torch.device) -> Any:
    """Tensors in plain containers move; a cache object is left whole."""
    return tree_map_only(
        torch.Tensor, lambda x: x.to(device), value, is_leaf=lambda x: not isinstance(x, tuple | list | dict)
    )


def _move_inputs(device: torch.device, _module: Any, args: Any, kwargs: Any) -> Any:
    for shared in (*args, *kwargs.values()):
        if isinstance(shared, UserDict):  # Gemma's layers leave their keys in one for later layers
            shared.update(_moved(dict(shared), device))
    return _moved((args, kwargs), device)


def _move_output(device: torch.device, _module: Any, _args: Any, output: Any) -> Any:
    return _moved(output, device)


def _on_site(site: TorchSite, forward: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(forward)
    def run(*args: Any, **kwargs: Any) -> Any:
        # transformers collects attentions through a context variable, which a device's thread would not see.
        return site.call(partial(contextvars.copy_context().run, forward, *args, **kwargs))

    return run


class SplitGenerator:
    """A copy of the model with its tensors on the planned devices. It shares those that need not move."""

    def __init__(self, parts: ModelParts, cluster: Cluster, plan: Plan, sizes: Mapping[str, int]) -> None:
        sites = {name: TorchSite(cluster.device(name)) for name in set(plan.devices.values())}
        site_of = {path: sites[plan.devices[part.name]] for path, part in parts.parts.items()}
        moved: dict[int, Any] = {}
        for name, tensor in parts.tensors.items():
            if id(tensor) not in moved:
                value = tensor.detach().to(site_of[parts.owner(name).path].device)
                is_parameter = isinstance(tensor, torch.nn.Parameter)
                moved[id(tensor)] = torch.nn.Parameter(value, requires_grad=False) if is_parameter else value
        for module in parts.model.modules():  # a copy of a hook would record where nobody looks
            moved |= {
                id(x): x for x in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
            }
        self.model, self._sizes = copy.deepcopy(parts.model, moved), sizes
        for path, module in self.model.named_modules():
            part = parts.owner(path)
            site = site_of[part.path]
            # An embedding is also called from outside the module that holds it.
            if path == part.path or (not part.is_layer and isinstance(module, torch.nn.Embedding)):
                module.register_forward_pre_hook(partial(_move_inputs, site.device), with_kwargs=True)
            if path == part.path and part.returns_to is not None:
                module.register_forward_hook(partial(_move_output, site_of[part.returns_to].device))
            if path == part.path and part.is_layer:
                module.forward = _on_site(site, module.forward)

    def call_model(self, args: Any, kwargs: Mapping[str, Any]) -> Any:
        with torch.no_grad():
            return self.model(*args, **kwargs)

    def generate(self, args: Any, kwargs: Mapping[str, Any]) -> Any:
        """The result is on the device of the first input."""
        names = ("inputs", "input_ids", "inputs_embeds", "input_features")
        first = next((x for x in (*args, *map(kwargs.get, names)) if isinstance(x, torch.Tensor)), None)
        self._check_length(first, kwargs)
        args, kwargs = _moved((args, dict(kwargs)), self.model.device)
        made = self.model.generate(*args, **kwargs)
        return made if first is None else _moved(made, first.device)

    def _check_length(self, first: torch.Tensor | None, kwargs: Mapping[str, Any]) -> None:
        is_text = first is not None and (first.ndim == 2 or "inputs_embeds" in kwargs)
        prompt = first.shape[1] if first is not None and is_text else 0
        settings = kwargs.get("generation_config") or self.model.generation_config
        new = kwargs.get("max_new_tokens") or settings.max_new_tokens or 0
        longest = max(prompt, new) if self.model.config.is_encoder_decoder else prompt + new
        beams = kwargs.get("num_beams") or settings.num_beams or 1
        batch = (1 if first is None else len(first)) * max(beams, kwargs.get("num_return_sequences") or 1)
        for name, tokens in (("context", max(longest, kwargs.get("max_length") or 0)), ("prompt", prompt)):
            if self._sizes and batch * tokens > self._sizes["batch"] * self._sizes[name]:
                raise InputError(
                    f"this call needs a {name} of {batch} x {tokens} tokens, and memory was planned for "
                    f"{self._sizes['batch']} x {self._sizes[name]}; place the model with "
                    f"dims={ {'batch': batch, name: tokens} }"
                )

    def reset(self) -> None:
        """Nothing outlives a call."""

    def close(self) -> None:
        self.model = None
