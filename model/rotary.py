"""The table of rotary angles."""

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from triolet.model.architecture import Architecture
from triolet.model.errors import LoadError


def rotary_table(architecture: Architecture, positions: int) -> Tensor:
    """[positions, head size]: cosines, then sines, rounded as transformers rounds them."""
    parameters = architecture.config.rope_parameters
    kind, size = parameters["rope_type"], architecture.head_size
    if kind == "default":
        exponents = torch.arange(0, size, 2, dtype=torch.float32) / size
        frequencies, gain = 1.0 / parameters["rope_theta"] ** exponents, 1.0
    elif kind in ("linear", "dynamic", "yarn", "llama3"):
        frequencies, gain = ROPE_INIT_FUNCTIONS[kind](architecture.config)
    else:
        raise LoadError(f"rope_type {kind!r} in config.json is not supported")
    angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * gain
