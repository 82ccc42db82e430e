"""The table of rotary angles. transformers computes the frequencies of each kind of scaling."""

from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from triolet.model.errors import unsupported
from triolet.model.networks.architecture import Architecture

_KINDS = ("default", "linear", "dynamic", "yarn", "llama3", "longrope", "proportional")


def longest_context(config: Any) -> int:
    """Many configs add a scaling, and leave max_position_embeddings as it was."""
    stated, parameters = int(config.max_position_embeddings), config.rope_parameters
    if parameters.get("rope_type") not in ("linear", "dynamic", "yarn"):
        return stated
    original = parameters.get("original_max_position_embeddings") or stated
    return max(stated, int(original * (parameters["factor"] or 1)))


def short_context(arch: Architecture) -> int | None:
    """The length past which transformers changes every angle of a sequence, if there is one."""
    parameters = getattr(arch.config, "rope_parameters", None) or {}
    if parameters.get("rope_type") == "longrope":
        return int(parameters["original_max_position_embeddings"])
    is_dynamic = parameters.get("rope_type") == "dynamic"
    return int(arch.config.max_position_embeddings) if is_dynamic else None


def check_rotary(arch: Architecture) -> None:
    for layer in set(arch.layers):
        rotary_table(arch.of(layer), layer.rotary_key, 1)


def query_scales(arch: Architecture, positions: int) -> Tensor | None:
    if (scaling := arch.query_scaling) is None:
        return None
    return 1 + scaling.beta * (torch.arange(positions) // scaling.period).float().log1p()


def rotary_table(arch: Architecture, key: str | None, positions: int) -> Tensor | None:
    """[positions, rotated width]: cosines, then sines, rounded as transformers rounds them."""
    width = arch.latents.rotated_size if arch.latents else int(arch.head_size * arch.rotated_share)
    if not width:
        return None
    config: Any = arch.config
    parameters = config.rope_parameters if key is None else config.rope_parameters[key]
    if (kind := parameters["rope_type"]) not in _KINDS:
        raise unsupported("rope_type", kind)
    if kind == "default":
        frequencies, gain = _plain_frequencies(parameters, width), 1.0
    else:
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](config, seq_len=positions, layer_type=key)
    if 2 * len(frequencies) != width or width > arch.head_size:
        raise ValueError(f"{2 * len(frequencies)} rotated elements do not suit the head size")
    return _table(frequencies, positions) * gain


def plain_rotary_table(parameters: dict[str, Any], width: int, positions: int) -> Tensor:
    """With no scaling."""
    return _table(_plain_frequencies(parameters, width), positions)


def _plain_frequencies(parameters: dict[str, Any], width: int) -> Tensor:
    exponents = torch.arange(0, width, 2, dtype=torch.float32) / width
    frequencies: Tensor = 1.0 / parameters["rope_theta"] ** exponents
    return frequencies


def _table(frequencies: Tensor, positions: int) -> Tensor:
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1)
