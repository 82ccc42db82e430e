"""A tiny config for each family, with every setting that changes its result turned on."""

import json

from tests.support.checkpoints import TINY, save_tiny


def rope(kind, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **parameters}}


ODD = {"vocab_size": 331, "head_dim": 24, "intermediate_size": 88}
ORIGINAL = {"original_max_position_embeddings": 32}
SLIDING = {"use_sliding_window": True, "sliding_window": 20, "max_window_layers": 1}
GEMMA = {
    "head_dim": 24,
    "sliding_window": 20,
    "layer_types": ["sliding_attention", "full_attention"],
    "query_pre_attn_scalar": 13,
    "final_logit_softcapping": 3.0,
    "attn_logit_softcapping": 2.0,
}
GEMMA_ROPES = {
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    "full_attention": {"rope_type": "linear", "rope_theta": 9000.0, "factor": 8.0},
}
LONG_ROPE = rope(
    "longrope",
    partial_rotary_factor=0.75,
    short_factor=[1.0, 1.1, 1.2, 1.3, 1.4, 1.5],
    long_factor=[2.0, 3.0, 4.0, 5.0, 6.0, 7.0],
)
LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **ORIGINAL)
SHARED_EXPERT = {
    "num_experts": 6,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 48,
}
HYBRID = rope(
    "default", partial_rotary_factor=0.25, mrope_interleaved=True, mrope_section=[2, 1, 1]
) | {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 32,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 24,
    "attn_output_gate": True,
    "mamba_ssm_dtype": "float32",
}
GROUPED_EXPERTS = {
    "first_k_dense_replace": 1,
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "num_experts_per_tok": 3,
    "n_shared_experts": 2,
    "moe_intermediate_size": 32,
    "routed_scaling_factor": 2.5,
    "num_nextn_predict_layers": 1,
}
DEEPSEEK = GROUPED_EXPERTS | {
    **rope("yarn", factor=64.0, mscale=0.8, mscale_all_dim=1.0, **ORIGINAL),
    "num_key_value_heads": 4,
    "q_lora_rank": 48,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 16,
    "v_head_dim": 20,
    "attention_bias": True,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
}
GEMMA4 = {
    "layer_types": ["sliding_attention", "full_attention"],
    "sliding_window": 20,
    "head_dim": 16,
    "global_head_dim": 32,
    "final_logit_softcapping": 3.0,
    "use_bidirectional_attention": "vision",
}
MINISTRAL = rope(
    "yarn", factor=64.0, mscale=1.0, mscale_all_dim=1.0, llama_4_scaling_beta=0.4, **ORIGINAL
) | {"head_dim": 24}

FAMILIES = {
    "llama2": ("llama", {"num_key_value_heads": 4, "dtype": "float16", "shard_size": "60KB"}),
    "llama3": ("llama", ODD | LLAMA3 | {"attention_bias": True, "mlp_bias": True}),
    "qwen2": ("qwen2", SLIDING | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", ODD | rope("yarn", factor=64.0, **ORIGINAL) | {"attention_bias": True}),
    "mistral": ("mistral", {"sliding_window": 20, "dtype": "float32"}),
    "gemma2": ("gemma2", GEMMA),
    "gemma3": ("gemma3_text", GEMMA | {"rope_parameters": GEMMA_ROPES}),
    "phi3": ("phi3", LONG_ROPE | {"original_max_position_embeddings": 128, "sliding_window": 20}),
    "mixtral": ("mixtral", {"num_local_experts": 4, "sliding_window": 20}),
    "qwen3_moe": (
        "qwen3_moe",
        {
            "num_experts": 6,
            "num_experts_per_tok": 3,
            "moe_intermediate_size": 32,
            "mlp_only_layers": [0],
        },
    ),
    "gpt2": ("gpt2", {"scale_attn_by_inverse_layer_idx": True, "vocab_size": 331, "n_inner": 80}),
    "qwen2_moe": (
        "qwen2_moe",
        SHARED_EXPERT | SLIDING | {"decoder_sparse_step": 2, "norm_topk_prob": False},
    ),
    "qwen3_5": ("qwen3_5_text", HYBRID | {"attention_bias": True, "tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe_text", HYBRID | SHARED_EXPERT),
    "qwen3_next": (
        "qwen3_next",
        HYBRID
        | SHARED_EXPERT
        | rope("default", partial_rotary_factor=0.5)
        | {"mlp_only_layers": [1]},
    ),
    "gpt_oss": (
        "gpt_oss",
        rope("yarn", factor=64.0, truncate=False, **ORIGINAL)
        | {"head_dim": 16, "sliding_window": 20, "intermediate_size": 64}
        | {"num_local_experts": 5, "num_experts_per_tok": 2},
    ),
    "deepseek_v3": ("deepseek_v3", DEEPSEEK),
    "gemma4": (
        "gemma4_text",
        GEMMA4
        | {"num_hidden_layers": 4, "layer_types": GEMMA4["layer_types"] * 2}
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True}
        | {"hidden_size_per_layer_input": 24, "vocab_size_per_layer_input": TINY["vocab_size"]},
    ),
    "gemma4_moe": (
        "gemma4_text",
        GEMMA4
        | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
        | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2}
        | {"moe_intermediate_size": 32, "hidden_size_per_layer_input": 0},
    ),
    "glm4_moe": (
        "glm4_moe",
        GROUPED_EXPERTS
        | {"n_group": 1, "topk_group": 1, "head_dim": 24, "partial_rotary_factor": 0.5}
        | {"attention_bias": True, "use_qk_norm": True},
    ),
    "smollm3": ("smollm3", SLIDING | {"no_rope_layers": [1, 0], "mlp_bias": True}),
    "ministral3": ("ministral3", MINISTRAL),
}


