"""A language model as a chain of blocks: one step of decoding, or the prompt."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import numpy as np

from placement.graphs import work
from placement.graphs.formats.language import memory
from placement.graphs.formats.language.model import (
    ATTENTION,
    DECODE,
    EMBEDDING,
    EXPERTS,
    HEAD,
    LLAMA_CPP,
    MICRO_BATCH,
    Block,
    LanguageModel,
    LayerCache,
    Serving,
)
from placement.graphs.formats.language.precision import FLOATS, value_bytes, weight_bytes
from placement.graphs.graph import Graph, Source
from placement.graphs.ops import Kernel, Op, Tensor


class LanguageGraph(Graph):
    """Its ops are `model.blocks`, in order. Memory is the same in both phases: the most that either needs."""

    def __init__(self, model: LanguageModel, serving: Serving, notes: tuple[str, ...] = ()) -> None:
        self.model, self.serving = model, serving
        in_llama_cpp = serving.runtime == LLAMA_CPP
        tokens = serving.batch * (1 if serving.phase == DECODE else serving.prompt)
        self.passes = -(-tokens // MICRO_BATCH) if in_llama_cpp else 1  # an op's kernels are one pass
        self.tokens = tokens / self.passes
        self._dtype = "float16" if in_llama_cpp else FLOATS[serving.cache]
        self._sizes = sizes = weight_bytes(model, serving)
        self.caches = memory.caches_of(model, serving)
        working = (memory.LlamaCppWorking if in_llama_cpp else memory.TransformersWorking)(model, serving)
        # (ops,) the working memory of a GPU that computes the op from weights on the host.
        self.borrowed_bytes = np.array(
            [working.borrowed(block, [sizes[name] for name in block.weights]) for block in model.blocks],
            float,
        )

        rows = math.ceil(self.tokens)
        hidden_bytes = rows * model.width * (4 if in_llama_cpp else int(value_bytes(serving.cache)))
        read = Tensor("tokens", 4 * rows, (rows,), "int32")
        ops, tensors = [], [read]
        for block in model.blocks:
            made = Tensor(block.name, hidden_bytes, (rows, model.width), self._dtype)
            if block.kind == HEAD:
                shape = (serving.batch, model.vocabulary)
                made = Tensor("logits", 4 * math.prod(shape), shape, "float32")
            scratch = Tensor(f"{block.name}.working", max(0, working.of(block) - read.nbytes - made.nbytes))
            ops.append(self._op(block, read.name, (made.name, scratch.name)))
            tensors += [made, scratch]
            read = made
        dims = {"context": serving.context, "prompt": serving.prompt, "batch": serving.batch}
        kind = "transformers config" if model.stored is None else "gguf"
        source = Source(kind, origin=model.origin, dims=dims, notes=notes)
        super().__init__(ops, tensors, weights=sizes, outputs=["logits"], name=model.name, source=source)

    def changed(self, **settings: Any) -> "LanguageGraph":
        return LanguageGraph(self.model, replace(self.serving, **settings))

    def describe(self, picked: np.ndarray) -> str:
        """Some of the ops in words, such as "layers 0-9, attention 10-31, head"."""
        blocks = [block for block, is_picked in zip(self.model.blocks, picked, strict=True) if is_picked]
        counts, whole = (Counter(block.layer for block in each) for each in (blocks, self.model.blocks))
        layers: dict[str, list[int]] = {}
        for block in blocks:
            is_whole = block.layer is not None and counts[block.layer] == whole[block.layer]
            listed = layers.setdefault("layers" if is_whole else block.kind.replace("_", "-"), [])
            if block.layer is not None and block.layer not in listed[-1:]:
                listed.append(block.layer)
        return ", ".join(f"{kind} {_runs(listed)}".strip() for kind, listed in layers.items()) or "nothing"

    @cached_property
    def digests(self) -> Mapping[str, str]:
        """Of the matrices' shapes alone, so that a plan can be tried at another context or precision."""

        def digest(block: Block) -> str:
            shapes = [self.model.shapes[name] for name in block.weights]
            text = repr(sorted(shape for shape in shapes if len(shape) > 1 and shape[0] > 1))
            return hashlib.blake2s(text.encode(), digest_size=4).hexdigest()

        return {block.name: digest(block) for block in self.model.blocks}

    def _op(self, block: Block, read: str, made: tuple[str, ...]) -> Op:
        group = None
        if self.serving.runtime != LLAMA_CPP and block.layer is not None:
            group = f"layer.{block.layer}"
        elif self.serving.runtime != LLAMA_CPP and self.model.is_tied:
            group = "tied"
        kernels = tuple(self._kernels(block))
        cache = self.caches[block.layer or 0] if block.kind == ATTENTION else LayerCache()
        return Op(
            block.name,
            block.kind,
            (read,),
            made,
            block.weights,
            state_bytes=memory.cache_bytes(cache, self.serving),
            flops=sum(kernel.flops for kernel in kernels) * (1 if block.kind == HEAD else self.passes),
            host_only=block.kind == EMBEDDING and self.serving.runtime == LLAMA_CPP,
            group=group,
            kernels=kernels,
        )

    def _kernels(self, block: Block) -> Iterator[Kernel]:
        model, dtype = self.model, self._dtype
        tokens = self.serving.batch if block.kind == HEAD else self.tokens
        yield work.elementwise(tokens * model.width, dtype)  # the lookup, or the residual sum
        for name in () if block.kind == EMBEDDING else block.weights:
            shape, nbytes = model.shapes[name], self._sizes[name]
            if len(shape) == 3 and block.kind == EXPERTS:
                yield work.experts(tokens, shape[2], shape[1], dtype, nbytes, shape[0], model.active_experts)
            elif len(shape) > 1 and not name.endswith("bias"):
                yield work.matmul(tokens, shape[-1], math.prod(shape[:-1]), dtype, nbytes)
            elif name.endswith("norm.weight"):
                yield work.norm(tokens, model.width, dtype)
            if (
                "ffn_down" in name and len(shape) > 1 and not name.endswith("bias")
            ):  # the activation before it
                active = model.active_experts if len(shape) == 3 else 1
                yield work.elementwise(tokens * active * shape[-1], dtype, inputs=2)
        if block.kind == ATTENTION:
            yield from self._mixing(self.caches[block.layer or 0])

    def _mixing(self, cache: LayerCache) -> Iterator[Kernel]:
        """The work between tokens."""
        model, serving = self.model, self.serving
        if state := cache.state + cache.wide_state:  # it is read and written once a pass
            nbytes = 2 * serving.batch * memory.state_bytes(cache, serving)
            yield Kernel("elementwise", 6.0 * state * self.tokens, nbytes, "float32")
        if not cache.keys:
            return
        yield work.elementwise(
            self.tokens * (model.heads * model.key_width + cache.keys), self._dtype
        )  # rotation
        keys: float = min(serving.context, cache.window or serving.context)
        if serving.phase != DECODE:  # the mean over a causal prompt
            reach = min(keys, serving.prompt)
            keys = reach * (1 - reach / serving.prompt / 2)
        read = serving.batch * keys * memory.token_bytes(cache, serving)
        queries = self.tokens / serving.batch
        yield work.attention(serving.batch, model.heads, queries, keys, model.key_width, self._dtype, read)


def _runs(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
