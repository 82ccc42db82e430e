"""Each architecture's config.json, from a file's keys and from what llama.cpp assumes of it.

What the converter drops cannot be restored: Mistral 7B v0.1 and Qwen lose their windows, as they
do in llama.cpp.
"""

from typing import Any

from gguf import ExpertGatingFuncType

from triolet.model.checkpoint.gguf.rope import read_rope
from triolet.model.checkpoint.gguf.settings import Settings

Config = dict[str, Any]

MOST_EXPERTS = 2**12  # real models have up to about a thousand


def llama(settings: Settings) -> Config:
    config = _like_llama(settings)
    if settings.count("expert_count", 0, least=0):
        config |= _experts(settings, "num_local_experts")
        return _named("mixtral", "Mixtral", config) | {"sliding_window": None}
    settings.ignore("expert_used_count")
    return _named("llama", "Llama", config) | _biases(settings)


def mistral3(settings: Settings) -> Config:
    config = _like_llama(settings) | {"sliding_window": None}
    if not settings.has("attention.temperature_scale"):
        return _named("mistral", "Mistral", config)
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": settings.number("attention.temperature_scale", may_be_zero=True),
        "original_max_position_embeddings": settings.count("rope.scaling.original_context_length"),
    }
    return _named("ministral3", "Ministral3", config)


def smollm3(settings: Settings) -> Config:
    config = _like_llama(settings) | _biases(settings)
    layers = config["num_hidden_layers"]
    rotates = settings.each_layer("attention.rope_pattern", layers, _all_but_every(4, layers))
    return _named("smollm3", "SmolLM3", config) | {"no_rope_layers": list(map(int, rotates))}


def granite(settings: Settings) -> Config:
    config = _like_llama(settings) | _biases(settings)
    settings.require("rope.scaling.finetuned", True)  # here it says whether anything is rotated
    settings.require("expert_count", 0)
    settings.ignore("expert_used_count")
    return _named("granite", "Granite", config) | {
        "attention_multiplier": settings.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": settings.number("embedding_scale", 1),
        "residual_multiplier": settings.number("residual_scale", 1),
        "logits_scaling": settings.number("logit_scale"),
    }


def olmo2(settings: Settings) -> Config:
    return _named("olmo2", "Olmo2", _like_llama(settings))


def qwen2(settings: Settings) -> Config:
    return _named("qwen2", "Qwen2", _like_llama(settings))


def qwen3(settings: Settings) -> Config:
    return _named("qwen3", "Qwen3", _like_llama(settings)) | _attention_bias(settings)


def qwen2_moe(settings: Settings) -> Config:
    config = _with_qwen_experts(settings, _like_llama(settings), renormalise=False)
    return _named("qwen2_moe", "Qwen2Moe", config) | _shared_expert(settings)


def qwen3_moe(settings: Settings) -> Config:
    config = _with_qwen_experts(settings, _like_llama(settings), renormalise=True)
    settings.require("expert_shared_feed_forward_length", 0)
    return _named("qwen3_moe", "Qwen3Moe", config) | _attention_bias(settings)


def gemma2(settings: Settings) -> Config:
    config = _like_gemma(settings, period=2, window=4096, layers_of_27b=46)
    settings.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return _named("gemma2", "Gemma2", config) | {
        "attn_logit_softcapping": _soft_cap(settings, "attn", 50),
        "final_logit_softcapping": _soft_cap(settings, "final", 30),
    }


def gemma3(settings: Settings) -> Config:
    config = _like_gemma(settings, period=6, window=0, layers_of_27b=62)
    local = {"rope_type": "default", "rope_theta": settings.number("rope.freq_base_swa", 10000)}
    ropes = {"full_attention": config["rope_parameters"], "sliding_attention": local}
    return _named("gemma3_text", "Gemma3", config) | {
        "rope_parameters": ropes,
        "final_logit_softcapping": _soft_cap(settings, "final", 0),
    }


def phi3(settings: Settings) -> Config:
    config = _like_llama(settings, rotates_part=True)
    original = config["rope_parameters"].get("original_max_position_embeddings")
    return _named("phi3", "Phi3", config) | {
        "original_max_position_embeddings": original or config["max_position_embeddings"],
        "sliding_window": settings.count("attention.sliding_window", 0, least=0) or None,
    }


def glm4_moe(settings: Settings) -> Config:
    config = _like_llama(settings, rotates_part=True) | _grouped_experts(settings)
    has_norms = settings.stores("blk.0.attn_q_norm.weight")
    config |= _attention_bias(settings) | {"use_qk_norm": has_norms}
    return _named("glm4_moe", "Glm4Moe", config)


def layer_count(settings: Settings) -> int:
    """Without the layers for multi-token prediction, which come last and may be left out."""
    stated = settings.count("block_count")
    own = stated - settings.count("nextn_predict_layers", 0, least=0)
    shown = len({name.split(".")[1] for name in settings.header.tensors if name.startswith("blk.")})
    if not 0 < own <= shown <= stated:
        raise settings.refusal("block_count", f"the {shown} layers that the file has tensors for")
    return own


def _named(model_type: str, stem: str, config: Config) -> Config:
    return {"model_type": model_type, "architectures": [f"{stem}ForCausalLM"]} | config