def save_family(folder, name, **changed):
    model_type, config = FAMILIES[name]
    return save_tiny(folder, model_type, **config | changed)


_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
_VISION |= {"num_attention_heads": 2, "patch_size": 4}
_QWEN_VISION = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2}
_QWEN_VISION |= {"out_hidden_size": 64, "patch_size": 4, "deepstack_visual_indexes": [0]}
_QWEN_VL = rope("default", mrope_interleaved=True, mrope_section=[4, 2, 2]) | {"head_dim": 16}
_MISTRAL_VISION = _VISION | {"model_type": "pixtral", "head_dim": 8}

WRAPPERS = {  # the model's type, its text config, its vision config, and its own settings
    "gemma3": (
        "gemma3",
        FAMILIES["gemma3"][1],
        _VISION | {"image_size": 16},
        {"mm_tokens_per_image": 4},
    ),
    "gemma4": (
        "gemma4",
        FAMILIES["gemma4"][1] | {"pad_token_id": 0},
        _VISION | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        # The test prompts hold these, and a mark with no image is read as padding.
        {"image_token_id": 194, "audio_token_id": 66, "video_token_id": 130},
    ),
    "qwen3_vl": ("qwen3_vl", _QWEN_VL, _QWEN_VISION, {"tie_word_embeddings": True}),
    "qwen3_vl_moe": ("qwen3_vl_moe", _QWEN_VL | FAMILIES["qwen3_moe"][1], _QWEN_VISION, {}),
    "qwen3_5": ("qwen3_5", FAMILIES["qwen3_5"][1], _QWEN_VISION, {"tie_word_embeddings": True}),
    "qwen3_5_moe": ("qwen3_5_moe", FAMILIES["qwen3_5_moe"][1], _QWEN_VISION, {}),
    "mistral_small": (
        "mistral3",
        {"model_type": "mistral", "sliding_window": None},
        _MISTRAL_VISION,
        {"tie_word_embeddings": False},
    ),
    "ministral3": ("mistral3", MINISTRAL | {"model_type": "ministral3"}, _MISTRAL_VISION, {}),
    "kimi_k25": (
        "kimi_k25",
        DEEPSEEK | {"model_type": "kimi_k2"},
        _VISION | {"pos_emb_height": 2, "pos_emb_width": 2},
        {"projection_hidden_size": 16, "tie_word_embeddings": False},
    ),
}


def save_wrapper(folder, name):
    model_type, text, vision, own = WRAPPERS[name]
    return save_tiny(folder, model_type, text_config=TINY | text, vision_config=vision, **own)


def edit_config(folder, *removed, **changed):
    path = folder / "config.json"
    config = json.loads(path.read_text()) | changed
    path.write_text(json.dumps({key: config[key] for key in config if key not in removed}))


def edit_tensors(folder, edit):
    from safetensors.torch import load_file, save_file

    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    edit(tensors)
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
