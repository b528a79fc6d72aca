"""What a language model is made of, and how it is to be served."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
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
VISION = "vision"  # starts the names of the weights of image and audio encoders
MAX_LAYERS = 1000
MICRO_BATCH = 512  # tokens that llama.cpp computes at once
# The large matrices of a layer. Its norms, router and shared experts stay with its attention.
FEED_FORWARD_WEIGHTS = r"ffn_(up|gate|gate_up|down)(_exps)?\."

# Weights outside the layers that llama.cpp keeps with the first one.
WITH_FIRST_LAYER = ("per_layer_model_proj", "per_layer_proj_norm", "token_embd_norm")

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Block:
    kind: str
    layer: int | None
    weights: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.kind if self.layer is None else f"layer.{self.layer}.{self.kind}"


@dataclass(frozen=True)
class LayerCache:
    """The values that a layer keeps for a sequence. A latent cache has only keys, a recurrent one state."""

    keys: int = 0  # for each token, as are the values
    values: int = 0
    window: int | None = None  # how far back it attends; None is the whole context
    state: int = 0  # of any number of tokens, in the model's type
    wide_state: int = 0  # likewise, in float32


@dataclass(frozen=True)
class Packing:
    """What a quantiser of transformers does. The weights that it does not take keep the model's type."""

    value_bytes: float
    linear: bool = True
    experts: bool = False  # they are fused, and no Linear modules
    capability: float = 0.0  # on a GPU below this compute capability, it unpacks them all


@dataclass(frozen=True, eq=False)
class LanguageModel:
    name: str
    origin: str
    family: str
    shapes: Mapping[str, Shape]  # by GGUF's names, as (outputs, inputs) or (experts, outputs, inputs)
    caches: tuple[LayerCache, ...]  # one for each layer
    heads: int
    key_width: int
    value_width: int
    active_experts: int
    trained_context: int
    dtype: str = "f16"  # of the arithmetic, and of what is not quantised
    precision: str | None = None  # of a config's weights; None if it cannot be counted
    packing: Packing | None = None  # of that precision, where it is not the usual one
    packable: frozenset[str] = frozenset()  # the weights that a quantiser of transformers may take
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # of transformers, by block
    loader: str = "AutoModelForCausalLM"  # the class that makes those modules
    stored: Mapping[str, int] | None = None  # a GGUF file's bytes, by weight
    has_weights: bool = False  # whether that file holds values, and not only room for them
    is_loadable: bool = False  # whether the llama.cpp on PATH has laid it out
    logit_rows: int = MICRO_BATCH  # the tokens whose logits llama.cpp keeps room for
    repository: str | None = None  # on the hub, if it came from there
    notes: tuple[str, ...] = ()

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
        layers: list[tuple[list[str], list[str]]] = [([], []) for _ in self.caches]
        for name in self.shapes:
            if match := re.fullmatch(r"blk\.(\d+)\.(.*)", name):
                if int(match[1]) >= len(layers):
                    raise InputError(f"the weight {name!r} lies beyond the model's {len(layers)} layers")
                layers[int(match[1])][bool(re.match(FEED_FORWARD_WEIGHTS, match[2]))].append(name)
            elif name.startswith(WITH_FIRST_LAYER):
                layers[0][0].append(name)
            else:
                (head if name.startswith(("output", "cls", "dense_")) else embedding).append(name)
        blocks = [Block(EMBEDDING, None, tuple(embedding))]
        for layer, (attention, matrices) in enumerate(layers):
            blocks.append(Block(ATTENTION, layer, tuple(attention)))  # or whatever else mixes its tokens
            if matrices:
                kind = EXPERTS if any(len(self.shapes[name]) == 3 for name in matrices) else FEED_FORWARD
                blocks.append(Block(kind, layer, tuple(matrices)))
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
