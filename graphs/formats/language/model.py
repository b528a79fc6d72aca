"""What a language model is made of, and how it is to be served."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

from placement.graphs.support.errors import InputError

LLAMA_CPP, TRANSFORMERS = RUNTIMES = ("llama.cpp", "transformers")
DECODE, PROMPT = PHASES = ("decode", "prompt")
EMBEDDING, ATTENTION, FEED_FORWARD, EXPERTS, HEAD = (
    "embedding",
    "attention",
    "feed_forward",
    "experts",
    "head",
)
TOKENS, OUTPUT = "token_embd.weight", "output.weight"
MAX_LAYERS = 1000
# The large matrices of a layer. Its norms, router and shared experts stay with its attention.
FEED_FORWARD_WEIGHTS = r"ffn_(up|gate|gate_up|down)(_exps)?\."

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Block:
    kind: str
    layer: int | None
    weights: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.kind if self.layer is None else f"layer.{self.layer}.{self.kind}"


@dataclass(frozen=True, eq=False)
class LanguageModel:
    name: str
    origin: str
    family: str
    shapes: Mapping[str, Shape]  # by GGUF's names, as (outputs, inputs) or (experts, outputs, inputs)
    windows: tuple[int | None, ...]  # how far back each layer attends; None is the whole context
    heads: int
    kv_heads: int
    key_width: int
    value_width: int
    active_experts: int
    trained_context: int
    dtype: str = "f16"  # of the arithmetic, and of what is not quantised
    precision: str | None = None  # of a config's weights; None if it cannot be counted
    stored: Mapping[str, int] | None = None  # a GGUF file's bytes, by weight

    @property
    def width(self) -> int:
        return self.shapes[TOKENS][1]

    @property
    def vocabulary(self) -> int:
        return self.shapes[TOKENS][0]

    @property
    def is_tied(self) -> bool:
        return OUTPUT not in self.shapes

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """In the order in which they run."""
        embedding: list[str] = []
        head = [TOKENS] if self.is_tied else []
        layers: list[tuple[list[str], list[str]]] = [([], []) for _ in self.windows]
        for name in self.shapes:
            if match := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
                if int(match[1]) >= len(layers):
                    raise InputError(f"the weight {name!r} lies beyond the model's {len(layers)} layers")
                layers[int(match[1])][bool(re.match(FEED_FORWARD_WEIGHTS, match[2]))].append(name)
            else:
                (head if name.startswith("output") else embedding).append(name)
        blocks = [Block(EMBEDDING, None, tuple(embedding))]
        for layer, (attention, matrices) in enumerate(layers):
            if not (attention and matrices):
                raise InputError(f"layer {layer} lacks its attention or its feed-forward weights")
            kind = EXPERTS if any(len(self.shapes[name]) == 3 for name in matrices) else FEED_FORWARD
            blocks += [Block(ATTENTION, layer, tuple(attention)), Block(kind, layer, tuple(matrices))]
        return (*blocks, Block(HEAD, None, tuple(head)))


@dataclass(frozen=True)
class Serving:
    context: int  # tokens in each sequence, the prompt included
    prompt: int
    batch: int  # sequences
    weights: str | None  # None: as a GGUF file stores them
    cache: str
    runtime: str
    phase: str  # the one that the graph's ops stand for
