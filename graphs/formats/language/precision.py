"""The precisions that each runtime offers, and the bytes that weights and caches take in them."""

import math

from placement.graphs.formats.language.mixes import MIXES, matrix_type
from placement.graphs.formats.language.model import (
    LLAMA_CPP,
    TRANSFORMERS,
    VISION,
    LanguageModel,
    Packing,
    Serving,
)
from placement.graphs.support.errors import InputError, unknown

FLOATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
PACKINGS = {
    "int8": Packing(1.0),
    "fp8": Packing(1 + 4 / 128**2, experts=True, capability=8.9),
    "int4": Packing(0.5 + 4 / 64),  # bitsandbytes has a float32 scale for every 64 values
    "mxfp4": Packing(0.5 + 1 / 32, linear=False, experts=True, capability=7.5),
}
WEIGHTS = {LLAMA_CPP: (*FLOATS, *MIXES), TRANSFORMERS: (*FLOATS, *PACKINGS)}
# Those to suggest when a model does not fit, the largest first.
USUAL_WEIGHTS = {
    LLAMA_CPP: (*FLOATS, "q8_0", "q6_k", "q5_k_m", "q4_k_m", "q4_0", "q3_k_m", "q2_k"),
    TRANSFORMERS: (*FLOATS, "int8", "int4"),
}
CACHES = (*FLOATS, "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
SPELLINGS = {long: short for short, long in FLOATS.items()} | {"fp32": "f32", "fp16": "f16", "half": "f16"}
SPELLINGS |= {"8bit": "int8", "4bit": "int4", "nf4": "int4", "mxfp4_moe": "mxfp4"}
SPELLINGS |= {f"q{bits}_k": f"q{bits}_k_m" for bits in (3, 4, 5)}


def find_precision(text: str, known: tuple[str, ...], of: str) -> str:
    name = str(text).strip().lower().removeprefix("torch.")
    if SPELLINGS.get(name, name) not in known:
        raise InputError(unknown(f"precision of the {of}", text, dict.fromkeys(known)))
    return SPELLINGS.get(name, name)


def value_bytes(kind: str) -> float:
    """The mean size of one value of a GGML type."""
    if kind in FLOATS:
        return 4 if kind == "f32" else 2
    import gguf

    values, nbytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind.upper()]]
    return nbytes / values


def packing_of(model: LanguageModel, serving: Serving) -> Packing | None:
    """How transformers holds the weights, if they are quantised."""
    if serving.runtime != TRANSFORMERS or serving.weights not in PACKINGS:
        return None
    own = model.packing if serving.weights == model.precision else None
    return own or PACKINGS[serving.weights]


def weight_bytes(model: LanguageModel, serving: Serving) -> dict[str, int]:
    if (precision := serving.weights) is None:
        return dict(model.stored or {})
    packing = packing_of(model, serving)

    def size(name: str) -> float:
        if serving.runtime == LLAMA_CPP:
            return _in_llama_cpp(model, name, precision)
        if packing is None:
            return value_bytes(precision)
        is_packed = packing.experts if len(model.shapes[name]) == 3 else packing.linear
        return packing.value_bytes if is_packed and name in model.packable else value_bytes(model.dtype)

    return {name: math.ceil(math.prod(shape) * size(name)) for name, shape in model.shapes.items()}


def _in_llama_cpp(model: LanguageModel, name: str, precision: str) -> float:
    if name.startswith(VISION):  # llama.cpp loads it from another file, and only when asked
        return 0
    if len(model.shapes[name]) == 1 or "gate_inp" in name or name.startswith("position"):
        return 4
    return value_bytes(precision if precision in FLOATS else matrix_type(model, name, precision))
