"""Weights of a `BlockForm`. An output's bytes are its planes of codes, and then all its scales."""

import struct

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn.functional import pad

from triolet.kernels.interface import Quantized


def table_words(table: tuple[int, ...]) -> tuple[int, ...]:
    """As `look_up_nibbles` takes it."""
    return struct.unpack("<4i", struct.pack("16b", *table))


def pack_blocks(
    weight: Quantized, padded: int, device: torch.device
) -> tuple[Tensor, tuple[int, ...]]:
    """The bytes of `padded` inputs, and the `LAYOUT` by which `load_blocks` reads them."""
    form = weight.blocks
    assert form is not None

    def filled(values: Tensor | None, inputs_of_each: int) -> Tensor:
        if values is None:
            return torch.empty(len(weight.codes), 0, dtype=torch.uint8, device=device)
        own = pad(values.to(device), (0, padded // inputs_of_each - values.shape[1]))
        return own.contiguous().view(torch.uint8)

    codes, planes = filled(weight.codes, 1), [filled(None, 1)] * 2
    for index, (lowest, width) in enumerate(form.planes):
        fields = (codes >> lowest & 2**width - 1).unflatten(1, (-1, 8 // width))
        shifts = torch.arange(0, 8, width, dtype=torch.uint8, device=device)
        planes[index] = (fields << shifts).sum(dim=2, dtype=torch.uint8)
    subs = [filled(each, form.group) for each in (weight.sub_scales, weight.sub_mins)]
    parts = [*planes, *subs, *(filled(each, form.block) for each in (weight.scales, weight.mins))]
    starts = [sum(part.shape[1] for part in parts[:index]) for index in range(1, len(parts))]
    data, low = torch.cat(parts, dim=1), form.planes[0][1]
    table = table_words(form.table or (0,) * 16)
    flags = map(int, (form.table is not None, form.has_mins, form.has_bfloat16))
    layout = (*table, *flags, low, form.bits - low, form.zero, form.group, form.block, *starts)
    return pad(data, (0, -data.shape[1] % 16)), layout


@triton.jit  # type: ignore[untyped-decorator]
def look_up_nibbles(nibbles: tl.tensor, TABLE: tl.constexpr) -> tl.tensor:
    """The table is four int32, of four signed values each."""
    is_odd = (nibbles & 4) != 0
    low, high = tl.where(is_odd, TABLE[1], TABLE[0]), tl.where(is_odd, TABLE[3], TABLE[2])
    return tl.where(nibbles < 8, low, high) << (24 - 8 * (nibbles & 3)) >> 24


@triton.jit  # type: ignore[untyped-decorator]
def _load_plane(
    lines: tl.tensor, start: tl.tensor, WIDTH: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tensor:
    first = tl.multiple_of(start // (8 // WIDTH), TILE_K * WIDTH // 8)
    stored = tl.load(lines + first + tl.arange(0, TILE_K * WIDTH // 8)[None, :])
    fields = stored.to(tl.int32)[:, :, None] >> (tl.arange(0, 8 // WIDTH) * WIDTH)[None, None, :]
    return tl.reshape(fields & ((1 << WIDTH) - 1), [lines.shape[0], TILE_K])


@triton.jit  # type: ignore[untyped-decorator]
def load_block_scales(
    lines: tl.tensor, start: tl.tensor, LAYOUT: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tuple:
    """For each group, as stored: scale, sub-scale, min and sub-min. One that the form lacks
    repeats another."""
    HAS_MINS: tl.constexpr = LAYOUT[5]
    GROUP: tl.constexpr = LAYOUT[10]
    BLOCK: tl.constexpr = LAYOUT[11]
    firsts = start + tl.arange(0, TILE_K // GROUP)[None, :] * GROUP
    halves = lines + firsts // BLOCK * 2
    scale = tl.load((halves + LAYOUT[15]).to(tl.pointer_type(tl.int16)))
    sub_scale = tl.load(lines + LAYOUT[13] + firsts // GROUP) if BLOCK > GROUP else scale
    least, sub_min = scale, sub_scale
    if HAS_MINS:
        least = tl.load((halves + LAYOUT[16]).to(tl.pointer_type(tl.int16)))
        sub_min = tl.load(lines + LAYOUT[14] + firsts // GROUP) if BLOCK > GROUP else least
    return scale, sub_scale, least, sub_min


@triton.jit  # type: ignore[untyped-decorator]
def _widen(bits: tl.tensor, subs: tl.tensor, IS_BFLOAT16: tl.constexpr) -> tl.tensor:
    if IS_BFLOAT16:
        scales = (bits.to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        scales = bits.to(tl.float16, bitcast=True).to(tl.float32)
    if subs.dtype == tl.uint8:
        scales *= subs.to(tl.int8, bitcast=True).to(tl.float32)
    return scales[:, :, None]


@triton.jit  # type: ignore[untyped-decorator]
def load_blocks(
    lines: tl.tensor, start: tl.tensor, scales: tl.tuple, LAYOUT: tl.constexpr, TILE_K: tl.constexpr
) -> tl.tensor:
    """float32 [outputs, TILE_K]: the weights themselves."""
    HAS_TABLE: tl.constexpr = LAYOUT[4]
    HAS_MINS: tl.constexpr = LAYOUT[5]
    IS_BFLOAT16: tl.constexpr = LAYOUT[6]
    LOW_BITS: tl.constexpr = LAYOUT[7]
    HIGH_BITS: tl.constexpr = LAYOUT[8]
    ZERO: tl.constexpr = LAYOUT[9]
    GROUP: tl.constexpr = LAYOUT[10]
    codes = _load_plane(lines, start, LOW_BITS, TILE_K)
    if HIGH_BITS:
        codes |= _load_plane(lines + LAYOUT[12], start, HIGH_BITS, TILE_K) << LOW_BITS
    if HAS_TABLE:
        codes = look_up_nibbles(codes, LAYOUT)
    groups = tl.reshape((codes - ZERO).to(tl.float32), [lines.shape[0], TILE_K // GROUP, GROUP])
    groups *= _widen(scales[0], scales[1], IS_BFLOAT16)
    if HAS_MINS:
        groups -= _widen(scales[2], scales[3], IS_BFLOAT16)
    return tl.reshape(groups, [lines.shape[0], TILE_K])


def look_up_blocks(
    out: Tensor, data: Tensor, layout: tuple[int, ...], tokens: Tensor, scale: float, tile: int
) -> None:
    _look_up_blocks[len(out), triton.cdiv(out.shape[1], tile)](
        *(out, data, tokens, float(scale)),
        WIDTH=out.shape[1],
        STORED=data.shape[1],
        LAYOUT=layout,
        TILE=tile,
        enable_fp_fusion=True,
    )


@triton.jit  # type: ignore[untyped-decorator]
def _look_up_blocks(
    out: tl.tensor,
    table: tl.tensor,
    tokens: tl.tensor,
    scale: tl.tensor,
    WIDTH: tl.constexpr,
    STORED: tl.constexpr,
    LAYOUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row, start = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE
    token = tl.load(tokens + row + tl.arange(0, 1)).to(tl.int64)
    line = (table + token * STORED)[:, None]
    values = load_blocks(line, start, load_block_scales(line, start, LAYOUT, TILE), LAYOUT, TILE)
    column = start + tl.arange(0, TILE)[None, :]
    tl.store(out + row * WIDTH + column, values * scale, column < WIDTH)
