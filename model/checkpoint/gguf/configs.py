"""Each architecture's config.json, from a file's keys and from what llama.cpp assumes of it.

What the converter drops cannot be restored: Mistral 7B v0.1 and Qwen lose their windows, as they
do in llama.cpp.
"""

from triolet.model.checkpoint.gguf.common import (
    Config,
    all_but_every,
    like_llama,
    named,
    read_attention_bias,
    read_biases,
    read_experts,
    read_grouped_experts,
    read_heads,
    read_layer_count,
    read_layer_types,
    read_shared_expert,
    read_sizes,
    read_soft_cap,
)
from triolet.model.checkpoint.gguf.rope import read_local_rope, read_proportional_rope, read_rope
from triolet.model.checkpoint.gguf.settings import Settings
from triolet.model.errors import LoadError

# Older files do not state their groups of experts: how many there are, and how many are chosen.
# These models are known by their numbers of experts and of tokens.
_GROUPS_OF = {
    (256, 129280): (8, 4),  # DeepSeek-V3 and R1
    (384, 163840): (1, 1),  # Kimi K2
}


def llama(settings: Settings) -> Config:
    config = like_llama(settings)
    if settings.count("expert_count", 0, least=0):
        config |= read_experts(settings, "num_local_experts")
        return named("mixtral", "Mixtral", config) | {"sliding_window": None}
    settings.ignore("expert_used_count")
    return named("llama", "Llama", config) | read_biases(settings)


def mistral3(settings: Settings) -> Config:
    config: Config = like_llama(settings) | {"sliding_window": None}
    if not settings.has("attention.temperature_scale"):
        return named("mistral", "Mistral", config)
    config["rope_parameters"] |= {
        "llama_4_scaling_beta": settings.number("attention.temperature_scale", may_be_zero=True),
        "original_max_position_embeddings": settings.count("rope.scaling.original_context_length"),
    }
    return named("ministral3", "Ministral3", config)


def smollm3(settings: Settings) -> Config:
    config = like_llama(settings) | read_biases(settings)
    layers = config["num_hidden_layers"]
    rotates = settings.each_layer("attention.rope_pattern", layers, all_but_every(4, layers))
    return named("smollm3", "SmolLM3", config) | {"no_rope_layers": list(map(int, rotates))}


def granite(settings: Settings) -> Config:
    config = like_llama(settings) | read_biases(settings)
    settings.require("rope.scaling.finetuned", True)  # here it says whether anything is rotated
    settings.require("expert_count", 0)
    # Dense Granite 4 has its hybrid siblings' keys, and none of their tensors.
    unused = "conv_kernel", "state_size", "group_count", "inner_size", "time_step_rank"
    settings.ignore("expert_used_count", "expert_shared_feed_forward_length")
    settings.ignore(*(f"ssm.{key}" for key in unused))
    return named("granite", "Granite", config) | {
        "attention_multiplier": settings.number("attention.scale", config["head_dim"] ** -0.5),
        "embedding_multiplier": settings.number("embedding_scale", 1),
        "residual_multiplier": settings.number("residual_scale", 1),
        "logits_scaling": settings.number("logit_scale"),
    }


def olmo2(settings: Settings) -> Config:
    return named("olmo2", "Olmo2", like_llama(settings))


def qwen2(settings: Settings) -> Config:
    return named("qwen2", "Qwen2", like_llama(settings))


def qwen3(settings: Settings) -> Config:
    return named("qwen3", "Qwen3", like_llama(settings)) | read_attention_bias(settings)


def qwen2_moe(settings: Settings) -> Config:
    config = like_llama(settings) | _qwen_experts(settings) | {"norm_topk_prob": False}
    return named("qwen2_moe", "Qwen2Moe", config) | read_shared_expert(settings)


def qwen3_moe(settings: Settings) -> Config:
    config = like_llama(settings) | _qwen_experts(settings) | {"norm_topk_prob": True}
    settings.require("expert_shared_feed_forward_length", 0)
    return named("qwen3_moe", "Qwen3Moe", config) | read_attention_bias(settings)


def qwen3_vl(settings: Settings) -> Config:
    """Only the text part is in the file, and in text M-RoPE is plain RoPE."""
    settings.ignore("n_deepstack_layers", "rope.dimension_sections")
    return qwen3(settings)


def qwen3_vl_moe(settings: Settings) -> Config:
    settings.ignore("n_deepstack_layers", "rope.dimension_sections")
    return qwen3_moe(settings)


def gpt2(settings: Settings) -> Config:
    hidden = settings.count("embedding_length")
    vocabulary, _ = settings.shape("token_embd.weight")
    settings.check_shape("token_embd.weight", vocabulary, hidden)
    settings.ignore("feed_forward_length")  # the converter writes 4 * n_embd, whatever it is
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "vocab_size": vocabulary,
        "n_embd": hidden,
        "n_inner": settings.shape("blk.0.ffn_up.weight")[0],
        "n_layer": read_layer_count(settings),
        "n_head": settings.count("attention.head_count"),
        "n_positions": settings.count("context_length"),
        "layer_norm_epsilon": settings.number("attention.layer_norm_epsilon"),
        "tie_word_embeddings": not settings.stores("output.weight"),
    }


