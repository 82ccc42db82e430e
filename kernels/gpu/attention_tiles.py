"""How attention is cut into tiles on each card."""

import attrs
import triton

from triolet.kernels.gpu.card import Card
from triolet.kernels.interface import Attention


@attrs.frozen(kw_only=True)
class AttentionTile:
    lines: int  # rows of a sequence, times the query heads of one KV head
    keys: int  # in one turn of the loop
    warps: int
    stages: int
    waves: int  # programs to give each processor, by splitting keys; 0 splits none
    fewest_keys: int  # that are worth a split


@attrs.frozen
class AttentionTiles:
    short: AttentionTile  # for sequences whose rows all fit it: decoding, and verifying drafts
    tall: AttentionTile


def depth_of(size: int) -> int:
    return max(16, int(triton.next_power_of_2(size)))


def group_of(attention: Attention, lines: int) -> int:
    """The most query heads that fit so many lines, and are an equal part of one KV head's."""
    sharing = attention.heads // attention.kv_heads
    return next(count for count in range(min(sharing, lines), 0, -1) if sharing % count == 0)


def default_tiles(
    card: Card, attention: Attention, itemsize: int, fixed: bool, quantized: bool = False
) -> AttentionTiles:
    depth = depth_of(attention.value_size)
    if depth > 256:
        return _deepest_tiles(card, attention, itemsize, quantized)
    key_bytes = depth * itemsize
    lines = max(16, triton.next_power_of_2(attention.heads // attention.kv_heads))
    is_deep, is_roomy = key_bytes > 256, card.shared_bytes > 2**17
    short = AttentionTile(
        lines=lines,
        keys=max(16, min(64, (16384 if is_roomy else 8192) // key_bytes)),
        warps=8 if lines * depth > 8192 else 4,
        stages=1 if key_bytes > 512 else 4 if card.is_hopper else 3,
        waves=2,
        fewest_keys=128,
    )
    # Only Hopper keeps a tall tile's queries out of the registers.
    lines = max(lines, 128 if card.is_hopper and not is_deep and not fixed else 64)
    tall = AttentionTile(
        lines=lines,
        keys=64 if card.is_hopper and not is_deep else 32 if is_roomy or not is_deep else 16,
        warps=8 if lines > 64 or lines * depth > 8192 else 4,
        stages=min(3, short.stages),
        waves=2,
        fewest_keys=512,
    )
    if quantized and card.is_hopper:  # widening the codes takes registers
        tall = attrs.evolve(tall, keys=32, lines=max(short.lines, 32) if is_deep else lines)
    return AttentionTiles(short, tall)


def _deepest_tiles(
    card: Card, attention: Attention, itemsize: int, quantized: bool
) -> AttentionTiles:
    """For values of 512. With more than 32 lines, a tile's sums would spill from the registers."""
    is_roomy = card.shared_bytes > 2**17 and itemsize == 2
    few = AttentionTile(
        lines=16,
        keys=32 if is_roomy else 16,
        warps=8,
        stages=3 if itemsize == 2 else 1,
        waves=1,
        fewest_keys=128,
    )
    many = attrs.evolve(few, lines=32, keys=16 if quantized else 32) if is_roomy else few
    short = many if attention.heads > 16 * attention.kv_heads else few
    return AttentionTiles(short, attrs.evolve(many, fewest_keys=512))
