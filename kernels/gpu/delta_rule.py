"""Launches the gated delta rule: a row at a time for short sequences, and in chunks for long."""

import attrs
import torch
import triton
from torch import Tensor

from triolet.kernels.gpu.attention_tiles import depth_of
from triolet.kernels.gpu.card import Card
from triolet.kernels.gpu.delta_chunks import prepare_chunks, scan_chunks
from triolet.kernels.gpu.delta_rows import delta_rows
from triolet.kernels.gpu.ragged import ANY_ROWS, lanes_for
from triolet.kernels.gpu.state_slots import LONG_AT_ONCE, slots_of
from triolet.kernels.gpu.workspace import Workspace
from triolet.kernels.interface import BatchLayout, DeltaRule


@attrs.frozen(kw_only=True)
class DeltaTile:
    most_rows: int  # of a sequence that goes a row at a time
    row_columns: int  # of a head's state, in a program that goes a row at a time
    row_warps: int
    chunk: int  # rows
    columns: int  # in a program that goes a chunk at a time
    warps: int
    stages: int


def default_tile(card: Card, itemsize: int, fixed: bool) -> DeltaTile:
    """With `fixed` there are no chunks, whose sums depend on where a step cuts them."""
    return DeltaTile(
        most_rows=ANY_ROWS if fixed else 16,
        row_columns=32,
        row_warps=4,
        chunk=64 if itemsize == 2 and card.is_hopper else 32,  # elsewhere 64 would spill
        columns=32,
        warps=4 if card.is_hopper else 8,
        stages=3 if card.shared_bytes > 2**17 else 2,
    )


def delta_rule(
    out: Tensor,
    qkv: Tensor,
    gates: Tensor,
    rule: DeltaRule,
    layout: BatchLayout,
    states: Tensor,
    tile: DeltaTile,
    workspace: Workspace,
) -> None:
    assert layout.states is not None
    heads, spans = rule.value_heads, len(layout.span_starts) - 1
    shared, gating = (out, qkv, states, *slots_of(layout)), (gates, rule.rates, rule.biases)
    constants: dict[str, int | str] = {
        "QKV_WIDTH": qkv.stride(0),
        "KEY_HEADS": rule.key_heads,
        "VALUE_HEADS": heads,
        "KEY_SIZE": rule.key_size,
        "DEPTH": depth_of(rule.key_size),
        "enable_fp_fusion": True,
    }
    # First, because preparing the chunks changes every row's query and key.
    delta_rows[heads * triton.cdiv(rule.value_size, tile.row_columns), spans](
        *(*shared, layout.states.repeats, *gating),
        **constants,
        VALUE_SIZE=rule.value_size,
        GATES_WIDTH=gates.stride(0),
        MOST_ROWS=tile.most_rows,
        TILE=tile.row_columns,
        num_warps=tile.row_warps,
    )
    if layout.decoding or len(qkv) <= tile.most_rows:
        return
    chunks, scratch = triton.cdiv(len(qkv), tile.chunk), workspace.scratch()
    terms = scratch.take(torch.float32, chunks, heads, 2, tile.chunk)
    squares = [scratch.take(qkv.dtype, chunks, heads, tile.chunk, tile.chunk) for _ in range(2)]
    constants |= {
        "CHUNK": tile.chunk,
        "PRECISION": "tf32x3" if qkv.dtype == torch.float32 else "tf32",
        "maxnreg": 255,  # left to itself, ptxas spills in order to fit more blocks
    }
    prepare_chunks[chunks, rule.key_heads](
        *(*squares, terms, qkv, *gating, layout.span_starts, spans),
        **constants,
        GATES_WIDTH=gates.stride(0),
    )
    scan_chunks[heads * triton.cdiv(rule.value_size, tile.columns), min(spans, LONG_AT_ONCE)](
        *(*shared, *squares, terms, spans),
        **constants,
        VALUE_SIZE=rule.value_size,
        FEWEST_ROWS=tile.most_rows + 1,
        LANES=lanes_for(spans),
        TILE=tile.columns,
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
