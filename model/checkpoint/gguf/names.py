"""transformers' name for each of llama.cpp's tensors in a layer. `{}` is an expert's index.

The gguf package's map goes the other way, and from many names to one, so it cannot be inverted.
"""

# Where a tensor has two names, it stacks both; where it has none, an edit reads it.
Names = dict[str, str | tuple[str, ...]]

MODEL: Names = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}

LLAMA: Names = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}
MIXTRAL = LLAMA | {
    "ffn_gate_inp": "block_sparse_moe.gate",
    "ffn_gate_exps": "block_sparse_moe.experts.{}.w1",
    "ffn_down_exps": "block_sparse_moe.experts.{}.w2",
    "ffn_up_exps": "block_sparse_moe.experts.{}.w3",
}
PHI3: Names = {
    **{part: LLAMA[part] for part in ("attn_norm", "attn_output", "ffn_norm", "ffn_down")},
    "attn_qkv": "self_attn.qkv_proj",
    "ffn_up": "mlp.gate_up_proj",
}

_PARTS = ("gate", "up", "down")
_HEAD_NORMS: Names = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_OUT_NORMS: Names = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERTS: Names = {
    "ffn_gate_up_exps": ("mlp.experts.{}.gate_proj", "mlp.experts.{}.up_proj"),
    "ffn_gate_inp": "mlp.gate",
    **{f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in _PARTS},
}
_QWEN_EXPERTS = _EXPERTS | {
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    **{f"ffn_{part}_shexp": f"mlp.shared_expert.{part}_proj" for part in _PARTS},
}
_GROUPED_EXPERTS = _EXPERTS | {
    "exp_probs_b.bias": "mlp.gate.e_score_correction_bias",
    **{f"ffn_{part}_shexp": f"mlp.shared_experts.{part}_proj" for part in _PARTS},
}

QWEN2_MOE = LLAMA | _QWEN_EXPERTS
QWEN3 = LLAMA | _HEAD_NORMS
QWEN3_MOE = QWEN3 | _EXPERTS
GEMMA2 = LLAMA | _OUT_NORMS | {"ffn_norm": "pre_feedforward_layernorm"}
GEMMA3 = GEMMA2 | _HEAD_NORMS
OLMO2 = QWEN3 | _OUT_NORMS
GLM4_MOE = QWEN3 | _GROUPED_EXPERTS | {"post_attention_norm": "post_attention_layernorm"}
QWEN3_5: Names = QWEN3 | {
    "post_attention_norm": "post_attention_layernorm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "attn_qkv_gate": ("linear_attn.in_proj_qkv", "linear_attn.in_proj_z"),
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta_alpha": ("linear_attn.in_proj_b", "linear_attn.in_proj_a"),
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
QWEN3_5_MOE: Names = QWEN3_5 | _QWEN_EXPERTS
QWEN3_NEXT: Names = QWEN3_5_MOE | {"ssm_ba": QWEN3_5["ssm_beta_alpha"]}
DEEPSEEK2: Names = (
    LLAMA
    | _GROUPED_EXPERTS
    | {
        "attn_q_a": "self_attn.q_a_proj",
        "attn_q_a_norm": "self_attn.q_a_layernorm",
        "attn_q_b": "self_attn.q_b_proj",
        "attn_kv_a_mqa": "self_attn.kv_a_proj_with_mqa",
        "attn_kv_a_norm": "self_attn.kv_a_layernorm",
        "attn_kv_b": "self_attn.kv_b_proj",
        "attn_k_b": "self_attn.kv_b_proj",
        "attn_v_b.weight": (),
    }
)
GEMMA4: Names = GEMMA3 | {
    "layer_output_scale.weight": "layer_scalar",
    "inp_gate": "per_layer_input_gate",
    "proj": "per_layer_projection",
    "post_norm": "post_per_layer_input_norm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    "post_ffw_norm_1": "post_feedforward_layernorm_1",
    "post_ffw_norm_2": "post_feedforward_layernorm_2",
    "ffn_gate_inp": "router.proj",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "ffn_gate_up_exps": ("experts.{}.gate_proj", "experts.{}.up_proj"),
    **{f"ffn_{part}_exps": f"experts.{{}}.{part}_proj" for part in _PARTS},
}
GEMMA4_MODEL = MODEL | {
    "per_layer_token_embd": "model.embed_tokens_per_layer",
    "per_layer_model_proj": "model.per_layer_model_projection",
    "per_layer_proj_norm": "model.per_layer_projection_norm",
}
QWEN3_MODEL = MODEL | {"cls.output.weight": "score.weight"}
GPT_OSS: Names = (
    LLAMA
    | {f"ffn_{part}_exps": f"mlp.experts.{{}}.{part}_proj" for part in _PARTS}
    | {
        "post_attention_norm": "post_attention_layernorm",
        "attn_sinks.weight": "self_attn.sinks",
        "ffn_gate_inp": "mlp.router",
    }
)
GPT2: Names = {
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
GPT2_MODEL: Names = {
    "token_embd": "wte",
    "position_embd": "wpe",
    "output_norm": "ln_f",
    "output": "lm_head",
}

# The families name their classifiers differently, and pipelines.py asks for all as ModernBERT's.
_CLASSIFIER: Names = {"cls": "head.dense", "cls.output": "classifier"}
BERT: Names = {
    "attn_q": "attention.self.query",
    "attn_k": "attention.self.key",
    "attn_v": "attention.self.value",
    "attn_output": "attention.output.dense",
    "attn_output_norm": "attention.output.LayerNorm",
    "ffn_up": "intermediate.dense",
    "ffn_down": "output.dense",
    "layer_output_norm": "output.LayerNorm",
}
BERT_MODEL = _CLASSIFIER | {
    "token_embd": "embeddings.word_embeddings",
    "position_embd": "embeddings.position_embeddings",
    "token_types": "embeddings.token_type_embeddings",
    "token_embd_norm": "embeddings.LayerNorm",
}
MODERN_BERT: Names = {
    "attn_norm": "attn_norm",
    "attn_qkv": "attn.Wqkv",
    "attn_output": "attn.Wo",
    "ffn_norm": "mlp_norm",
    "ffn_up": "mlp.Wi",
    "ffn_down": "mlp.Wo",
}
MODERN_BERT_MODEL = _CLASSIFIER | {
    "token_embd": "embeddings.tok_embeddings",
    "token_embd_norm": "embeddings.norm",
    "output_norm": "final_norm",
    "cls.norm": "head.norm",
}