def _sizes(settings: Settings) -> Config:
    hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    vocabulary, _ = settings.shape("token_embd.weight")
    settings.check_shape("token_embd.weight", vocabulary, hidden)
    settings.require("attention.causal", True)
    settings.ignore("vocab_size", "tensor_data_layout", "pooling_type")
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "num_hidden_layers": layer_count(settings),
        "num_attention_heads": heads,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not settings.stores("output.weight"),
    }


def _like_llama(settings: Settings, rotates_part: bool = False) -> Config:
    config = _sizes(settings)
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size = settings.count("attention.key_length", max(1, hidden // heads))
    settings.require("attention.value_length", size)
    settings.check_shape("blk.0.attn_output.weight", hidden, heads * size)
    return config | {
        "intermediate_size": settings.count("feed_forward_length"),
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": size,
        "rope_parameters": _rope(settings, size, rotates_part),
    }


def _rope(settings: Settings, head_size: int, rotates_part: bool) -> dict[str, Any]:
    width = settings.count("rope.dimension_count", head_size)
    if width > head_size or (width < head_size and not rotates_part):
        raise settings.refusal("rope.dimension_count", f"the size of a head, {head_size}")
    share = width / head_size
    if int(head_size * share) != width:  # the readers round down
        share = (width + 0.5) / head_size
    return read_rope(settings, width) | ({"partial_rotary_factor": share} if rotates_part else {})


def _attention_bias(settings: Settings) -> Config:
    return {"attention_bias": settings.stores("blk.0.attn_q.bias")}


def _biases(settings: Settings) -> Config:
    return _attention_bias(settings) | {"mlp_bias": settings.stores("blk.0.ffn_up.bias")}


def _all_but_every(period: int, layers: int) -> list[int]:
    return [(index + 1) % period != 0 for index in range(layers)]


def _layer_types(settings: Settings, period: int, layers: int) -> list[str]:
    key = "attention.sliding_window_pattern"
    if isinstance(settings.get(key), list):
        slides = settings.each_layer(key, layers)
    else:
        slides = _all_but_every(settings.count(key, period), layers)
    return ["sliding_attention" if each else "full_attention" for each in slides]


def _like_gemma(settings: Settings, period: int, window: int, layers_of_27b: int) -> Config:
    config = _like_llama(settings)
    layers, share = config["num_hidden_layers"], config["hidden_size"]
    share //= config["num_attention_heads"]
    window = settings.count("attention.sliding_window", window, least=0)
    kinds = _layer_types(settings, period, layers)
    return config | {
        "layer_types": kinds if window else ["full_attention"] * layers,
        "sliding_window": window or config["max_position_embeddings"],
        # No key holds this. llama.cpp, too, knows the one size that differs by its depth.
        "query_pre_attn_scalar": share if layers == layers_of_27b else config["head_dim"],
    }


def _soft_cap(settings: Settings, which: str, default: float) -> float | None:
    return settings.number(f"{which}_logit_softcapping", default, may_be_zero=True) or None


def _sparse_layers(settings: Settings) -> list[int]:
    layers = range(layer_count(settings))
    found = [index for index in layers if settings.stores(f"blk.{index}.ffn_down_exps.weight")]
    if not found:
        raise settings.refusal("expert_count", "0, since the file has no stacked experts")
    return found


def _experts(settings: Settings, count_as: str, size_as: str = "intermediate_size") -> Config:
    """Older files do not state the size, so it is taken from a tensor."""
    count, _, size = settings.shape(f"blk.{_sparse_layers(settings)[0]}.ffn_down_exps.weight", 3)
    if settings.count("expert_count") != count or count > MOST_EXPERTS:
        wanted = f"the {count} that are stored, and {MOST_EXPERTS} at most"
        raise settings.refusal("expert_count", wanted)
    settings.require("expert_feed_forward_length", size)
    chosen = settings.count("expert_used_count")
    return {count_as: count, size_as: size, "num_experts_per_tok": chosen}


def _with_qwen_experts(settings: Settings, config: Config, renormalise: bool) -> Config:
    dense = set(range(config["num_hidden_layers"])) - set(_sparse_layers(settings))
    experts = _experts(settings, "num_experts", "moe_intermediate_size")
    return config | experts | {"mlp_only_layers": sorted(dense), "norm_topk_prob": renormalise}


def _shared_expert(settings: Settings) -> Config:
    _, size = settings.shape(f"blk.{_sparse_layers(settings)[0]}.ffn_down_shexp.weight")
    settings.require("expert_shared_feed_forward_length", size)
    return {"shared_expert_intermediate_size": size}


def _grouped_experts(settings: Settings) -> Config:
    settings.require("expert_gating_func", ExpertGatingFuncType.SIGMOID.value)
    return _experts(settings, "n_routed_experts", "moe_intermediate_size") | {
        "n_shared_experts": settings.count("expert_shared_count", least=0),
        "first_k_dense_replace": settings.count("leading_dense_block_count", 0, least=0),
        "n_group": settings.count("expert_group_count", 1),
        "topk_group": settings.count("expert_group_used_count", 1),
        "routed_scaling_factor": settings.number("expert_weights_scale", 1),
        "norm_topk_prob": settings.flag("expert_weights_norm", False),
        "num_nextn_predict_layers": 0,
    }
