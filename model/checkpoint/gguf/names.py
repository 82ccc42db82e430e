"""transformers' name for each of llama.cpp's tensors in a layer. `{}` is an expert's index.

The gguf package's map goes the other way, and from many names to one, so it cannot be inverted.
"""

MODEL = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}

LLAMA = {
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
PHI3 = LLAMA | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}

_PARTS = ("gate", "up", "down")
_HEAD_NORMS = {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_OUT_NORMS = {
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_EXPERTS = {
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