def gpt_oss(settings: Settings) -> Config:
    config = like_llama(settings) | read_experts(settings, "num_local_experts")
    rope = config["rope_parameters"]
    settings.require("rope.freq_base_swa", rope["rope_theta"])
    if "truncate" in rope:  # the released models do not, and their files are older than this key
        rope["truncate"] = settings.flag("rope.scaling.yarn_truncate", False)
    return named("gpt_oss", "GptOss", config | read_attention_bias(settings)) | {
        "layer_types": read_layer_types(settings, 2, config["num_hidden_layers"]),
        "sliding_window": settings.count("attention.sliding_window"),
    }


def gemma2(settings: Settings) -> Config:
    config = _like_gemma(settings, period=2, window=4096, layers_of_27b=46)
    settings.require("rope.freq_base_swa", config["rope_parameters"]["rope_theta"])
    return named("gemma2", "Gemma2", config) | {
        "attn_logit_softcapping": read_soft_cap(settings, "attn", 50),
        "final_logit_softcapping": read_soft_cap(settings, "final", 30),
    }


def gemma3(settings: Settings) -> Config:
    config = _like_gemma(settings, period=6, window=0, layers_of_27b=62)
    ropes = {
        "full_attention": config["rope_parameters"],
        "sliding_attention": read_local_rope(settings),
    }
    return named("gemma3_text", "Gemma3", config) | {
        "rope_parameters": ropes,
        "final_logit_softcapping": read_soft_cap(settings, "final", 0),
    }


def phi3(settings: Settings) -> Config:
    config = like_llama(settings, rotates_part=True)
    original = config["rope_parameters"].get("original_max_position_embeddings")
    return named("phi3", "Phi3", config) | {
        "original_max_position_embeddings": original or config["max_position_embeddings"],
        "sliding_window": settings.count("attention.sliding_window", 0, least=0) or None,
    }


def glm4_moe(settings: Settings) -> Config:
    config = like_llama(settings, rotates_part=True) | read_grouped_experts(settings)
    has_norms = settings.stores("blk.0.attn_q_norm.weight")
    config |= read_attention_bias(settings) | {"use_qk_norm": has_norms}
    return named("glm4_moe", "Glm4Moe", config)


def qwen3_5(settings: Settings) -> Config:
    config = _with_delta_nets(settings) | {
        "intermediate_size": settings.count("feed_forward_length")
    }
    return named("qwen3_5_text", "Qwen3_5", config)


def qwen3_5_moe(settings: Settings) -> Config:
    """Qwen3-Next too, which differs only in a fusing of projections that the converter undid."""
    settings.ignore("feed_forward_length")
    config = _with_delta_nets(settings) | _qwen_experts(settings) | read_shared_expert(settings)
    return named("qwen3_5_moe_text", "Qwen3_5Moe", config)


def gemma4(settings: Settings) -> Config:
    config = read_sizes(settings)
    layers, heads = config["num_hidden_layers"], config["num_attention_heads"]
    kinds = read_layer_types(settings, 6, layers)
    if kinds[-1] != "full_attention" or "sliding_attention" not in kinds:
        raise settings.refusal("attention.sliding_window_pattern", "of both kinds, and end in full")
    sliding, full = kinds.index("sliding_attention"), kinds.index("full_attention")
    sizes = {}
    for ending, index in (("_swa", sliding), ("", full)):
        sizes[index] = size = settings.count(f"attention.key_length{ending}")
        settings.require(f"attention.value_length{ending}", size)
        settings.require(f"rope.dimension_count{ending}", size)
        settings.check_shape(f"blk.{index}.attn_output.weight", config["hidden_size"], heads * size)
    kv_heads = settings.each_layer("attention.head_count_kv", layers)
    if len(set(zip(kinds, kv_heads, strict=True))) > 2:
        raise settings.refusal("attention.head_count_kv", "the same in all layers of a kind")
    inner = settings.each_layer("feed_forward_length", layers)
    shared = settings.count("attention.shared_kv_layers", 0, least=0)
    is_wide = len(set(inner)) > 1
    if is_wide and inner != [inner[0] * (1 + (at >= layers - shared)) for at in range(layers)]:
        raise settings.refusal("feed_forward_length", "double only in layers that share keys")
    if settings.count("expert_count", 0, least=0):
        config |= read_experts(settings, "num_experts", "moe_intermediate_size")
        config |= {"enable_moe_block": True, "top_k_experts": config.pop("num_experts_per_tok")}
    settings.ignore("expert_used_count", "expert_feed_forward_length")
    own = {"head_dim": sizes[full], "num_key_value_heads": kv_heads[full]}
    return named("gemma4_text", "Gemma4", config) | {
        "layer_types": kinds,
        "sliding_window": settings.count("attention.sliding_window"),
        "head_dim": sizes[sliding],
        "num_key_value_heads": kv_heads[sliding],
        "per_layer_config": {
            str(at): dict(own) for at, kind in enumerate(kinds) if kind == "full_attention"
        },
        "attention_k_eq_v": not settings.stores(f"blk.{full}.attn_v.weight"),
        "intermediate_size": inner[0],
        "use_double_wide_mlp": is_wide,
        "num_kv_shared_layers": shared,
        "hidden_size_per_layer_input": settings.count(
            "embedding_length_per_layer_input", 0, least=0
        ),
        "vocab_size_per_layer_input": config["vocab_size"],
        "final_logit_softcapping": read_soft_cap(settings, "final", 0),
        "rope_parameters": {
            "full_attention": read_proportional_rope(settings, sizes[full]),
            "sliding_attention": read_local_rope(settings),
        },
    }


