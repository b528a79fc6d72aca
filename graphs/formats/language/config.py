"""A config.json of transformers. The commonest families are read here, since it is slow to import."""

from collections.abc import Mapping
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from placement.graphs.formats.language.model import (
    EMBEDDING,
    HEAD,
    MAX_LAYERS,
    OUTPUT,
    TOKENS,
    VISION,
    LanguageModel,
    LayerCache,
    Shape,
)
from placement.graphs.formats.language.precision import FLOATS, find_precision
from placement.graphs.formats.language.quantisation import read_quantisation
from placement.graphs.support.errors import InputError, not_installed

_GEMMA = {"tie_word_embeddings": True, "head_dim": 256, "vocab_size": 256000, "max_position_embeddings": 8192}
_GEMMA2 = _GEMMA | {"num_attention_heads": 8, "num_key_value_heads": 4, "sliding_window": 4096}
_MISTRAL = {"num_key_value_heads": 8, "max_position_embeddings": 131072}
# What transformers takes for the keys that published configs leave out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {"num_local_experts": 8, "num_experts_per_tok": 2},
    "qwen2": {"qkv_bias": True},
    "qwen2_moe": {"qkv_bias": True},
    "qwen3": {"head_dim": 128},
    "qwen3_moe": {},
    "gemma": _GEMMA | {"num_key_value_heads": 16},
    "gemma2": _GEMMA2 | {"sliding_window_pattern": 2},
    "gemma3_text": _GEMMA2
    | {"sliding_window_pattern": 6, "vocab_size": 262208, "max_position_embeddings": 131072},
    "gpt2": {"tie_word_embeddings": True, "vocab_size": 50257, "n_positions": 1024},
}
DEFAULTS["gemma3"] = DEFAULTS["gemma3_text"]
GPT2_KEYS = {
    "hidden_size": "n_embd",
    "num_hidden_layers": "n_layer",
    "num_attention_heads": "n_head",
    "max_position_embeddings": "n_positions",
}


