"""Undoes what llama.cpp's converter does to tensors. Each edit passes on those it does not know."""

from collections.abc import Callable
from functools import cache

import torch
from attrs import evolve
from torch import Tensor

from triolet.model.checkpoint.gguf.configs import Config
from triolet.model.checkpoint.gguf.settings import Settings
from triolet.model.checkpoint.gguf.translation import Origin
from triolet.model.errors import LoadError

Edit = Callable[[Origin, Settings, Config], Origin]


def split_rotary_pairs(origin: Origin, settings: Settings, config: Config) -> Origin:
    """llama.cpp rotates neighbours, and transformers the two halves of a head."""
    counts = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}
    if (count := counts.get(_kind(origin))) is None:
        return origin
    heads, size = config[count], config["head_dim"]
    if size % 2 or settings.header.tensors[origin.name].shape[0] != heads * size:
        raise LoadError(f"{origin.name} is not {heads} heads of {size} rows, in pairs")
    return evolve(origin, rows=_evens_then_odds(heads, size))


def take_one_from_norms(origin: Origin, settings: Settings, config: Config) -> Origin:
    """These families scale by 1 + weight, and the file holds the sum."""
    is_norm = _kind(origin).endswith("_norm") and _kind(origin) != "ssm_norm"
    return evolve(origin, convert=lambda stored: stored - 1) if is_norm else origin


def restore_gate_axis(origin: Origin, settings: Settings, config: Config) -> Origin:
    """The shared expert's gate has one row, and ggml drops such an axis."""
    shape = settings.header.tensors[origin.name].shape
    if _kind(origin) != "ffn_gate_inp_shexp" or len(shape) != 1:
        return origin
    return evolve(origin, convert=lambda stored: stored[None], shape=(1, *shape))


def _kind(origin: Origin) -> str:
    return origin.name.split(".")[2 if origin.name.startswith("blk.") else 0]


@cache
def _evens_then_odds(heads: int, size: int) -> Tensor:
    return torch.arange(heads * size, device="cpu").view(heads, size // 2, 2).mT.flatten()
