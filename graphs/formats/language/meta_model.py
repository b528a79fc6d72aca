"""Any config that transformers knows, counted from its own modules on the meta device."""

import copy
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from placement.graphs.formats.language.model import (
    EMBEDDING,
    HEAD,
    OUTPUT,
    TOKENS,
    VISION,
    LanguageModel,
    LayerCache,
    Shape,
)
from placement.graphs.formats.language.quantisation import Quantisation
from placement.graphs.support.errors import InputError

LOADERS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
PROBED_TOKENS = 7  # no other side of a cache's tensor has this length
# GGUF's name for a matrix, by the name of its module. The first that matches holds.
PARTS = {
    "ffn_gate_inp": r"(^|\.)(router|gate|shared_expert_gate)\.",
    "ffn_down_shexp": r"shared_(experts?|mlp)\.(down|output)",
    "ffn_up_shexp": r"shared_(experts?|mlp)\.",
    "ffn_down_exps": r"experts\..*(down|w2)",
    "ffn_up_exps": r"experts\.",
    "ffn_down": r"down_proj|fc2|4h_to_h|\bw2\.|mlp\.c_proj",
    "ffn_up": r"(gate|up)_proj|fc1|h_to_4h|\bw[13]\.|mlp\.c_fc",
    "attn_output": r"o_proj|out_proj",
    **{f"attn_{x}": rf"\b{x}_proj" for x in "qkv"},
}


@contextmanager
def _asking(family: str) -> Iterator[None]:
    """Quietly, since its advice is about running the model. A bad config can raise any kind of error."""
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()
    try:
        with warnings.catch_warnings(action="ignore"), torch.no_grad():
            yield
    except InputError:
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise InputError(
            f"transformers cannot lay out this model of the architecture {family!r}: {cause}"
        ) from error
    finally:
        transformers.logging.set_verbosity(verbosity)


def _build(config: Any) -> tuple[Any, str]:
    loader = next((x for x in LOADERS if type(config) in getattr(transformers, x)._model_mapping), None)
    if loader is None or config.is_encoder_decoder:
        raise InputError(_no_decoder(config.model_type))
    # Any other attention could be a kernel to download. Grouped experts need 16 bits.
    options = {"attn_implementation": "eager", "dtype": torch.bfloat16}
    with torch.device("meta"):
        return getattr(transformers, loader).from_config(copy.deepcopy(config), **options).eval(), loader


def _no_decoder(family: str) -> str:
    return (
        f"the architecture {family!r} is no decoder with a cache, so it cannot be planned from its config. "
        "Name its ONNX file, or trace it as file.py:function"
    )


def _cache_layers(model: Any) -> list[Any]:
    """As a short prompt leaves them."""
    config = model.config.get_text_config(decoder=True)
    if odd := [kind for kind in getattr(config, "layer_types", None) or () if "compressed" in kind]:
        raise InputError(f"the cache of layers of the kind {odd[0]!r} cannot be counted; plan the GGUF file")
    ids = torch.zeros(1, PROBED_TOKENS, dtype=torch.long, device="meta")
    try:
        made = model(input_ids=ids, use_cache=True)
    except RuntimeError:  # some read the positions' values unless they are handed a cache
        made = model(input_ids=ids, use_cache=True, past_key_values=transformers.DynamicCache(config=config))
    if not (caches := [value for value in made.values() if isinstance(value, transformers.Cache)]):
        raise InputError(_no_decoder(model.config.model_type))
    return list(caches[0].layers)


def _described(layer: Any) -> LayerCache:
    def size(name: str) -> int:
        tensor = getattr(layer, name, None)
        return tensor.numel() // tensor.shape[-2] if torch.is_tensor(tensor) and tensor.ndim > 2 else 0

    keys, states = size("keys"), {2: 0, 4: 0}
    for name, held in vars(layer).items():
        for tensor in held.values() if isinstance(held, dict) else [held]:
            if name in ("keys", "values") or not torch.is_tensor(tensor) or tensor.ndim < 2:
                continue
            if PROBED_TOKENS in tensor.shape:  # such as an indexer's keys
                keys += tensor.numel() // PROBED_TOKENS
            else:
                states[4 if tensor.itemsize > 2 else 2] += tensor.numel()
    return LayerCache(keys, size("values"), getattr(layer, "sliding_window", None), states[2], states[4])


def layer_caches(config: Any) -> list[LayerCache]:
    """It may be shorter than the model, whose last layers then read the caches of earlier ones."""
    with _asking(config.model_type):
        return [_described(layer) for layer in _cache_layers(_build(config)[0])]