def deepseek2(settings: Settings) -> Config:
    """DeepSeek-V3 and its like. V2, which scores by softmax, is refused."""
    # Without these, llama.cpp takes softmax and no groups, whatever the model was trained with.
    settings.count("expert_gating_func")
    config = read_sizes(settings)
    if not (groups := _GROUPS_OF.get((settings.count("expert_count"), config["vocab_size"]))):
        settings.count("expert_group_count")
    config |= read_grouped_experts(settings, *groups or ())
    heads, rotated = config["num_attention_heads"], settings.count("rope.dimension_count")
    # Newer files give the cache's sizes under the plain keys, and the heads' under these.
    ending = "_mla" if settings.has("attention.key_length_mla") else ""
    size = settings.count(f"attention.key_length{ending}", least=rotated + 1)
    settings.ignore("attention.key_length", "attention.value_length", "attention.head_count_kv")
    query_rank = settings.count("attention.q_lora_rank", 0, least=0)
    queries = f"blk.0.attn_q{'_b' if query_rank else ''}.weight"
    settings.check_shape(queries, heads * size, query_rank or config["hidden_size"])
    rope = read_rope(settings, rotated)
    if "mscale_all_dim" in rope:  # only here is a tenth of it stored
        rope["mscale"] = rope["mscale_all_dim"] = round(10 * rope["mscale_all_dim"], 6)
    return named("deepseek_v3", "DeepseekV3", config) | {
        "intermediate_size": settings.count("feed_forward_length"),
        "num_key_value_heads": heads,
        "q_lora_rank": query_rank or None,
        "kv_lora_rank": settings.count("attention.kv_lora_rank"),
        "qk_nope_head_dim": size - rotated,
        "qk_rope_head_dim": rotated,
        "v_head_dim": settings.count(f"attention.value_length{ending}"),
        "rope_interleave": True,
        "rope_parameters": rope,
    }


def _like_gemma(settings: Settings, period: int, window: int, layers_of_27b: int) -> Config:
    config = like_llama(settings)
    layers = config["num_hidden_layers"]
    share = config["hidden_size"] // config["num_attention_heads"]
    window = settings.count("attention.sliding_window", window, least=0)
    kinds = read_layer_types(settings, period, layers)
    return config | {
        "layer_types": kinds if window else ["full_attention"] * layers,
        "sliding_window": window or config["max_position_embeddings"],
        # No key holds this. llama.cpp, too, knows the one size that differs by its depth.
        "query_pre_attn_scalar": share if layers == layers_of_27b else config["head_dim"],
    }


def _qwen_experts(settings: Settings) -> Config:
    return read_experts(settings, "num_experts", "moe_intermediate_size")


def _with_delta_nets(settings: Settings) -> Config:
    config = read_sizes(settings)
    layers = range(config["num_hidden_layers"])
    recurrent = [settings.stores(f"blk.{index}.ssm_out.weight") for index in layers]
    # The tensors show which layers recur. In text, M-RoPE's sections have equal positions.
    settings.ignore(
        "full_attention_interval", "attention.recurrent_layers", "rope.dimension_sections"
    )
    if all(recurrent) or not any(recurrent):
        raise LoadError("the GGUF file lacks either layers with attention or recurrent ones")
    keys, values = settings.count("ssm.group_count"), settings.count("ssm.time_step_rank")
    key_size, inner = settings.count("ssm.state_size"), settings.count("ssm.inner_size")
    if values % keys or inner % values:
        raise settings.refusal("ssm.time_step_rank", "whole groups, and divide ssm.inner_size")
    taps, first = settings.count("ssm.conv_kernel"), recurrent.index(True)
    settings.check_shape(f"blk.{first}.ssm_conv1d.weight", 2 * keys * key_size + inner, taps)
    attending = recurrent.index(False)
    config |= read_heads(settings, config, rotates_part=True, layer=attending)
    return config | {
        **read_attention_bias(settings, attending),
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_num_key_heads": keys,
        "linear_num_value_heads": values,
        "linear_key_head_dim": key_size,
        "linear_value_head_dim": inner // values,
        "linear_conv_kernel_dim": taps,
    }
