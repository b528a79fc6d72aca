"""The precisions that each runtime offers, and the bytes that weights and caches take in them."""

import math

from placement.graphs.formats.language.model import LLAMA_CPP, OUTPUT, TOKENS, TRANSFORMERS, LanguageModel
from placement.graphs.support.errors import InputError, unknown

FLOATS = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}
# As in bitsandbytes, whose 4 bits have a float32 scale for every 64 values. GPTQ and AWQ are close.
PACKED_BYTES = {"int8": 1.0, "int4": 0.5625}
# llama.cpp's mixes: the type of most matrices, and that of the values and the feed-forward output.
MIXES = {
    "q8_0": ("q8_0", "q8_0"),
    "q6_k": ("q6_k", "q6_k"),
    "q5_k_m": ("q5_k", "q6_k"),
    "q4_k_m": ("q4_k", "q6_k"),
    "q4_0": ("q4_0", "q4_0"),
    "q3_k_m": ("q3_k", "q4_k"),
    "q2_k": ("q2_k", "q3_k"),
}
# What llama.cpp takes for a matrix whose rows are no multiple of 256.
FALLBACKS = {"q6_k": "q8_0", "q5_k": "q5_1", "q4_k": "q5_0", "q3_k": "q4_0", "q2_k": "q4_0"}
WEIGHTS = {LLAMA_CPP: (*FLOATS, *MIXES), TRANSFORMERS: (*FLOATS, *PACKED_BYTES)}  # the largest first
CACHES = (*FLOATS, "q8_0", "q4_0")
SPELLINGS = {long: short for short, long in FLOATS.items()} | {"fp32": "f32", "fp16": "f16", "half": "f16"}
SPELLINGS |= {
    "8bit": "int8",
    "fp8": "int8",
    "4bit": "int4",
    "nf4": "int4",
    "q4_k": "q4_k_m",
    "q5_k": "q5_k_m",
}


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


def weight_bytes(model: LanguageModel, precision: str | None, runtime: str) -> dict[str, int]:
    if precision is None:
        return dict(model.stored or {})
    size = _in_llama_cpp if runtime == LLAMA_CPP else _in_transformers
    return {
        name: math.ceil(math.prod(shape) * size(model, name, precision))
        for name, shape in model.shapes.items()
    }


def _in_transformers(model: LanguageModel, name: str, precision: str) -> float:
    if precision in FLOATS:
        return value_bytes(precision)
    is_packed = name.startswith("blk.") and len(model.shapes[name]) > 1 and "gate_inp" not in name
    return PACKED_BYTES[precision] if is_packed else value_bytes(model.dtype)


def _in_llama_cpp(model: LanguageModel, name: str, precision: str) -> float:
    if name == "vision":  # llama.cpp loads it from another file, and only when asked
        return 0
    if len(shape := model.shapes[name]) == 1 or "gate_inp" in name or name.startswith("position"):
        return 4
    if precision in FLOATS:
        return value_bytes(precision)
    kind, finer = MIXES[precision]
    if name == (TOKENS if model.is_tied else OUTPUT):
        kind = "q8_0" if kind == "q8_0" else "q6_k"
    elif finer != "q6_k" and any(part in name for part in ("attn_v", "attn_output", "ffn_down")):
        kind = finer
    elif any(part in name for part in ("attn_v", "ffn_down")):
        layer, layers = int(name.split(".")[1]), len(model.windows)
        if not layers // 8 <= layer < 7 * layers // 8 or (layer - layers // 8) % 3 == 2:
            kind = finer
    return value_bytes(FALLBACKS.get(kind, kind) if shape[-1] % 256 else kind)
