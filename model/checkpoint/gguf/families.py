"""Turns a GGUF file's header into a config, and says where each of transformers' tensors is."""

import re
import reprlib
from collections.abc import Callable, Iterator

import attrs

from triolet.model.checkpoint.gguf import configs, encoder_configs, layouts, names, pipelines
from triolet.model.checkpoint.gguf.common import MOST_EXPERTS, Config, read_layer_count
from triolet.model.checkpoint.gguf.edits import (
    Edit,
    halve_experts,
    join_latent_halves,
    restore_delta_net,
    restore_single_row,
    split_rotary_pairs,
    take_one_from_norms,
    yes_less_no,
)
from triolet.model.checkpoint.gguf.fused import split_qkv
from triolet.model.checkpoint.gguf.header import Header
from triolet.model.checkpoint.gguf.names import Names
from triolet.model.checkpoint.gguf.rope import ROPE_TENSORS
from triolet.model.checkpoint.gguf.settings import Settings
from triolet.model.checkpoint.gguf.translation import Layout, Origin, Translation
from triolet.model.errors import LoadError
from triolet.model.networks.pipeline import Pipeline


@attrs.frozen
class Family:
    config: Callable[[Settings], Config]
    layer_names: Names
    edits: tuple[Edit, ...] = ()
    model_names: Names = names.MODEL
    layer: str = "model.layers.{}."
    pipeline: Callable[[Settings, Config], Pipeline | None] = pipelines.of_decoder
    layout: Layout | None = None


_HYBRID_WITH_EXPERTS = halve_experts, restore_delta_net, restore_single_row, take_one_from_norms
FAMILIES = {
    "bert": Family(
        encoder_configs.bert,
        names.BERT,
        (restore_single_row,),
        names.BERT_MODEL,
        layer="encoder.layer.{}.",
        pipeline=pipelines.of_bert,
        layout=layouts.with_stored_token_types,
    ),
    "deepseek2": Family(configs.deepseek2, names.DEEPSEEK2, (halve_experts, join_latent_halves)),
    "gemma2": Family(configs.gemma2, names.GEMMA2, (take_one_from_norms,)),
    "gemma3": Family(configs.gemma3, names.GEMMA3, (take_one_from_norms,)),
    "gemma4": Family(configs.gemma4, names.GEMMA4, (halve_experts,), names.GEMMA4_MODEL),
    "glm4moe": Family(configs.glm4_moe, names.GLM4_MOE, (halve_experts,)),
    "gpt-oss": Family(configs.gpt_oss, names.GPT_OSS, layout=layouts.gate_apart_from_up),
    "gpt2": Family(
        configs.gpt2, names.GPT2, (), names.GPT2_MODEL, layer="h.{}.", layout=layouts.untransposed
    ),
    "granite": Family(configs.granite, names.LLAMA, (split_rotary_pairs,)),
    "llama": Family(configs.llama, names.MIXTRAL, (split_rotary_pairs,)),
    "mistral3": Family(configs.mistral3, names.LLAMA, (split_rotary_pairs,)),
    "modern-bert": Family(
        encoder_configs.modern_bert,
        names.MODERN_BERT,
        (restore_single_row,),
        names.MODERN_BERT_MODEL,
        layer="layers.{}.",
        pipeline=pipelines.of_modern_bert,
    ),
    "olmo2": Family(configs.olmo2, names.OLMO2),
    "phi3": Family(configs.phi3, names.PHI3),
    "qwen2": Family(configs.qwen2, names.LLAMA),
    "qwen2moe": Family(configs.qwen2_moe, names.QWEN2_MOE, (halve_experts, restore_single_row)),
    "qwen3": Family(configs.qwen3, names.QWEN3, (yes_less_no,), names.QWEN3_MODEL),
    "qwen35": Family(configs.qwen3_5, names.QWEN3_5, (restore_delta_net, take_one_from_norms)),
    "qwen35moe": Family(configs.qwen3_5_moe, names.QWEN3_5_MOE, _HYBRID_WITH_EXPERTS),
    "qwen3moe": Family(configs.qwen3_moe, names.QWEN3_MOE, (halve_experts,)),
    "qwen3next": Family(configs.qwen3_5_moe, names.QWEN3_NEXT, _HYBRID_WITH_EXPERTS),
    "qwen3vl": Family(configs.qwen3_vl, names.QWEN3, (yes_less_no,), names.QWEN3_MODEL),
    "qwen3vlmoe": Family(configs.qwen3_vl_moe, names.QWEN3_MOE, (halve_experts,)),
    "smollm3": Family(configs.smollm3, names.LLAMA, (split_rotary_pairs,)),
}
MOST_ORIGINS = 2**19  # each expert's matrix is one; real models have up to about 100,000
_IN_LAYER = re.compile(r"blk\.(0|[1-9][0-9]{0,5})\.(.+)")
_TOKEN_KEYS = {"bos_token_id": "bos", "eos_token_id": "eos", "pad_token_id": "padding"}


