"""The parts of a config that several architectures store under the same keys."""

from typing import Any

from gguf import ExpertGatingFuncType

from triolet.model.checkpoint.gguf.rope import read_rope, share_of
from triolet.model.checkpoint.gguf.settings import Settings

Config = dict[str, Any]

MOST_EXPERTS = 2**12  # real models have up to about a thousand


def named(model_type: str, stem: str, config: Config) -> Config:
    return {"model_type": model_type, "architectures": [f"{stem}ForCausalLM"]} | config


def like_llama(settings: Settings, rotates_part: bool = False) -> Config:
    config = read_sizes(settings) | {"intermediate_size": settings.count("feed_forward_length")}
    return config | read_heads(settings, config, rotates_part)


def read_sizes(settings: Settings) -> Config:
    hidden, heads = settings.count("embedding_length"), settings.count("attention.head_count")
    vocabulary, _ = settings.shape("token_embd.weight")
    settings.check_shape("token_embd.weight", vocabulary, hidden)
    settings.require("attention.causal", True)
    settings.ignore("vocab_size", "tensor_data_layout")
    return {
        "vocab_size": vocabulary,
        "hidden_size": hidden,
        "num_hidden_layers": read_layer_count(settings),
        "num_attention_heads": heads,
        "max_position_embeddings": settings.count("context_length"),
        "rms_norm_eps": settings.number("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": not settings.stores("output.weight"),
    }


def read_heads(settings: Settings, config: Config, rotates_part: bool, layer: int = 0) -> Config:
    """`layer` is one that has attention."""
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    size = settings.count("attention.key_length", max(1, hidden // heads))
    settings.require("attention.value_length", size)
    settings.check_shape(f"blk.{layer}.attn_output.weight", hidden, heads * size)
    return {
        "num_key_value_heads": settings.count("attention.head_count_kv", heads),
        "head_dim": size,
        "rope_parameters": _rope(settings, size, rotates_part),
    }


def read_attention_bias(settings: Settings, layer: int = 0) -> Config:
    return {"attention_bias": settings.stores(f"blk.{layer}.attn_q.bias")}


def read_biases(settings: Settings) -> Config:
    return read_attention_bias(settings) | {"mlp_bias": settings.stores("blk.0.ffn_up.bias")}


def all_but_every(period: int, layers: int) -> list[int]:
    return [(index + 1) % period != 0 for index in range(layers)]


def read_layer_types(settings: Settings, period: int, layers: int) -> list[str]:
    key = "attention.sliding_window_pattern"
    if isinstance(settings.get(key), list):
        slides = settings.each_layer(key, layers)
    else:
        slides = all_but_every(settings.count(key, period), layers)
    return ["sliding_attention" if each else "full_attention" for each in slides]


def read_soft_cap(settings: Settings, which: str, default: float) -> float | None:
    return settings.number(f"{which}_logit_softcapping", default, may_be_zero=True) or None


def read_experts(settings: Settings, count_as: str, size_as: str = "intermediate_size") -> Config:
    """Older files do not state the size, so it is taken from a tensor."""
    count, _, size = settings.shape(f"{_last_layer(settings)}.ffn_down_exps.weight", 3)
    if settings.count("expert_count") != count or count > MOST_EXPERTS:
        wanted = f"the {count} that are stored, and {MOST_EXPERTS} at most"
        raise settings.refusal("expert_count", wanted)
    settings.require("expert_feed_forward_length", size)
    chosen = settings.count("expert_used_count")
    return {count_as: count, size_as: size, "num_experts_per_tok": chosen}


def read_shared_expert(settings: Settings) -> Config:
    _, size = settings.shape(f"{_last_layer(settings)}.ffn_down_shexp.weight")
    settings.require("expert_shared_feed_forward_length", size)
    return {"shared_expert_intermediate_size": size}


def read_grouped_experts(settings: Settings, groups: int = 1, chosen_groups: int = 1) -> Config:
    """The arguments apply where the file does not say."""
    settings.require("expert_gating_func", ExpertGatingFuncType.SIGMOID.value)
    return read_experts(settings, "n_routed_experts", "moe_intermediate_size") | {
        "n_shared_experts": settings.count("expert_shared_count", least=0),
        "first_k_dense_replace": settings.count("leading_dense_block_count", 0, least=0),
        "n_group": settings.count("expert_group_count", groups),
        "topk_group": settings.count("expert_group_used_count", chosen_groups),
        "routed_scaling_factor": settings.number("expert_weights_scale", 1),
        "norm_topk_prob": settings.flag("expert_weights_norm", False),
        "num_nextn_predict_layers": 0,
    }


def read_layer_count(settings: Settings) -> int:
    """Without the layers for multi-token prediction, which come last and may be left out."""
    stated = settings.count("block_count")
    own = stated - settings.count("nextn_predict_layers", 0, least=0)
    shown = len({name.split(".")[1] for name in settings.header.tensors if name.startswith("blk.")})
    if not 0 < own <= shown <= stated:
        raise settings.refusal("block_count", f"the {shown} layers that the file has tensors for")
    return own


def _rope(settings: Settings, head_size: int, rotates_part: bool) -> dict[str, Any]:
    width = settings.count("rope.dimension_count", head_size)
    if width > head_size or (width < head_size and not rotates_part):
        raise settings.refusal("rope.dimension_count", f"the size of a head, {head_size}")
    share = share_of(width, head_size)
    return read_rope(settings, width) | ({"partial_rotary_factor": share} if rotates_part else {})


def _last_layer(settings: Settings) -> str:
    """If any layer has experts, this one does."""
    return f"blk.{read_layer_count(settings) - 1}"