class _Config:
    """Keys with their types checked, since a size that is misread would give a wrong plan in silence."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        self.values = values

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = default if self.values.get(key) is None else self.values[key]
        if value is None:
            raise InputError(f"the config has no {key!r}")
        if type(value) is not int or not least <= value < 2**31:
            raise InputError(f"{key!r} must be a whole number of {least} or more, not {value!r}")
        return value

    def get(self, key: str, kind: type) -> Any:
        """False or empty, if it is absent."""
        value = kind() if self.values.get(key) is None else self.values[key]
        if type(value) is not kind:
            raise InputError(f"{key!r} must be of type {kind.__name__}, not {value!r}")
        return value


def read_config(path: str, document: Mapping[str, Any]) -> LanguageModel:
    whole = _Config(document)
    family, text = whole.get("model_type", str), whole.get("text_config", dict)
    for part in (document, text, whole.get("vision_config", dict)):
        for key in ("num_hidden_layers", "n_layer", "n_layers", "num_layers", "depth"):
            if type(layers := part.get(key)) is int and layers > MAX_LAYERS:
                raise InputError(f"the model has {layers:,} layers, over the limit of {MAX_LAYERS:,}")
    stated = (part.get(key) for part in (document, text) for key in ("dtype", "torch_dtype"))
    dtype = find_precision(next(filter(None, stated), "f32"), (*FLOATS,), "config")
    quantisation, file = read_quantisation(document, dtype), Path(path).absolute()
    known: dict[str, Any] = {"name": file.parent.name if file.stem == "config" else file.stem, "origin": path}
    known |= {"dtype": dtype, "precision": quantisation.precision, "packing": quantisation.packing}
    # Only transformers knows which weights the names in a list of skipped modules stand for.
    if family in DEFAULTS and set(quantisation.skipped) <= {"lm_head"}:
        return _read_family(whole, family, quantisation.only_layers, known)
    if find_spec("transformers") is None:
        raise InputError(
            f"this config, of the architecture {family!r}, is counted by transformers, and "
            + not_installed("transformers", "transformers")
        )
    from placement.graphs.formats.language.meta_model import count_modules

    return count_modules({**document, "model_type": family}, quantisation, **known)


def _read_family(whole: _Config, family: str, only_layers: bool, known: dict[str, Any]) -> LanguageModel:
    config = _text_config(whole, family)
    layers = config.count("num_hidden_layers")
    width, heads = config.count("hidden_size"), config.count("num_attention_heads")
    kv_heads = config.count("num_key_value_heads", heads)
    head_width = config.count("head_dim", width // heads)
    context = config.count("max_position_embeddings", 32768)

    shapes = _outside_layers(config, family, width, context)
    if family == "gemma3":
        shapes |= _vision(_Config(whole.get("vision_config", dict)), width)
    for layer in range(layers):
        if family == "gpt2":
            parts = _gpt2_layer(width, config.count("n_inner", 4 * width))
        else:
            parts = _attention(config, family, width, heads, kv_heads, head_width)
            parts |= _feed_forward(config, family, width, layer)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in parts.items()}

    matrices = {name for name, shape in shapes.items() if name.startswith("blk.") and len(shape) > 1}
    packable = {name for name in matrices if not name.endswith("ffn_gate_inp.weight")}
    keys = kv_heads * head_width
    return LanguageModel(
        family=family,
        shapes=shapes,
        caches=tuple(LayerCache(keys, keys, window) for window in _windows(config, family, layers)),
        heads=heads,
        key_width=head_width,
        value_width=head_width,
        active_experts=config.count("num_experts_per_tok") if family.endswith(("moe", "mixtral")) else 1,
        trained_context=context,
        packable=frozenset(packable if only_layers else packable | {f"{VISION}.linear"}),
        modules=_modules(family, layers),
        **known,
    )


def _modules(family: str, layers: int) -> dict[str, tuple[str, ...]]:
    if family == "gpt2":
        body, stack, first, norm = "transformer", "h", ["wte", "wpe", "drop"], "ln_f"
    else:
        body = "model.language_model" if family == "gemma3" else "model"
        stack, first, norm = "layers", ["embed_tokens", "rotary_emb"], "norm"
    vision = ("model.vision_tower", "model.multi_modal_projector") if family == "gemma3" else ()
    return {
        EMBEDDING: (*(f"{body}.{name}" for name in first), *vision),
        **{f"layer.{layer}.attention": (f"{body}.{stack}.{layer}",) for layer in range(layers)},
        HEAD: (f"{body}.{norm}", "lm_head"),
    }


def _text_config(whole: _Config, family: str) -> _Config:
    """The decoder's keys under their usual names, with the family's defaults."""
    values = DEFAULTS[family] | dict(whole.get("text_config", dict) if family == "gemma3" else whole.values)
    if family == "gpt2":
        values = {key: values.get(own) for key, own in GPT2_KEYS.items()} | values
    if (config := _Config(values)).get("add_cross_attention", bool):
        raise InputError(
            "the cache of a decoder with 'add_cross_attention' cannot be counted from its config"
        )
    return config


def _outside_layers(config: _Config, family: str, width: int, context: int) -> dict[str, Shape]:
    """The weights of the embedding and the head."""
    shapes: dict[str, Shape] = {TOKENS: (config.count("vocab_size"), width), "output_norm.weight": (width,)}
    if not config.get("tie_word_embeddings", bool):
        shapes[OUTPUT] = shapes[TOKENS]
    if family == "gpt2":
        shapes |= {"position_embd.weight": (context, width), "output_norm.bias": (width,)}
    return shapes


def _named(weights: Mapping[str, Shape], biased: Any = ()) -> dict[str, Shape]:
    biases = {f"{name}.bias": weights[name][:1] for name in biased}
    return {f"{name}.weight": shape for name, shape in weights.items()} | biases


def _gpt2_layer(width: int, inner: int) -> dict[str, Shape]:
    weights: dict[str, Shape] = {"attn_norm": (width,), "attn_qkv": (3 * width, width)}
    weights |= {"attn_output": (width, width), "ffn_norm": (width,)}
    weights |= {"ffn_up": (inner, width), "ffn_down": (width, inner)}
    return _named(weights, biased=weights)


def _attention(
    config: _Config, family: str, width: int, heads: int, kv_heads: int, head_width: int
) -> dict[str, Shape]:
    queries, keys = heads * head_width, kv_heads * head_width
    inward: dict[str, Shape] = {"attn_q": (queries, width), "attn_k": (keys, width), "attn_v": (keys, width)}
    matrices = inward | {"attn_output": (width, queries)}
    norms: dict[str, Shape] = {"attn_norm": (width,), "ffn_norm": (width,)}
    if family.startswith(("qwen3", "gemma3")):
        norms |= {"attn_q_norm": (head_width,), "attn_k_norm": (head_width,)}
    if family.startswith(("gemma2", "gemma3")):
        norms |= {"post_attention_norm": (width,), "post_ffw_norm": (width,)}
    if family.startswith("qwen2"):
        return _named(matrices | norms, biased=inward if config.get("qkv_bias", bool) else ())
    return _named(matrices | norms, biased=matrices if config.get("attention_bias", bool) else ())


def _feed_forward(config: _Config, family: str, width: int, layer: int) -> dict[str, Shape]:
    def gated(suffix: str, key: str, *experts: int) -> dict[str, Shape]:
        up, down = (*experts, config.count(key), width), (*experts, width, config.count(key))
        return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}

    is_sparse = family == "mixtral" or (
        family.endswith("moe")
        and layer not in config.get("mlp_only_layers", list)
        and (layer + 1) % config.count("decoder_sparse_step", 1) == 0
    )
    if not is_sparse:
        weights = gated("", "intermediate_size")
        return _named(weights, biased=weights if config.get("mlp_bias", bool) else ())
    experts = config.count("num_experts", config.values.get("num_local_experts"))
    if config.count("num_experts_per_tok") > experts:
        raise InputError(f"'num_experts_per_tok' is more than the {experts} experts")
    weights = gated("_exps", "intermediate_size" if family == "mixtral" else "moe_intermediate_size", experts)
    if family == "qwen2_moe":
        weights |= gated("_shexp", "shared_expert_intermediate_size") | {"ffn_gate_inp_shexp": (1, width)}
    return _named(weights | {"ffn_gate_inp": (experts, width)})


def _windows(config: _Config, family: str, layers: int) -> tuple[int | None, ...]:
    window = config.count("sliding_window", 0, least=0)
    if not window or (family.startswith("qwen") and not config.get("use_sliding_window", bool)):
        return (None,) * layers
    if kinds := config.get("layer_types", list):
        if len(kinds) != layers or any(x not in ("sliding_attention", "full_attention") for x in kinds):
            raise InputError("'layer_types' must give 'full_attention' or 'sliding_attention' for each layer")
        slides = [kind == "sliding_attention" for kind in kinds]
    elif family.startswith(("gemma2", "gemma3")):
        slides = [(layer + 1) % config.count("sliding_window_pattern") > 0 for layer in range(layers)]
    elif family in ("qwen2", "qwen3", "qwen2_moe"):
        border = config.count("max_window_layers", 28, least=0)
        slides = [i % 2 == 0 and i < border if family == "qwen2_moe" else i >= border for i in range(layers)]
    else:
        slides = [True] * layers
    return tuple(window if sliding else None for sliding in slides)


def _vision(config: _Config, text_width: int) -> dict[str, Shape]:
    """Gemma 3's image encoder and its projection."""
    width, inner = config.count("hidden_size", 768), config.count("intermediate_size", 3072)
    patch, image = config.count("patch_size", 16), config.count("image_size", 224)
    layers = config.count("num_hidden_layers", 12) + (config.values.get("vision_use_head") is not False)
    rest = layers * (9 * width + inner) + width * (3 * patch**2 + (image // patch) ** 2 + text_width + 4)
    return {f"{VISION}.linear": (layers * width * (4 * width + 2 * inner),), VISION: (rest,)}
