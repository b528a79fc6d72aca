"""The cache and the working memory of a language model, as each runtime lays them out."""

import math
import re
from dataclasses import dataclass, replace

from placement.graphs.formats.language.model import (
    ATTENTION,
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
from placement.graphs.formats.language.precision import FLOATS, value_bytes

CELL_PADDING = 256
SLACK_BYTES = 2**20  # small inputs, and alignment


def padded(tokens: int) -> int:
    return -(-tokens // CELL_PADDING) * CELL_PADDING


def caches_of(model: LanguageModel, serving: Serving) -> tuple[LayerCache, ...]:
    """Of a config's windows, llama.cpp ignores Qwen's, and one that every layer has."""
    if serving.runtime != LLAMA_CPP or model.stored is not None or model.family.startswith("gemma"):
        return model.caches
    if model.family.startswith("qwen") or all(cache.window for cache in model.caches):
        return tuple(replace(cache, window=None) for cache in model.caches)
    return model.caches


def cached_tokens(serving: Serving, window: int | None) -> int:
    """The room that a layer keeps for each sequence."""
    if serving.runtime == LLAMA_CPP:
        return padded(min(serving.context, window + MICRO_BATCH) if window else serving.context)
    return min(serving.context, max(window, serving.prompt)) if window else serving.context


def token_bytes(cache: LayerCache, serving: Serving) -> float:
    return (cache.keys + cache.values) * value_bytes(serving.cache)


def state_bytes(cache: LayerCache, serving: Serving) -> float:
    """Of one sequence."""
    size = 4 if serving.runtime == LLAMA_CPP else value_bytes(serving.cache)
    return cache.state * size + cache.wide_state * 4


def cache_bytes(cache: LayerCache, serving: Serving) -> int:
    tokens = cached_tokens(serving, cache.window)
    return math.ceil(serving.batch * (tokens * token_bytes(cache, serving) + state_bytes(cache, serving)))


@dataclass(frozen=True)
class Widths:
    """The values that one token makes, at the widest of the layers."""

    hidden: int
    queries: int
    keys: int
    inner: int  # in all the active experts
    mixed: int  # the active experts' outputs
    shared: int  # inside a shared expert
    recurrent: int  # the widest projection in a layer that has a state
    looked_up: int  # in tables that have a row for each layer


def widths_of(model: LanguageModel) -> Widths:
    def inner(part: str) -> int:
        return max(
            (shape[-1] for name, shape in model.shapes.items() if f".{part}." in name and len(shape) > 1),
            default=0,
        )

    recurrent = [
        max(model.shapes[name])
        for block in model.blocks
        if block.kind == ATTENTION
        and model.caches[block.layer or 0].wide_state + model.caches[block.layer or 0].state
        for name in block.weights
    ]

    active = model.active_experts if any(block.kind == EXPERTS for block in model.blocks) else 0
    return Widths(
        hidden=model.width,
        queries=model.heads * model.key_width,
        keys=max(cache.keys for cache in model.caches),
        inner=max(inner("ffn_down"), active * inner("ffn_down_exps")),
        mixed=active * model.width,
        shared=inner("ffn_down_shexp"),
        recurrent=max(recurrent, default=0),
        looked_up=sum(
            x[-1] for name, x in model.shapes.items() if re.search("per_layer_token|tokens_per_layer", name)
        ),
    )


class LlamaCppWorking:
    """Cautious estimates of llama.cpp's compute buffers, in which a micro-batch is float32.

    The terms are the tensors that are live together, and the holes that its allocator leaves between them.
    benchmarks/language_memory.py checks them against llama.cpp's own count.
    """

    def __init__(self, model: LanguageModel, serving: Serving) -> None:
        self._model, self._widths = model, widths_of(model)
        self._row = 4 * min(MICRO_BATCH, serving.batch * padded(serving.context))
        caches = caches_of(model, serving)
        windows = {cache.window for cache in caches}
        self._masks = sum(cached_tokens(serving, window) for window in windows | {None})
        self._is_rotated = serving.cache not in FLOATS
        self._logits = 4 * model.vocabulary * min(self._row // 4, max(model.logit_rows, serving.batch))
        # On CUDA, flash attention works on an f16 copy of a layer's cache, from a pool of its own.
        in_f16 = replace(serving, cache="f16")
        copies = [cache_bytes(replace(cache, state=0, wide_state=0), in_f16) for cache in caches]
        self._beside = max(copies) * (serving.cache != "f16")
        self._beside += int(4 * serving.batch * max(state_bytes(cache, serving) for cache in caches))

    def of(self, block: Block) -> int:
        w = self._widths
        if block.kind == EMBEDDING:
            return (self._masks + 3 * w.hidden + w.mixed + w.looked_up) * self._row + SLACK_BYTES
        if block.kind == HEAD:
            values = max(5 * w.hidden, w.mixed + 3 * w.hidden) + 4 * w.shared
        else:
            attention = max((3 + self._is_rotated) * w.queries + 2 * w.keys, 6 * w.recurrent) + w.hidden
            feed_forward = max(3 * w.inner, w.inner + 2 * w.mixed) + 4 * w.shared + w.queries
            values = (
                self._masks * 3 // 2 + 3 * w.hidden + max(attention, feed_forward)
            )  # masks are cast to f16
        logits = self._logits * (block.kind == HEAD)
        return (values + 3 * w.looked_up) * self._row + logits + self._beside + SLACK_BYTES

    def borrowed(self, block: Block, sizes: list[int]) -> int:
        """What the first GPU needs to run a prompt through a host's block, whose weights have `sizes`."""
        if block.kind == EMBEDDING:
            return 0
        w, (largest, second, *_) = self._widths, sorted([*sizes, 0, 0], reverse=True)
        values = self._masks * 3 // 2 + 2 * w.inner + w.mixed + 3 * w.hidden
        return max(self.of(block) + largest, values * self._row + largest + second + SLACK_BYTES)


class TransformersWorking:
    """Estimates for a whole prompt at once, with fused attention and a cache that grows by copying."""

    def __init__(self, model: LanguageModel, serving: Serving) -> None:
        self._model, self._serving, self._widths = model, serving, widths_of(model)

    def of(self, block: Block) -> int:
        w, serving = self._widths, self._serving
        if block.kind == HEAD:  # the last token's logits, and the float32 copies that sampling makes
            return serving.batch * (serving.prompt * 3 * w.hidden + 8 * self._model.vocabulary) * 4
        inside = max(3 * w.inner + 2 * w.mixed + 3 * w.shared, 4 * w.queries + 4 * w.keys, 12 * w.recurrent)
        inside += 3 * w.looked_up + serving.prompt  # a row of the mask
        return layer_working_bytes(
            serving, w.hidden, inside, 2 * (w.queries + w.keys), value_bytes(serving.cache)
        )

    def borrowed(self, block: Block, sizes: list[int]) -> int:
        return self.of(block) + sum(sizes)


def layer_working_bytes(serving: Serving, hidden: int, inside: int, copied: int, size: float) -> int:
    """A layer makes `inside` values for each token, and copies `copied` for each token in its cache."""
    prompt = serving.prompt * (5 * hidden + inside)
    return math.ceil(serving.batch * size * max(prompt, serving.context * copied + 5 * hidden + inside))
