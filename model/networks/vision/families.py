"""Reads a multimodal config.json into a `TowerArchitecture`."""

from collections.abc import Callable
from copy import deepcopy
from math import isqrt
from typing import Any

from attrs import evolve
from transformers import AutoConfig

from triolet.model.errors import LoadError, unsupported
from triolet.model.networks.families.common import read_activation, require
from triolet.model.networks.vision.architecture import TowerArchitecture, TowerNames


def _like_siglip(config: Any, merge: int, *roots: str) -> TowerArchitecture:
    vision = config.vision_config
    require(vision, "num_channels", 3)
    return TowerArchitecture(
        family=config.model_type,
        names=TowerNames(roots=roots),
        width=vision.hidden_size,
        inner_size=vision.intermediate_size,
        heads=vision.num_attention_heads,
        layers=vision.num_hidden_layers,
        activation=read_activation(vision, "hidden_act"),
        norm_eps=vision.layer_norm_eps,
        patch_size=vision.patch_size,
        side=vision.image_size // vision.patch_size,
        merge=merge,
        image_token=config.image_token_id,
    )


def idefics3(config: Any) -> TowerArchitecture:
    return _like_siglip(config, config.scale_factor, "model.vision_model.")


def gemma3(config: Any) -> TowerArchitecture:
    side = config.vision_config.image_size // config.vision_config.patch_size
    tokens, window = config.mm_tokens_per_image, config.text_config.sliding_window
    if isqrt(tokens) ** 2 != tokens or side % isqrt(tokens) or tokens > (window or tokens):
        raise unsupported("mm_tokens_per_image", tokens)
    roots = [f"{a}vision_tower.{b}" for a in ("", "model.") for b in ("vision_model.", "")]
    return evolve(
        _like_siglip(config, side // isqrt(tokens), *roots),
        frame_tokens=(config.boi_token_index, config.eoi_token_index),
        is_bidirectional=True,
    )


def qwen3_vl(config: Any) -> TowerArchitecture:
    vision = config.vision_config
    require(vision, "in_channels", 3)
    require(vision, "out_hidden_size", config.text_config.hidden_size)
    is_vl = config.model_type.startswith("qwen3_vl")  # Qwen3.5 ignores any taps in its config
    usual = (24, 20, 20) if is_vl else (11, 11, 10)
    names = TowerNames(
        roots=("model.visual.", "visual."),
        patches="patch_embed.proj",
        positions="pos_embed",
        final_norm="merger.norm",
        layer="blocks.{}",
        attention_norm="norm1",
        qkv=("attn.qkv",),
        attention_out="attn.proj",
        mlp_norm="norm2",
        up="mlp.linear_fc1",
        down="mlp.linear_fc2",
    )
    return TowerArchitecture(
        family="qwen3_vl",
        names=names,
        width=vision.hidden_size,
        inner_size=vision.intermediate_size,
        heads=vision.num_heads,
        layers=vision.depth,
        activation=read_activation(vision, "hidden_act"),
        norm_eps=1e-6,
        patch_size=vision.patch_size,
        side=isqrt(vision.num_position_embeddings),
        merge=vision.spatial_merge_size,
        image_token=config.image_token_id,
        frame_tokens=(config.vision_start_token_id, config.vision_end_token_id),
        rotary_theta=(getattr(vision, "rope_parameters", None) or {}).get("rope_theta", 1e4),
        frames=vision.temporal_patch_size,
        taps=tuple(vision.deepstack_visual_indexes) if is_vl else (),
        rotary_sections=tuple(config.text_config.rope_parameters.get("mrope_section", usual)),
    )


TOWERS: dict[str, Callable[[Any], TowerArchitecture]] = {
    "gemma3": gemma3,
    "idefics3": idefics3,
    "smolvlm": idefics3,
    **dict.fromkeys(("qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), qwen3_vl),
}


def describe_tower(given: dict[str, Any]) -> TowerArchitecture:
    """The kernels trust its sizes, and would read outside their arrays."""
    arch = TOWERS[given["model_type"]](AutoConfig.for_model(**deepcopy(given)))
    sizes = arch.width, arch.inner_size, arch.heads, arch.layers, arch.patch_size, arch.side
    if min(*sizes, arch.merge) < 1 or arch.width % (arch.heads * (4 if arch.rotary_theta else 1)):
        raise LoadError("the sizes in vision_config do not suit each other")
    if arch.rotary_theta is None and arch.side % arch.merge:
        raise unsupported("scale_factor", arch.merge)
    if list(arch.taps) != sorted({*arch.taps} & {*range(arch.layers)}):
        raise unsupported("deepstack_visual_indexes", list(arch.taps))
    return arch
