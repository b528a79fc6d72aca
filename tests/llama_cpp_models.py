"""Small GGUF files of any architecture. libllama says which tensors it wants, so no table of them is kept."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gguf

from tests.gguf_files import write_tensors

LAYERS = 8
SCALES = re.compile(r"(?<!gate_inp)\.(input_)?scale$")
# What some architecture asks for. Each ignores the keys of the others.
COMMON = {
    "vocab_size": 2048,
    "context_length": 131072,
    "embedding_length": 1024,
    "block_count": LAYERS,
    "feed_forward_length": 2048,
    "leading_dense_block_count": 1,
    "full_attention_interval": 4,
    "use_parallel_residual": False,
    "logit_scale": 1.0,
    "attention.head_count": 8,
    "attention.head_count_kv": 2,
    "attention.layer_norm_epsilon": 1e-5,
    "attention.layer_norm_rms_epsilon": 1e-5,
    "attention.sliding_window": 512,
    "rope.dimension_sections": [16, 24, 24, 0],
    "ssm.inner_size": 2048,
    "ssm.conv_kernel": 4,
    "ssm.state_size": 128,
    "ssm.time_step_rank": 16,
    "ssm.group_count": 4,
    "shortconv.l_cache": 3,
    "wkv.head_size": 64,
    "time_mix_extra_dim": 64,
    "time_decay_extra_dim": 128,
    "kda.head_dim": 128,
}
EXPERTS = {
    "expert_count": 8,
    "expert_used_count": 2,
    "expert_shared_count": 1,
    "expert_feed_forward_length": 512,
    "expert_shared_feed_forward_length": 512,
    "expert_gating_func": 2,
    "interleave_moe_layer_step": 2,
}
LATENT = {
    "attention.head_count_kv": 1,
    "attention.key_length": 576,
    "attention.value_length": 512,
    "attention.key_length_mla": 192,
    "attention.value_length_mla": 128,
    "attention.q_lora_rank": 512,
    "attention.kv_lora_rank": 512,
    "rope.dimension_count": 64,
}
HYBRID = {"attention.head_count_kv": [0, 0, 2, 0] * 2}
GEMMA4 = {
    "attention.sliding_window_pattern": [True, False, True, True, True, False, True, False],
    "attention.head_count_kv": [4, 1, 4, 4, 4, 1, 4, 1],
    "attention.key_length": 256,
    "attention.value_length": 256,
    "attention.key_length_swa": 128,
    "attention.value_length_swa": 128,
    "attention.shared_kv_layers": 2,
    "embedding_length_per_layer_input": 256,
}
# The families that people run, as their files describe them.
TODAY = {
    "gpt-oss": EXPERTS | {"attention.sliding_window": 128},
    "deepseek2": EXPERTS | LATENT,
    "glm4": {},
    "glm4moe": EXPERTS | {"nextn_predict_layers": 1},
    "phi3": {},
    "llama4": EXPERTS | {"attention.sliding_window": None},
    "qwen3next": EXPERTS,
    "qwen35": {},
    "qwen35moe": EXPERTS,
    "mistral3": {},
    "gemma4": GEMMA4,
}


def write_model(path, architecture, keys=(), precision="F16"):
    """`keys` change the common ones, and None leaves one out. It raises if llama.cpp refuses them."""
    values = {key: value for key, value in (COMMON | dict(keys)).items() if value is not None}

    def write(values, shapes):
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_tokenizer_model("no_vocab")
        for key, value in values.items():
            add = {int: writer.add_uint32, float: writer.add_float32, bool: writer.add_bool}
            add.get(type(value), writer.add_array)(f"{architecture}.{key}", value)
        kinds = {name: _kind(name, shape, precision) for name, shape in shapes.items()}
        write_tensors(writer, shapes, kinds)

    # It cannot make a layer that it would skip, so that is added afterwards.
    drafts = architecture == "glm4moe" and values.get("nextn_predict_layers")
    write(values | {"nextn_predict_layers": 0} if drafts else values, {})
    command = [sys.executable, "-S", "-c", ASK, _library(), path]  # a process of its own, since it may abort
    asked = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | {"GGML_NO_BACKTRACE": "1"}
    )
    assert asked.returncode == 0, asked.stderr[-300:]
    # It also makes every optional tensor, such as scales, which few published files have.
    shapes = {name: shape for name, shape in json.loads(asked.stdout).items() if not SCALES.search(name)}
    if drafts:
        width, stem = values["embedding_length"], f"blk.{LAYERS - 1}.nextn"
        shapes |= {f"{stem}.{x}norm.weight": [width] for x in "eh"} | {
            f"{stem}.eh_proj.weight": [width, 2 * width]
        }
    write(values, shapes)
    return path


def _kind(name, shape, precision):
    is_matrix = name.endswith(".weight") and len(shape) > 1 and shape[-1] % 256 == 0 and shape[-2] >= 128
    return gguf.GGMLQuantizationType[precision if is_matrix else "F32"]


def _library():
    return next(Path(shutil.which("llama-fit-params")).resolve().parents[1].glob("lib/libllama.so"))


ASK = """
import json, sys
from ctypes import *

class Opaque(Structure):
    _fields_ = [("words", c_uint64 * 32)]

class Tensor(Structure):
    _fields_ = [("type", c_int), ("buffer", c_void_p), ("sizes", c_int64 * 4)]

llama, shapes = CDLL(sys.argv[1]), {}
llama.gguf_init_from_file.restype = llama.llama_model_init_from_user.restype = c_void_p
llama.llama_model_default_params.restype, llama.ggml_get_name.restype = Opaque, c_char_p

@CFUNCTYPE(None, POINTER(Tensor), c_void_p)
def note(tensor, _):
    shapes[llama.ggml_get_name(tensor).decode()] = tensor[0].sizes[: llama.ggml_n_dims(tensor)][::-1]

header = c_void_p(llama.gguf_init_from_file(sys.argv[2].encode(), c_uint64(1), None))
assert llama.llama_model_init_from_user(header, note, None, llama.llama_model_default_params())
print(json.dumps(shapes))
"""
