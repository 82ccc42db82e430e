"""A rank's weights, in the form in which the transformer uses them."""

from typing import Any

import attrs
from torch import Tensor

from triolet.kernels.interface import Attention, Norm

Matrix = Any  # whatever the back end packed

Projection = tuple[tuple[Matrix, int], ...]
"""Matrices of one input, each with its number of outputs. One, unless their forms differ."""


@attrs.frozen(kw_only=True)
class Mlp:
    gate_up: Projection
    down: Projection
    router: Matrix | None = None  # with one, each matrix is that of every expert


@attrs.frozen(kw_only=True)
class Layer:
    attention_norm: Norm
    qkv: Projection
    attention: Attention
    attention_out: Projection
    attention_out_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp
    mlp_out_norm: Norm | None


@attrs.frozen(kw_only=True)
class Parameters:
    embedding: Matrix
    positions: Matrix | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    kv_bound: Tensor  # no key or value can be larger, whatever the input


def width_of(projection: Projection) -> int:
    return sum(outputs for _, outputs in projection)