def translate(header: Header) -> Translation:
    architecture = header.metadata.get("general.architecture")
    if architecture is None:
        raise LoadError("the GGUF file lacks general.architecture")
    if not isinstance(architecture, str) or architecture not in FAMILIES:
        raise LoadError(
            f"the GGUF architecture {reprlib.repr(architecture)} is not supported; "
            f"Triolet reads {', '.join(FAMILIES)}"
        )
    family = FAMILIES[architecture]
    if "attn_q" in family.layer_names:
        header = split_qkv(header, gated=restore_delta_net in family.edits)
    settings = Settings(header, architecture)
    config = family.config(settings)
    config |= _token_ids(header, config["vocab_size"])
    pipeline = family.pipeline(settings, config)
    settings.check_all_read()
    origins: dict[str, Origin] = {}
    for name, origin in _origins(family, settings):
        if len(origins) == MOST_ORIGINS:
            raise LoadError(f"the GGUF file has more than {MOST_ORIGINS:,} matrices")
        if name in origins:
            raise LoadError(f"the GGUF file has both {origins[name].name} and {origin.name}")
        for edit in family.edits:
            origin = edit(name, origin, settings, config)
        origins[name] = origin
    return Translation(header, config, origins, pipeline, family.layout)


def _token_ids(header: Header, vocabulary: int) -> Config:
    ids = {}
    for setting, word in _TOKEN_KEYS.items():
        token = header.metadata.get(key := f"tokenizer.ggml.{word}_token_id")
        if token is not None and type(token) is not int:
            raise LoadError(f"{key} is {reprlib.repr(token)}, but must be an integer")
        # Some writers say "none" with -1, signed or not.
        ids[setting] = token if token is not None and 0 <= token < vocabulary else None
    return ids


def _origins(family: Family, settings: Settings) -> Iterator[tuple[str, Origin]]:
    layers = read_layer_count(settings)
    predicting = range(layers, settings.count("block_count"))  # of further tokens; never run
    for stored in settings.header.tensors:
        found = _IN_LAYER.fullmatch(stored)
        if stored in ROPE_TENSORS or (found and int(found[1]) in predicting):
            continue
        if found and int(found[1]) < layers:
            prefix, renamed = family.layer.format(found[1]), _renamed(found[2], family.layer_names)
        else:
            prefix, renamed = "", _renamed(stored, family.model_names)
        if renamed is None:
            raise LoadError(
                f"the GGUF file has a tensor that its architecture does not: {stored!r}"
            )
        for name in renamed:
            if "{}" not in name:
                yield prefix + name, Origin(stored)
                continue
            count = settings.shape(stored, 2 if stored.endswith(".bias") else 3)[0]
            if count != settings.count("expert_count") or count > MOST_EXPERTS:
                raise settings.refusal("expert_count", f"the {count} that {stored} has")
            for index in range(count):
                yield prefix + name.format(index), Origin(stored, expert=index)


def _renamed(part: str, table: Names) -> list[str] | None:
    stem, _, ending = part.rpartition(".")
    if part in table:
        found, ending = table[part], ""
    elif stem in table and ending in ("weight", "bias"):
        found, ending = table[stem], f".{ending}"
    else:
        return None
    return [name + ending for name in ([found] if isinstance(found, str) else found)]
