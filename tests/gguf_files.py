"""GGUF files that llama.cpp loads. Their data is a hole in the file, so any size costs no disk."""

import math
from dataclasses import dataclass

import gguf
import numpy as np

TYPES = gguf.GGMLQuantizationType
EXTRA_NORMS = {
    "qwen3": ("q", "k"),
    "qwen3moe": ("q", "k"),
    "gemma2": ("post",),
    "gemma3": ("q", "k", "post"),
}


@dataclass(frozen=True)
class Sizes:
    architecture: str = "llama"
    layers: int = 6
    width: int = 512
    heads: int = 8
    kv_heads: int = 2
    head_width: int = 64
    inner: int = 1536
    vocabulary: int = 4096
    experts: int = 0
    active: int = 0
    shared_inner: int = 0
    window: int = 0
    tied: bool = False
    context: int = 131072
    precision: str = "F16"  # Q4_K_M keeps some matrices in Q6_K, so that layers differ in size


def _layer(s):
    """Shapes by name, with the outputs before the inputs."""
    queries, keys, extra = (
        s.heads * s.head_width,
        s.kv_heads * s.head_width,
        EXTRA_NORMS.get(s.architecture, ()),
    )
    if s.architecture == "gpt2":
        shapes = {"attn_norm": (s.width,), "ffn_norm": (s.width,), "attn_qkv": (3 * s.width, s.width)}
        shapes |= {
            "attn_output": (s.width, s.width),
            "ffn_up": (s.inner, s.width),
            "ffn_down": (s.width, s.inner),
        }
        return {f"{n}.weight": x for n, x in shapes.items()} | {f"{n}.bias": x[:1] for n, x in shapes.items()}
    shapes = {"attn_norm": (s.width,), "ffn_norm": (s.width,), "attn_q": (queries, s.width)}
    shapes |= {"attn_k": (keys, s.width), "attn_v": (keys, s.width), "attn_output": (s.width, queries)}
    shapes |= {f"attn_{x}_norm": (s.head_width,) for x in "qk" if x in extra}
    if "post" in extra:
        shapes |= {"post_attention_norm": (s.width,), "post_ffw_norm": (s.width,)}

    def gated(suffix, inner, *count):
        up, down = (*count, inner, s.width), (*count, s.width, inner)
        return {f"ffn_gate{suffix}": up, f"ffn_up{suffix}": up, f"ffn_down{suffix}": down}

    if s.experts:
        shapes |= {"ffn_gate_inp": (s.experts, s.width)} | gated("_exps", s.inner, s.experts)
    else:
        shapes |= gated("", s.inner)
    if s.shared_inner:
        shapes |= {"ffn_gate_inp_shexp": (s.width,)} | gated("_shexp", s.shared_inner)
    biases = {f"attn_{x}.bias": shapes[f"attn_{x}"][:1] for x in "qkv" if s.architecture.startswith("qwen2")}
    return {f"{name}.weight": shape for name, shape in shapes.items()} | biases


def _tensors(s):
    shapes = {"token_embd.weight": (s.vocabulary, s.width), "output_norm.weight": (s.width,)}
    if s.architecture == "gpt2":
        shapes |= {"position_embd.weight": (s.context, s.width), "output_norm.bias": (s.width,)}
    if not s.tied:
        shapes["output.weight"] = (s.vocabulary, s.width)
    for i in range(s.layers):
        shapes |= {f"blk.{i}.{name}": shape for name, shape in _layer(s).items()}
    return shapes


def _type(s, name, shape):
    if len(shape) == 1 or "gate_inp" in name or "position" in name:
        return TYPES.F32
    if s.precision != "Q4_K_M":
        return TYPES[s.precision]
    finer = name == ("token_embd.weight" if s.tied else "output.weight")
    if "attn_v" in name or "ffn_down" in name:
        i, eighth = int(name.split(".")[1]), s.layers // 8
        finer = i < eighth or i >= 7 * s.layers // 8 or (i - eighth) % 3 == 2
    return TYPES.Q6_K if finer else TYPES.Q4_K


def write_gguf(path, s, *, filled=False, words=0, extra=None, **writer_options):
    """`filled` gives F16 and F32 tensors seeded values; `words` adds a list of tokens."""
    writer = gguf.GGUFWriter(path, s.architecture, **writer_options)
    writer.add_block_count(s.layers)
    writer.add_context_length(s.context)
    writer.add_embedding_length(s.width)
    writer.add_feed_forward_length(s.inner)
    writer.add_head_count(s.heads)
    writer.add_head_count_kv(s.kv_heads)
    writer.add_key_length(s.head_width)
    writer.add_value_length(s.head_width)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_layer_norm_eps(1e-5)
    writer.add_vocab_size(s.vocabulary)
    writer.add_tokenizer_model("no_vocab")
    if words:
        writer.add_token_merges([f"a {i}" for i in range(words)])
        writer.add_token_scores([0.0] * words)
    if s.experts:
        writer.add_expert_count(s.experts)
        writer.add_expert_used_count(s.active)
        writer.add_expert_feed_forward_length(s.inner)
    if s.shared_inner:
        writer.add_expert_shared_feed_forward_length(s.shared_inner)
    if s.window:
        writer.add_sliding_window(s.window)
    shapes = _tensors(s) | (extra or {})
    write_tensors(writer, shapes, {name: _type(s, name, shape) for name, shape in shapes.items()}, filled)
    return path


def write_tensors(writer, shapes, kinds, filled=False):
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        kind = kinds[name]
        if filled:
            values = rng.normal(0, 0.05, shape).astype(np.float32 if kind == TYPES.F32 else np.float16)
            writer.add_tensor(name, values)
        else:
            block, nbytes = gguf.GGML_QUANT_SIZES[kind]
            writer.add_tensor_info(name, shape, np.float32, math.prod(shape) // block * nbytes, kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    if filled:
        writer.write_tensors_to_file()
    else:
        writer.write_ti_data_to_file()
        for file, tensors in zip(writer.fout, writer.tensors, strict=True):
            sizes = [file.tell(), *(tensor.nbytes for tensor in tensors.values())]
            file.truncate(sum(writer.ggml_pad(size, writer.data_alignment) for size in sizes))
    writer.close()
