"""A tiny checkpoint of any causal architecture in transformers, and a verdict on how it runs."""

import copy
import re
from functools import partial
from typing import NamedTuple

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import triolet
from tests.support.oracle import TOLERANCE, assert_matches_reference, random_prompts
from tests.support.tokenizer import EOS, VOCAB_SIZE, byte_tokenizer
from triolet.model.networks.choice import choose_implementation
from triolet.model.options import ModelOptions

CONTEXT = 128
WINDOW = 20
LAYERS = 4
PROMPTS = (70, 33, 5)  # longer than the window, and than a step
MOST_PARAMETERS = 30_000_000
IMAGE = 200
SPECIAL = [0, 1, EOS, IMAGE, IMAGE + 1, IMAGE + 2]  # a client may send these too


def _each(value, names):
    return dict.fromkeys(names.split(), value)


# Each applies where a config has a setting of that name.
SIZES = {
    **_each(VOCAB_SIZE, "vocab_size vocab_size_per_layer_input decoder_vocab_size"),
    **_each(64, "hidden_size n_embd d_model embedding_size word_embed_proj_dim emb_dim"),
    **_each(64, "hidden_size_global"),
    **_each(32, "base_channels codebook_size"),
    **_each(96, "intermediate_size ffn_dim n_inner dff decoder_ffn_dim encoder_ffn_dim"),
    **_each(96, "ffn_hidden_size intermediate_size_mlp dense_intermediate_size"),
    **_each(96, "prefix_dense_intermediate_size"),
    **_each(32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    **_each(32, "moe_shared_expert_intermediate_size expert_ffn_hidden_size"),
    **_each(LAYERS, "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers"),
    **_each(4, "num_attention_heads n_head n_heads num_heads decoder_attention_heads"),
    **_each(4, "encoder_attention_heads attention_heads"),
    **_each(2, "num_key_value_heads num_global_key_value_heads"),
    **_each(16, "head_dim kv_channels hidden_size_per_layer_input qk_nope_head_dim"),
    **_each(32, "global_head_dim kv_lora_rank q_lora_rank"),
    **_each(8, "rotary_dim qk_rope_head_dim laurel_rank"),
    **_each(12, "v_head_dim"),
    **_each(8, "num_experts num_local_experts n_routed_experts moe_num_experts"),
    **_each(2, "num_experts_per_tok num_experts_per_token moe_k moe_topk top_k_experts n_group"),
    **_each(1, "topk_group first_k_dense_replace"),
    **_each(CONTEXT, "max_position_embeddings n_positions max_seq_len max_target_positions"),
    **_each(WINDOW, "sliding_window"),
    **_each(True, "use_sliding_window is_decoder"),
    **_each(2, "max_window_layers"),
    "is_encoder_decoder": False,
    **_each(IMAGE, "image_token_id image_token_index"),
    **_each(IMAGE + 1, "audio_token_id audio_token_index"),
    **_each(IMAGE + 2, "video_token_id video_token_index"),
    "bos_token_id": 1,
    "eos_token_id": EOS,
}
_FAILED = "cannot be built|trial step failed|is not valid"
_BY_KIND = "layers need|attention interface|recurrent|decoder-only"
_TOWER = {"depth": 1, "num_hidden_layers": 1, "out_hidden_size": 64, "deepstack_visual_indexes": []}
MIXED = {"layer_types": ["sliding_attention", "full_attention"] * (LAYERS // 2)}
# What an architecture needs besides, to be valid or to use what sets it apart.
SETTINGS = {
    "cohere_compass_text": {
        **MIXED,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}
            for kind in MIXED["layer_types"]
        },
    },
    "dbrx": {
        "attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 2.0},
        "ffn_config": {"ffn_hidden_size": 32, "moe_top_k": 2},
    },
    "emu3": {"vocabulary_map": {"<image>": IMAGE, "<|extra_200|>": IMAGE + 1}},
    "xmod": {"default_language": "en_XX"},
    "blt": {"encoder_hash_byte_group_vocab": 64},
    "dots1": {"n_shared_experts": 1},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "activation_sparsity_pattern": [0.9, 0.9, 0.0, 0.0],
    },
    "gemma4_text": {"num_kv_shared_layers": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "llama4_text": {"floor_scale": 8, "attention_chunk_size": 96},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 4, "num_layers": 2},
    "ministral3": {
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 1e4,
            "factor": 4.0,
            "original_max_position_embeddings": 32,
            "llama_4_scaling_beta": 0.3,
        }
    },
    "mllama_text_model": {"cross_attention_layers": [2]},
    "modernbert-decoder": {"local_attention": 2 * WINDOW, "cls_token_id": 1, "sep_token_id": 2},
}
# These take more than token ids, need packages that Triolet does not, or have sizes for each layer.
NO_TINY_FORM = {
    "dots3_note",
    "gemma3n",
    "gemma4_assistant",
    "gemma4_unified_assistant",
    "musicgen",
    "musicgen_melody",
}


