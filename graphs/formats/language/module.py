"""A transformers model that can generate, as a chain of its layers. Untraced, it keeps its cache."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch

from placement.graphs import work
from placement.graphs.formats.language.memory import cache_bytes, layer_working_bytes
from placement.graphs.formats.language.model import DECODE, HEAD, TRANSFORMERS, LayerCache, Serving
from placement.graphs.graph import Graph, Source
from placement.graphs.ops import Kernel, Op, Tensor
from placement.graphs.support.errors import InputError

ROOT = ""
ENCODERS = {"encoder", "vision_tower", "vision_model", "visual", "audio_tower"}


@dataclass(frozen=True)
class Part:
    """A layer, a module that holds layers, or the model. Each has the tensors that no part inside it has."""

    path: str
    is_layer: bool = False
    returns_to: str | None = None  # the part whose code goes on with this one's output

    @property
    def name(self) -> str:
        return self.path or HEAD

    @property
    def encodes(self) -> bool:
        return not ENCODERS.isdisjoint(self.path.split("."))


class ModelParts:
    def __init__(self, model: Any) -> None:
        self.model, self.config = model, model.config.get_text_config(decoder=True)
        kind = model.config.model_type
        if getattr(model, "is_quantized", False) or any(hasattr(x, "_hf_hook") for x in model.modules()):
            raise InputError("a quantised or dispatched model cannot be moved; export a device map for it")
        if any(tensor.is_meta for tensor in model.parameters()):
            raise InputError("the model is on the meta device; to plan without weights, give its config.json")
        self.parts = {part.path: part for part in self._find(model, ROOT, ROOT)} | {ROOT: Part(ROOT)}
        if len(self.parts) == 1:
            raise InputError(f"the model, of the architecture {kind!r}, has no list of layers to split")
        self._heads = getattr(self.config, "num_attention_heads", None) or 1

    def _find(self, module: torch.nn.Module, path: str, outer: str) -> Iterator[Part]:
        children = {f"{path}.{name}".lstrip("."): child for name, child in module.named_children()}
        stacks = {
            name: child
            for name, child in children.items()
            if isinstance(child, torch.nn.ModuleList) and any(True for _ in child.parameters())
        }
        if stacks and path != ROOT:
            yield Part(path, returns_to=outer)
            outer = path
        for name, child in children.items():
            if name not in stacks:
                yield from self._find(child, name, outer)
                continue
            count = len(stacks[name])
            yield from (Part(f"{name}.{i}", True, outer if i == count - 1 else None) for i in range(count))

    def owner(self, path: str) -> Part:
        while path not in self.parts:
            path = path.rpartition(".")[0]
        return self.parts[path]

    @cached_property
    def tensors(self) -> dict[str, torch.Tensor]:
        """Parameters and buffers, under each of their names."""
        named = (self.model.named_parameters, self.model.named_buffers)
        return {name: tensor for listed in named for name, tensor in listed(remove_duplicate=False)}

    @property
    def trained_context(self) -> int | None:
        keys = ("max_target_positions", "max_position_embeddings", "n_positions")
        return next(filter(None, (getattr(self.config, key, None) for key in keys)), None)

    def graph(self, context: int, prompt: int, batch: int) -> Graph:
        """One decoding step, with an encoder's work shared out over the context."""
        serving = Serving(
            context,
            prompt,
            batch,
            None,
            "f32" if self.model.dtype.itemsize > 2 else "f16",
            TRANSFORMERS,
            DECODE,
        )
        first_names = {id(tensor): name for name, tensor in reversed(self.tensors.items())}
        held: dict[str, dict[str, str]] = {path: {} for path in self.parts}
        for name, tensor in self.tensors.items():
            held[self.owner(name).path][name] = first_names[id(tensor)]
        groups = _tied_groups(held)
        tensors = [Tensor("tokens", 8 * batch)]
        ops = []
        for part in self.parts.values():
            read = tensors[-1]
            made = Tensor(part.name, batch * self.config.hidden_size * self.model.dtype.itemsize)
            matrices = {x: self.tensors[x] for x in held[part.path] if self._is_matrix(x)}
            scratch = Tensor(f"{part.name}.working", self._working_bytes(part, serving, [*matrices.values()]))
            kernels = tuple(self._kernels(part, serving, [*matrices.values()]))
            op = Op(
                part.name,
                "layer" if part.is_layer else "embedding" if part.path else HEAD,
                (read.name,),
                (made.name, scratch.name),
                tuple(dict.fromkeys(held[part.path].values())),
                state_bytes=self._cache_bytes(part, serving),
                flops=sum(kernel.flops for kernel in kernels),
                group=groups[part.path],
                kernels=kernels,
            )
            ops.append(op)
            tensors += [scratch, made]
        return Graph(
            ops,
            tensors,
            weights={name: self.tensors[name].nbytes for name in first_names.values()},
            outputs=[HEAD],
            name=type(self.model).__name__,
            source=Source(TRANSFORMERS, dims={"context": context, "prompt": prompt, "batch": batch}),
        )

    def _is_matrix(self, name: str) -> bool:
        module = self.model.get_submodule(name.rpartition(".")[0])
        return self.tensors[name].ndim > 1 and not isinstance(module, torch.nn.Embedding)

    def _source_tokens(self, serving: Serving) -> int:
        return int(getattr(self.config, "max_source_positions", None) or serving.prompt)

    @cached_property
    def _caches(self) -> list[LayerCache]:
        config = self.config
        if not self.model.config.is_encoder_decoder:
            from placement.graphs.formats.language.meta_model import layer_caches

            return layer_caches(self.model.config)
        width = getattr(config, "head_dim", None) or config.hidden_size // self._heads
        keys = width * (getattr(config, "num_key_value_heads", None) or self._heads)
        return [LayerCache(keys, keys)] * len(self.parts)

    def _cache(self, part: Part) -> LayerCache:
        layer = int(part.path.rpartition(".")[2]) if part.is_layer and not part.encodes else len(self._caches)
        return self._caches[layer] if layer < len(self._caches) else LayerCache()

    def _cache_bytes(self, part: Part, serving: Serving) -> int:
        tokens = serving.context + self.model.config.is_encoder_decoder * self._source_tokens(serving)
        return cache_bytes(self._cache(part), replace(serving, context=tokens))

    def _query_width(self, part: Part) -> int:
        """About that of all heads, to which attention repeats the keys."""
        keys = self._cache(part).keys
        return max(keys, self.config.hidden_size) if keys else 0

    def _working_bytes(self, part: Part, serving: Serving, matrices: list[torch.Tensor]) -> int:
        config, inside = self.config, 0
        if part.encodes:
            serving = replace(serving, prompt=self._source_tokens(serving))
        if part.is_layer:
            # The feed-forward part makes as many wide tensors as it has wide matrices: three if it is gated.
            widths = [max(matrix.shape[-2:]) for matrix in matrices]
            inside = max(widths, default=0) * min(3, widths.count(max(widths, default=0)))
            inside *= getattr(config, "num_experts_per_tok", None) or 1
            has_scores = config._attn_implementation == "eager" or hasattr(
                config, "relative_attention_num_buckets"
            )
            inside += serving.prompt * (3 * self._heads if has_scores else not part.encodes)
        copied = 2 * self._query_width(part)
        logits = 0 if part.path else 32 * serving.batch * config.vocab_size
        return logits + layer_working_bytes(
            serving, config.hidden_size, inside, copied, self.model.dtype.itemsize
        )

    def _kernels(self, part: Part, serving: Serving, matrices: list[torch.Tensor]) -> Iterator[Kernel]:
        dtype, rows, share = str(self.model.dtype).removeprefix("torch."), float(serving.batch), 1.0
        if part.encodes:
            rows, share = rows * self._source_tokens(serving) / serving.context, 1 / serving.context
        yield work.elementwise(rows * self.config.hidden_size, dtype)
        for matrix in matrices:
            outputs = matrix.shape[0]
            yield work.matmul(rows, matrix.numel() / outputs, outputs, dtype, matrix.nbytes * share)
        if cache := self._cache_bytes(part, serving):
            width = self._query_width(part) / self._heads
            yield work.attention(serving.batch, self._heads, 1, serving.context, width, dtype, cache)


def _tied_groups(held: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """A group's name for each part, the same for parts that share a tensor."""
    from scipy.cluster.hierarchy import DisjointSet

    sets, first_holders = DisjointSet(held), dict[str, str]()
    for path, names in held.items():
        for name in names.values():
            sets.merge(path, first_holders.setdefault(name, path))
    return {path: sets[path] or HEAD for path in held}
