"""Sizes and makes the pools of a network's caches."""

from typing import Any

import torch

from triolet.kernels.interface import Attention
from triolet.model.networks.network import Network
from triolet.model.runtime.interface import Capacity


def new_caches(model: Network, capacity: Capacity, dtype: torch.dtype) -> list[Any]:
    blocks = capacity.limits.num_blocks + 1  # and the null block
    return [
        model.kernels.new_cache(blocks, s, dtype)
        for s in model.cache_specs
        if isinstance(s, Attention)
    ]
