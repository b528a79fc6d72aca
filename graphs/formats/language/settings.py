"""From the sizes and options that a user gives to a language model's graph."""

from collections.abc import Mapping
from dataclasses import dataclass

from placement.graphs.formats.dims import Dims
from placement.graphs.formats.language.blocks import LanguageGraph
from placement.graphs.formats.language.mixes import MIXES
from placement.graphs.formats.language.model import (
    DECODE,
    EXPERTS,
    LLAMA_CPP,
    PHASES,
    RUNTIMES,
    TRANSFORMERS,
    LanguageModel,
    Serving,
)
from placement.graphs.formats.language.precision import (
    CACHES,
    FLOATS,
    WEIGHTS,
    find_precision,
    value_bytes,
)
from placement.graphs.support.errors import InputError, unknown

DEFAULT_CONTEXT, DEFAULT_PROMPT = 4096, 512
MAX_SEQUENCES = 256  # llama.cpp's limit


@dataclass(frozen=True)
class LanguageOptions:
    """As the user gave them; None takes the default."""

    weights: str | None = None
    cache: str | None = None
    runtime: str | None = None
    phase: str | None = None


def read_sizes(given: Mapping, defaults: Mapping, trained_context: int) -> tuple[int, int, int]:
    """The context, the prompt and the batch."""
    names = ("context", "prompt", "batch")
    dims = Dims(given, dict.fromkeys(names, 1) | dict(defaults))
    sizes = {name: dims.size("", 0, name) for name in names}
    dims.check()
    if empty := [name for name in names if not 1 <= sizes[name] < 2**31]:
        raise InputError(f"dimension {empty[0]!r} must be from 1 to 2^31 - 1")
    context, prompt = sizes["context"], sizes["prompt"]
    if "context" not in {**defaults, **given}:
        context = max(min(DEFAULT_CONTEXT, trained_context), prompt)
    if "prompt" not in given:
        prompt = min(prompt if "prompt" in defaults else DEFAULT_PROMPT, context)
    if prompt > context:
        raise InputError(f"a prompt of {prompt} tokens does not fit in a context of {context}")
    return context, prompt, sizes["batch"]


def language_graph(
    model: LanguageModel, dims: Mapping, default_dims: Mapping, options: LanguageOptions
) -> LanguageGraph:
    context, prompt, batch = read_sizes(dims, default_dims, model.trained_context)
    weights = _weights(model, options.weights)
    cache = None if options.cache is None else find_precision(options.cache, CACHES, "cache")
    runtime, phase = options.runtime or _default_runtime(model, weights, cache), options.phase or DECODE
    for kind, name, known in (("runtime", runtime, RUNTIMES), ("phase", phase, PHASES)):
        if name not in known:
            raise InputError(unknown(kind, name, known))
    if weights is None and runtime != LLAMA_CPP:
        raise InputError(f"a GGUF file is planned for llama.cpp; for {runtime}, give the model's config.json")
    if weights is not None and weights not in WEIGHTS[runtime]:
        raise InputError(f"{runtime} has no weights in {weights}; choose from {', '.join(WEIGHTS[runtime])}")
    if runtime == LLAMA_CPP and batch > MAX_SEQUENCES:
        raise InputError(f"llama.cpp takes a batch of at most {MAX_SEQUENCES} sequences, not {batch}")
    serving = Serving(context, prompt, batch, weights, _cache(model, weights, cache, runtime), runtime, phase)

    notes = list(model.notes)
    if context > model.trained_context:
        if model.family == "gpt2":
            raise InputError(
                f"the model has only {model.trained_context} positions, for a context of {context}"
            )
        if runtime == LLAMA_CPP and (
            "context" in dims or "context" not in default_dims
        ):  # a saved plan opens
            raise InputError(
                f"llama-server cuts a context of {context} to the {model.trained_context} tokens that the "
                "model declares; give a context and a prompt of at most that"
            )
        notes.append(f"the context is longer than the {model.trained_context} tokens that the model declares")
    if runtime == TRANSFORMERS and weights == "mxfp4":
        notes.append("transformers needs triton and kernels installed, or it unpacks mxfp4 weights to bf16")
    if runtime == LLAMA_CPP and weights in MIXES:
        notes.append(f"sizes in {weights} are estimated from the config; the .gguf file gives exact ones")
    return LanguageGraph(model, serving, tuple(notes))


def _weights(model: LanguageModel, asked: str | None) -> str | None:
    if model.stored is not None:
        if asked is not None:
            raise InputError("a GGUF file has its own precision; --weights is for a config.json")
        return None
    if asked is not None:
        return find_precision(asked, WEIGHTS[TRANSFORMERS] + WEIGHTS[LLAMA_CPP], "weights")
    if model.precision is None:
        raise InputError(
            "it is quantised for MLX, or by a method whose size is not known; plan its GGUF file or the "
            "unquantised model, or give the nearest --weights"
        )
    return model.precision


def _default_runtime(model: LanguageModel, weights: str | None, cache: str | None) -> str:
    """Only llama.cpp has GGML's types, and only it computes experts on the CPU."""
    if weights is not None and weights not in WEIGHTS[LLAMA_CPP]:
        return TRANSFORMERS
    has_experts = any(block.kind == EXPERTS for block in model.blocks)
    return LLAMA_CPP if weights not in FLOATS or cache not in (None, *FLOATS) or has_experts else TRANSFORMERS


def _cache(model: LanguageModel, weights: str | None, asked: str | None, runtime: str) -> str:
    if runtime == LLAMA_CPP:
        if asked not in (None, *FLOATS) and (model.key_width % 32 or model.value_width % 32):
            raise InputError(f"a cache in {asked} needs heads whose width is a multiple of 32")
        return asked or "f16"
    own = weights if weights in FLOATS else model.dtype
    assert own is not None
    if asked is not None and value_bytes(asked) != value_bytes(own):
        raise InputError(
            f"transformers keeps the cache in the model's {own}, not in {asked}; "
            "change --weights, or add --runtime llama.cpp"
        )
    return own