class Verdict(NamedTuple):
    kind: str  # matches, refused, WRONG, or unbuilt if transformers could not run the tiny model
    detail: str


def causal_types():
    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def tiny_settings(config):
    """The settings that shrink a default config."""
    defaults = config.to_dict()
    settings = {name: value for name, value in SIZES.items() if name in defaults}
    for name, value in defaults.items():
        if name in config.sub_configs and value is not None:
            own = tiny_settings(getattr(config, name)) | {"model_type": value["model_type"]}
            tower = {key: size for key, size in _TOWER.items() if key in value}
            settings[name] = own if name == "text_config" else own | tower
        elif name == "pad_token_id" and (value or 0) >= VOCAB_SIZE:
            settings[name] = 0
    if "kv_lora_rank" in defaults:
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    if set(defaults.get("layer_types") or ()) == set(MIXED["layer_types"]):
        settings |= MIXED
    return settings | copy.deepcopy(SETTINGS.get(config.model_type, {}))


def tiny_config(model_type, **settings):
    settings = tiny_settings(transformers.AutoConfig.for_model(model_type)) | settings
    return transformers.AutoConfig.for_model(model_type, **settings)


def reference_class(config):
    wrappers = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if config.get_text_config() is not config and type(config) in wrappers:
        return wrappers[type(config)]
    return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]


def save_architecture(folder, config):
    """Returns the model as transformers loads it. No parameter keeps a value that hides faults."""
    kind = reference_class(config)
    with torch.device("meta"):
        size = kind._from_config(copy.deepcopy(config)).num_parameters()
    assert size < MOST_PARAMETERS, f"the tiny model has {size} parameters"
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = kind._from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                parameter.normal_(0, 0.15)
            else:
                parameter += 0.2 * torch.randn_like(parameter)
        for name, buffer in model.named_buffers():
            if name.endswith("bias") and buffer.ndim == 1:
                buffer += 0.05 * torch.randn_like(buffer)
    model.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    eager = {"attn_implementation": "eager", "experts_implementation": "eager"}
    return kind.from_pretrained(folder, dtype=torch.float32, **eager).eval()


async def judge(folder, model_type, settings=None, tolerance=TOLERANCE, **options):
    # In 16 bits, rounded keys can tip a near tie between a random model's experts.
    usual = {"model_impl": "transformers", "max_num_batched_tokens": 24, "dtype": "float32"}
    options = usual | options
    try:
        config = tiny_config(model_type, **settings or {})
    except Exception as error:
        return _judge_default(model_type, options) or Verdict("unbuilt", _brief(error))
    # A module that failed may have been failed by our tiny config, so transformers tries it too.
    if (refusal := _refusal(config.to_dict(), options)) and not re.search(_FAILED, refusal.detail):
        return refusal
    try:
        reference = save_architecture(folder, config)
        expected = partial(_without_cache, reference)
        expected(torch.tensor([SPECIAL]))
    except Exception as error:
        return _judge_default(model_type, options) or Verdict("unbuilt", _brief(error))
    prompts = random_prompts(PROMPTS)
    prompts[1][8:8] = SPECIAL
    try:
        async with triolet.open_engine(folder, **options) as engine:
            worst = await assert_matches_reference(engine, expected, prompts, 4, tolerance)
    except triolet.LoadError as error:
        return Verdict("refused", str(error))
    except Exception as error:
        return Verdict("WRONG", _brief(error))
    return Verdict("matches", f"{worst:.1e}")


def _without_cache(reference, tokens):
    return reference(input_ids=tokens, use_cache=False)


def _refusal(given, options):
    try:
        choose_implementation(given, ModelOptions(**options))
    except triolet.LoadError as error:
        return Verdict("refused", str(error))
    return None


def _judge_default(model_type, options):
    """An architecture that is refused for its kind of layers needs no tiny form."""
    refusal = _refusal({"model_type": model_type}, options)
    is_certain = refusal and (model_type in NO_TINY_FORM or re.search(_BY_KIND, refusal.detail))
    return refusal if is_certain else None


def _brief(error):
    return re.sub(r"\s+", " ", repr(error))[:300]
