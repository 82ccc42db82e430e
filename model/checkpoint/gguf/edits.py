"""Undoes what llama.cpp's converter does to tensors. Each edit passes on those it does not know."""

from collections.abc import Callable
from functools import cache

import torch
from attrs import evolve
from gguf import PoolingType
from torch import Tensor

from triolet.model.checkpoint.gguf.common import Config
from triolet.model.checkpoint.gguf.settings import Settings
from triolet.model.checkpoint.gguf.translation import Origin
from triolet.model.errors import LoadError

Edit = Callable[[str, Origin, Settings, Config], Origin]  # the name is transformers'


def split_rotary_pairs(name: str, origin: Origin, settings: Settings, config: Config) -> Origin:
    """llama.cpp rotates neighbours, and transformers the two halves of a head."""
    counts = {"attn_q": "num_attention_heads", "attn_k": "num_key_value_heads"}
    if (count := counts.get(_kind(origin))) is None:
        return origin
    heads, size = config[count], config["head_dim"]
    if size % 2 or settings.header.tensors[origin.name].shape[0] != heads * size:
        raise LoadError(f"{origin.name} is not {heads} heads of {size} rows, in pairs")
    return evolve(origin, rows=_evens_then_odds(heads, size))


def take_one_from_norms(name: str, origin: Origin, settings: Settings, config: Config) -> Origin:
    """These families scale by 1 + weight, and the file holds the sum."""
    is_norm = _kind(origin).endswith("_norm") and _kind(origin) != "ssm_norm"
    return evolve(origin, convert=lambda stored: stored - 1) if is_norm else origin


def restore_single_row(name: str, origin: Origin, settings: Settings, config: Config) -> Origin:
    """These matrices may have one row, and ggml drops such an axis."""
    shape = settings.header.tensors[origin.name].shape
    kinds = "ffn_gate_inp_shexp.weight", "token_types.weight", "cls.output.weight"
    if not origin.name.endswith(kinds) or len(shape) != 1:
        return origin
    return evolve(origin, convert=lambda stored: stored[None], shape=(1, *shape))


def yes_less_no(name: str, origin: Origin, settings: Settings, config: Config) -> Origin:
    """A softmax of a reranker's two logits is the sigmoid of their difference."""
    if name != "score.weight":
        return origin
    if settings.get("pooling_type") != PoolingType.RANK:
        raise settings.refusal("pooling_type", f"4, since the file has {origin.name}")
    return evolve(
        origin, convert=lambda both: both[:1] - both[1:], shape=(1, config["hidden_size"])
    )


def halve_experts(name: str, origin: Origin, settings: Settings, config: Config) -> Origin:
    """Where one tensor has each expert's gate, and then its up."""
    if _kind(origin) != "ffn_gate_up_exps":
        return origin
    size = config["moe_intermediate_size"]
    settings.check_shape(
        origin.name, settings.count("expert_count"), 2 * size, config["hidden_size"]
    )
    return evolve(origin, rows=_run(size * name.endswith(".up_proj.weight"), size))


def join_latent_halves(name: str, origin: Origin, settings: Settings, config: Config) -> Origin:
    """The keys' half of `kv_b_proj` is stored transposed, apart from the values'."""
    if _kind(origin) != "attn_k_b":
        return origin
    heads, rank = config["num_attention_heads"], config["kv_lora_rank"]
    key_size, value_size = config["qk_nope_head_dim"], config["v_head_dim"]
    values = origin.name.replace("attn_k_b", "attn_v_b")
    settings.check_shape(origin.name, heads, rank, key_size)
    settings.check_shape(values, heads, value_size, rank)

    def join(keys: Tensor) -> Tensor:
        return torch.cat([keys.mT, settings.read(values, heads, value_size, rank)], 1).flatten(0, 1)

    return evolve(origin, convert=join, shape=(heads * (key_size + value_size), rank))


def restore_delta_net(name: str, origin: Origin, settings: Settings, config: Config) -> Origin:
    """transformers keeps a key head's value heads together. Qwen3.5's files deal them out."""
    part = name.partition(".linear_attn.")[2]
    if part in ("", "norm.weight"):
        return origin
    keys, values = config["linear_num_key_heads"], config["linear_num_value_heads"]
    size, hidden = config["linear_value_head_dim"], config["hidden_size"]
    before, taps = 2 * keys * config["linear_key_head_dim"], config["linear_conv_kernel_dim"]
    inner = values * size
    is_dealt = keys != values and settings.architecture != "qwen3next"
    heads = _run(0, values).view(-1, keys).T.flatten() if is_dealt else _run(0, values)
    units = (heads[:, None] * size + _run(0, size)).flatten()
    channels = torch.cat([_run(0, before), before + units])
    if part == "out_proj.weight":
        settings.check_shape(origin.name, hidden, inner)
        return evolve(origin, convert=lambda stored: stored[:, units]) if is_dealt else origin
    if part == "conv1d.weight":
        settings.check_shape(origin.name, len(channels), taps)
        shape = len(channels), 1, taps
        return evolve(origin, rows=channels, convert=lambda stored: stored[:, None], shape=shape)
    if part in ("A_log", "dt_bias"):
        settings.check_shape(origin.name, values)
        return evolve(origin, rows=heads, convert=_log_of_rates if part == "A_log" else None)
    # For each projection: its rows, where they start if it is stacked, and that stack's length.
    projections = {
        "in_proj_qkv.weight": (channels, 0, len(channels) + inner),
        "in_proj_z.weight": (units, len(channels), len(channels) + inner),
        "in_proj_b.weight": (heads, 0, 2 * values),
        "in_proj_a.weight": (heads, values, 2 * values),
    }
    if part not in projections:
        raise LoadError(f"{origin.name} is not supported: a delta net has no biases")
    rows, start, length = projections[part]
    if _kind(origin) == "ssm_ba":  # stacked a key head at a time
        rows, start = _run(0, length).view(keys, 2, -1)[:, start // values].flatten(), 0
    elif _kind(origin) not in ("attn_qkv_gate", "ssm_beta_alpha"):
        start, length = 0, len(rows)
    settings.check_shape(origin.name, length, hidden)
    return evolve(origin, rows=start + rows)


def _log_of_rates(rates: Tensor) -> Tensor:
    return (-rates).log()


@cache
def _run(start: int, length: int) -> Tensor:
    return torch.arange(start, start + length, device="cpu")


def _kind(origin: Origin) -> str:
    return origin.name.split(".")[2 if origin.name.startswith("blk.") else 0]


@cache
def _evens_then_odds(heads: int, size: int) -> Tensor:
    return _run(0, heads * size).view(heads, size // 2, 2).mT.flatten()
