"""Activations, gates and sums, in which each element depends on no other."""

import triton
import triton.language as tl
from torch import Tensor

from triolet.kernels.gpu.rowwise import COLUMNS_TILE
from triolet.kernels.interface import Activation, ClampedSwiglu


@triton.jit  # type: ignore[untyped-decorator]
def sigmoid(x: tl.tensor) -> tl.tensor:
    return 1 / (1 + tl.exp(tl.where(x < -88.0, 88.0, -x)))  # `minimum` would drop a NaN


@triton.jit  # type: ignore[untyped-decorator]
def _activated(value: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    if KIND == "sigmoid":
        value = sigmoid(value)
    elif KIND == "gelu":
        value *= 0.5 + 0.5 * tl.erf(value * 0.7071067811865476)
    elif KIND == "relu":
        value = tl.where(value < 0, 0.0, value)
    elif KIND == "tanh":
        value = 2 * sigmoid(2 * value) - 1
    else:
        # Both are x * sigmoid(something), since 1 + tanh(u) = 2 sigmoid(2u).
        inner = value
        if KIND == "gelu_tanh":
            inner = 1.5957691216057308 * value * (1 + 0.044715 * value * value)
        value /= 1 + tl.exp(tl.minimum(-inner, 88.0))
    return value


def activate(out: Tensor, x: Tensor, activation: Activation | ClampedSwiglu) -> None:
    rows, width = out.shape
    clamped = activation if isinstance(activation, ClampedSwiglu) else None
    _activate[rows, triton.cdiv(width, COLUMNS_TILE)](
        out,
        x,
        WIDTH=width,
        X_WIDTH=x.shape[1],
        KIND="clamped" if clamped else activation,
        ALPHA=float(clamped.alpha) if clamped else 0.0,
        LIMIT=float(clamped.limit) if clamped else 0.0,
        TILE=COLUMNS_TILE,
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _activate(
    out: tl.tensor,
    x: tl.tensor,
    WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    KIND: tl.constexpr,
    ALPHA: tl.constexpr,
    LIMIT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    source, inside = x + row * X_WIDTH + column, column < WIDTH
    value = tl.load(source, inside, 0.0).to(tl.float32)
    if KIND == "clamped":
        up = tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
        up = tl.clamp(up, -LIMIT, LIMIT, tl.PropagateNan.ALL)
        value = tl.minimum(value, LIMIT, tl.PropagateNan.ALL)
        value *= sigmoid(ALPHA * value) * (up + 1)
    else:
        value = _activated(value, KIND)
        if X_WIDTH != WIDTH:
            value *= tl.load(source + WIDTH, inside, 0.0).to(tl.float32)
    tl.store(out + row * WIDTH + column, value, inside)


def gate(out: Tensor, x: Tensor, gates: Tensor, activation: Activation) -> None:
    rows, width = out.shape
    _gate[rows, triton.cdiv(width, COLUMNS_TILE)](
        *(out, x, gates),
        WIDTH=width,
        OUT_WIDTH=out.stride(0),
        X_WIDTH=x.stride(0),
        GATES_WIDTH=gates.stride(0),
        ONE_GATE=gates.shape[1] == 1,
        KIND=activation,
        TILE=COLUMNS_TILE,
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _gate(
    out: tl.tensor,
    x: tl.tensor,
    gates: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    GATES_WIDTH: tl.constexpr,
    ONE_GATE: tl.constexpr,
    KIND: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    own, inside = gates + row * GATES_WIDTH, column < WIDTH
    opening = tl.load(own) if ONE_GATE else tl.load(own + column, inside, 0.0)
    value = tl.load(x + row * X_WIDTH + column, inside, 0.0).to(tl.float32)
    value *= _activated(opening.to(tl.float32), KIND)
    tl.store(out + row * OUT_WIDTH + column, value, inside)


def add(out: Tensor, x: Tensor, y: Tensor | None, scale: float) -> None:
    rows, width = out.shape
    _add[rows, triton.cdiv(width, COLUMNS_TILE)](
        *(out, x, y, float(scale)),
        WIDTH=width,
        OUT_WIDTH=out.stride(0),
        X_WIDTH=x.stride(0),
        Y_WIDTH=0 if y is None else y.stride(0),
        TILE=COLUMNS_TILE,
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _add(
    out: tl.tensor,
    x: tl.tensor,
    y: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    OUT_WIDTH: tl.constexpr,
    X_WIDTH: tl.constexpr,
    Y_WIDTH: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    value = tl.load(x + row * X_WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    if y is not None:
        value += tl.load(y + row * Y_WIDTH + column, column < WIDTH, 0.0).to(tl.float32)
    tl.store(out + row * OUT_WIDTH + column, value * scale, column < WIDTH)
