"""Small configs of each family, as transformers' classes take them."""

import json

SMALL = {"num_hidden_layers": 6, "hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
SMALL |= {"intermediate_size": 96, "vocab_size": 300}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
VISION = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 32, "patch_size": 8, "vision_use_head": False}
CONFIGS = {
    "llama": SMALL | {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True},
    "mistral": SMALL | {"sliding_window": 8, "head_dim": 32},
    "mixtral": SMALL,
    "qwen2": SMALL | {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 4},
    "qwen2_moe": SMALL | EXPERTS | {"shared_expert_intermediate_size": 80, "mlp_only_layers": [1]},
    "qwen3": SMALL | {"sliding_window": 8},
    "qwen3_moe": SMALL | EXPERTS | {"decoder_sparse_step": 2},
    "gemma": SMALL,
    "gemma2": SMALL | {"sliding_window": 8},
    "gemma3_text": SMALL | {"sliding_window": 8},
    "gemma3": {
        "text_config": SMALL | {"sliding_window": 8},
        "vision_config": VISION,
        "mm_tokens_per_image": 4,
    },
    "gpt2": {"n_layer": 6, "n_embd": 64, "n_head": 4, "vocab_size": 300},
}
TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32, "n_group": 1}
ROUTED |= {"topk_group": 1, "first_k_dense_replace": 1}
LINEAR = {"head_dim": 16, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
LINEAR |= {"linear_num_key_heads": 2, "linear_num_value_heads": 4}
LATENT = {"num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 16, "qk_rope_head_dim": 8}
LATENT |= {"qk_nope_head_dim": 8, "v_head_dim": 8}
# These are counted from transformers' own modules.
OTHERS = {
    "gpt_oss": SMALL
    | {"head_dim": 16, "sliding_window": 8, "num_local_experts": 4, "num_experts_per_tok": 2},
    "deepseek_v3": SMALL | ROUTED | LATENT,
    "glm4_moe": SMALL | ROUTED,
    "phi3": SMALL | TOKENS,
    "llama4_text": SMALL
    | {"head_dim": 16, "attention_chunk_size": 8, "num_local_experts": 4, "intermediate_size_mlp": 96},
    "qwen3_next": SMALL | EXPERTS | LINEAR | {"shared_expert_intermediate_size": 32},
    "qwen3_5_text": SMALL | LINEAR,
    "mistral3": {
        "text_config": SMALL | {"model_type": "mistral"},
        "vision_config": VISION | {"model_type": "pixtral"},
    },
    "gemma4_text": SMALL
    | {"head_dim": 16, "global_head_dim": 32, "sliding_window": 8, "num_kv_shared_layers": 2}
    | {"layer_types": ["sliding_attention", "full_attention"] * 3}
    | {"vocab_size_per_layer_input": 300, "hidden_size_per_layer_input": 8},
}


def write_config(folder, family, **changes):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(
        json.dumps({"model_type": family, **(CONFIGS | OTHERS)[family], **changes})
    )
    return folder


def build(folder):
    """The model that transformers makes of the same file."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(folder)
    loader = AutoModelForImageTextToText if config.model_type == "mistral3" else AutoModelForCausalLM
    return loader.from_config(config).eval()