def count_modules(document: Mapping[str, Any], quantisation: Quantisation, **known: Any) -> LanguageModel:
    """`known` are the fields that need no modules."""
    if (family := document["model_type"]) not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"transformers {transformers.__version__} does not know the architecture {family!r}; "
            "upgrade it, or plan the model's GGUF file"
        )
    with _asking(family):
        plain = {
            key: value for key, value in document.items() if key not in ("quantization_config", "auto_map")
        }
        model, loader = _build(transformers.CONFIG_MAPPING[family].from_dict(copy.deepcopy(plain)))
        config, layers, tree = model.config.get_text_config(decoder=True), _cache_layers(model), _Tree(model)
        caches = [*map(_described, layers), *[LayerCache()] * tree.layers][: tree.layers]
        names, shapes = tree.weights()
        keyed = [layer for layer, cache in zip(layers, caches, strict=False) if cache.values]
        skipped = [*quantisation.skipped, *(model._keep_in_fp32_modules or ())]
        return LanguageModel(
            family=family,
            shapes=shapes,
            caches=tuple(caches),
            heads=getattr(config, "num_attention_heads", None) or 1,
            key_width=max((layer.keys.shape[-1] for layer in keyed), default=0),
            value_width=max((layer.values.shape[-1] for layer in keyed), default=0),
            active_experts=_first(config, "num_experts_per_tok", "top_k_experts", "moe_topk") or 1,
            trained_context=_first(config, "max_position_embeddings") or 2**20,
            packable=frozenset(
                name
                for path, name in names.items()
                if tree.is_packable(path, name, skipped)
                and (name.startswith("blk.") or not quantisation.only_layers)
            ),
            modules=tree.modules(),
            loader=loader,
            **known,
        )


def _first(config: Any, *keys: str) -> int | None:
    return next((value for key in keys if type(value := getattr(config, key, None)) is int), None)


class _Tree:
    """A model's modules, sorted into the embedding, the layers and the head."""

    def __init__(self, model: Any) -> None:
        self._model, paths = model, {module: path for path, module in model.named_modules()}
        self._tokens, self._output = paths[model.get_input_embeddings()], paths[model.get_output_embeddings()]
        self._decoder = self._tokens.rpartition(".")[0]
        stacks = [
            x for x in model.get_submodule(self._decoder).modules() if isinstance(x, torch.nn.ModuleList)
        ]
        stack = max(stacks, key=lambda each: sum(map(torch.numel, each.parameters())))
        self._stack, self.layers = paths[stack], len(stack)

    def modules(self) -> dict[str, tuple[str, ...]]:
        """The keys of a device map, by the name of their block."""
        outside = [*self._outside(self._model, "")]
        head = tuple(path for path in outside if self._is_head(path))
        layers = {f"layer.{i}.attention": (f"{self._stack}.{i}",) for i in range(self.layers)}
        return {EMBEDDING: tuple(path for path in outside if path not in head), **layers, HEAD: head}

    def _outside(self, module: torch.nn.Module, prefix: str) -> Iterator[str]:
        yield from (prefix + name for name, _ in module.named_parameters(recurse=False))
        yield from (prefix + name for name, _ in module.named_buffers(recurse=False))
        for name, child in module.named_children():
            if self._stack.startswith(f"{prefix}{name}."):
                yield from self._outside(child, f"{prefix}{name}.")
            elif prefix + name != self._stack:
                yield prefix + name

    def _is_head(self, path: str) -> bool:
        last_norm = rf"{re.escape(self._decoder)}\.(norm|ln_f|norm_f|final_\w*norm)(\.|$)"
        return f"{path}.".startswith(f"{self._output}.") or bool(re.match(last_norm, path))

    def weights(self) -> tuple[dict[str, str], dict[str, Shape]]:
        """Our name for each parameter, and the shapes by those names."""
        names, shapes = dict[str, str](), dict[str, Shape]()
        width = self._model.get_input_embeddings().weight.shape[1]
        for path, tensor in self._model.named_parameters():
            shape = tuple(tensor.shape)
            is_matrix = len(shape) > 1 and not re.search(
                "bias|conv|norm", path.rsplit(".", 2)[-2] + path[-4:]
            )
            names[path] = name = self._name(path, is_matrix)
            if len(shape) == 3 and "_exps." in name:  # some families store them transposed
                inner = math.prod(shape[1:]) // width
                shapes[name] = (shape[0], width, inner) if "ffn_down" in name else (shape[0], inner, width)
            else:
                shapes[name] = shape if is_matrix and len(shape) == 2 else (math.prod(shape),)
        return names, shapes

    def _name(self, path: str, is_matrix: bool) -> str:
        if path in (f"{self._tokens}.weight", f"{self._output}.weight"):
            return TOKENS if path.startswith(f"{self._tokens}.") else OUTPUT
        if path.startswith(f"{self._stack}."):
            layer, inner = path.removeprefix(f"{self._stack}.").split(".", 1)
            part = next(
                (x for x, pattern in PARTS.items() if is_matrix and re.search(pattern, inner)), "other"
            )
            return f"blk.{layer}.{part}.{inner}"
        side = "output" if self._is_head(path) else "input" if path.startswith(self._decoder) else VISION
        return f"{side}.{path}"

    def is_packable(self, path: str, name: str, skipped: list[str]) -> bool:
        """Quantisers replace plain Linear modules and, some of them, fused experts. They keep the head."""
        owner = path.rpartition(".")[0]
        is_linear = type(self._model.get_submodule(owner)).__name__ in ("Linear", "Conv1D")
        if "_exps." not in name and not (is_linear and path.endswith(".weight")):
            return False
        is_skipped = any(re.match(rf"(?:{key})(\.|$)", owner) or owner.endswith(key) for key in skipped)
        return name != OUTPUT and not is_skipped
