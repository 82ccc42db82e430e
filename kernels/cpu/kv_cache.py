"""The KV cache's layout, and the operations that fill it.

One head's share of a block is its keys as `[depth][16 positions]`, then its values as panels of
`[16 positions][32]`: both in the order in which a tile reads them. The depth is padded to 32. In a
quantized cache, the 16 value scales and then the 16 key scales come just before the keys. A latent
cache has no values, and so no scales for them.
"""

import attrs
import numpy as np
import torch
from torch import Tensor

from triolet.arithmetic import ceil_div, round_up
from triolet.kernels.cpu import simd
from triolet.kernels.cpu.compiling import Pointer, Task, compiled, inline
from triolet.kernels.cpu.memory import allocate
from triolet.kernels.cpu.native import as_float, pointer, shifted
from triolet.kernels.cpu.pool import Operation
from triolet.kernels.cpu.rowwise import normalise, row_of
from triolet.kernels.cpu.simd import LANES, load_before, store, store_before
from triolet.kernels.cpu.tiles import FLOAT16, FLOAT32, PANEL, SCALED_FP8, SCALED_INT8
from triolet.kernels.interface import BLOCK_SIZE, KV_CODES, Attention, BatchLayout, Norm

assert BLOCK_SIZE == LANES  # a block's scores are one vector

FORMS = {
    torch.float32: FLOAT32,
    torch.float16: FLOAT16,
    torch.int8: SCALED_INT8,
    torch.float8_e4m3fn: SCALED_FP8,
}
ELEMENTS = {FLOAT32: np.float32, FLOAT16: np.uint16, SCALED_INT8: np.int8, SCALED_FP8: np.int8}
ELEMENT_BYTES = {form: dtype.itemsize for dtype, form in FORMS.items()}
LARGEST_CODES = {FORMS[dtype]: largest for dtype, largest in KV_CODES.items()}
KEY_SCALES, VALUE_SCALES = -4 * BLOCK_SIZE, -8 * BLOCK_SIZE  # bytes from a block's keys

# The arguments that every operation on the cache begins with, and how many they are.
QKV, QKV_WIDTH, HEADS, KV_HEADS, HEAD_SIZE, LATENT, POSITIONS = range(7)
KEYS, DEPTH, HEAD_BYTES, BLOCK_BYTES = range(7, 11)
COMMON = 11
# Those that follow them, when it is filled.
SLOTS, ROWS, ROTARY, ROTARY_WIDTH, KEY_NORM, KEY_EPS, OWN = range(COMMON, COMMON + 7)


@attrs.frozen
class Cache:
    form: int
    depth: int
    data: Tensor  # bytes, [kv heads, blocks, bytes of a block]
    keys: Tensor  # the same, from where each block's keys begin


def new_cache(blocks: int, attention: Attention, dtype: torch.dtype) -> Cache:
    size, latent, parts = attention.head_size, attention.latent, 1 if attention.latent else 2
    depth = round_up(size - latent + round_up(latent, PANEL), PANEL)
    scale_bytes = parts * 4 * BLOCK_SIZE if dtype in KV_CODES else 0
    block_bytes = scale_bytes + parts * depth * BLOCK_SIZE * dtype.itemsize
    data = allocate(attention.kv_heads * blocks * block_bytes).view(-1, blocks, block_bytes)
    return Cache(FORMS[dtype], depth, data, data[..., scale_bytes:])


def common(
    qkv: Tensor, attention: Attention, layout: BatchLayout, cache: Cache
) -> tuple[Tensor | int, ...]:
    sizes = attention.heads, attention.kv_heads, attention.head_size, attention.latent
    strides = cache.data.stride(0), cache.data.shape[2]
    return qkv, qkv.stride(0), *sizes, layout.positions, cache.keys, cache.depth, *strides


@inline
def head_of(args: Pointer, row: int, head: int) -> Pointer:
    return shifted(row_of(args[QKV], row, args[QKV_WIDTH]), head * args[HEAD_SIZE])


def _norm(norm: Norm | None) -> tuple[Tensor | None, float]:
    return (norm.weight, float(norm.eps)) if norm else (None, 0.0)


def rotate_and_store(
    qkv: Tensor, attention: Attention, layout: BatchLayout, cache: Cache
) -> Operation:
    norms = *_norm(attention.query_norm), *_norm(attention.value_norm)
    own = (*norms, attention.query_scales, 0 if attention.queries_only else attention.kv_heads)
    return _filling(compiled(_rotate_and_store, cache.form), qkv, attention, layout, cache, *own)


def store_latents(x: Tensor, attention: Attention, layout: BatchLayout, cache: Cache) -> Operation:
    return _filling(compiled(_store_latents, cache.form), x, attention, layout, cache)


def _filling(
    function: object,
    x: Tensor,
    attention: Attention,
    layout: BatchLayout,
    cache: Cache,
    *own: Tensor | float | None,
) -> Operation:
    rotary = attention.rotary, 0 if attention.rotary is None else attention.rotary.shape[1]
    shared = layout.slots, len(x), *rotary, *_norm(attention.key_norm)
    arguments = (*common(x, attention, layout, cache), *shared, *own)
    # Neighbouring rows write to the same lines of keys, so one thread takes a run of them.
    return Operation(function, ceil_div(len(x), BLOCK_SIZE), arguments, 4 * cache.depth)


@inline
def _rotate(args: Pointer, head: Pointer, position: int) -> None:
    half, angles = args[ROTARY_WIDTH] // 2, row_of(args[ROTARY], position, args[ROTARY_WIDTH])
    upper = shifted(head, half)
    for start in range(0, half, LANES):
        cos = load_before(angles, start, half, 0.0)
        sin = load_before(shifted(angles, half), start, half, 0.0)
        low, high = load_before(head, start, half, 0.0), load_before(upper, start, half, 0.0)
        store_before(head, start, half, low * cos - high * sin)
        store_before(upper, start, half, high * cos + low * sin)


@inline
def _quantize(head: Pointer, size: int, largest: float, is_fp8: bool) -> float:
    """Turn a head into its codes, as the values of signed bytes. Returns their scale."""
    peaks = faults = simd.splat(0.0)
    for start in range(0, size, LANES):
        vector = load_before(head, start, size, 0.0)
        peaks, faults = simd.larger(simd.absolute(vector), peaks), simd.fma(vector, 0.0, faults)
    scale = simd.largest(peaks) / np.float32(largest)
    for start in range(0, size, LANES):
        vector = load_before(head, start, size, 0.0) / max(scale, np.float32(1e-30))
        vector = simd.smaller(simd.larger(vector, -largest), largest)
        store_before(head, start, size, simd.fp8_codes(vector) if is_fp8 else simd.rounded(vector))
    # Codes cannot hold a NaN or an infinity, so a NaN goes on through the scale.
    return scale + simd.total(faults)  # type: ignore[no-any-return]


@inline
def _store_key(keys: Pointer, place: int, key: Pointer, size: int, converted: Pointer) -> None:
    for lane in range(0, size, LANES):
        store(converted, lane, load_before(key, lane, size, 0.0))
    for lane in range(size):
        keys[lane * BLOCK_SIZE + place] = converted[lane]


def _rotate_and_store(form: int) -> Task:
    QUERY_NORM, QUERY_EPS, VALUE_NORM, VALUE_EPS, QUERY_SCALES, STORED_HEADS = range(OWN, OWN + 6)
    element, is_scaled, is_fp8 = ELEMENTS[form], form in LARGEST_CODES, form == SCALED_FP8
    largest = LARGEST_CODES.get(form, 0.0)

    def task(args: Pointer, index: int, scratch: int) -> None:
        heads, kv_heads, size, depth = args[HEADS], args[STORED_HEADS], args[HEAD_SIZE], args[DEPTH]
        for row in range(index * BLOCK_SIZE, min((index + 1) * BLOCK_SIZE, args[ROWS])):
            position = pointer(args[POSITIONS], np.int32)[row]
            for head in range(heads + 2 * kv_heads):
                own, is_query, is_value = (
                    head_of(args, row, head),
                    head < heads,
                    head >= heads + kv_heads,
                )
                norm = QUERY_NORM if is_query else VALUE_NORM if is_value else KEY_NORM
                if args[norm]:
                    eps = QUERY_EPS if is_query else VALUE_EPS if is_value else KEY_EPS
                    normalise(own, own, size, args[norm], 0, as_float(args[eps]))
                if not is_value:
                    _rotate(args, own, position)
                if is_query and args[QUERY_SCALES]:
                    scale = pointer(args[QUERY_SCALES], np.float32)[position]
                    for lane in range(0, size, LANES):
                        store_before(own, lane, size, load_before(own, lane, size, 0.0) * scale)
            slot = pointer(args[SLOTS], np.int32)[row]
            start, place = args[KEYS] + slot // BLOCK_SIZE * args[BLOCK_BYTES], slot % BLOCK_SIZE
            for head in range(kv_heads):
                block = start + head * args[HEAD_BYTES]
                key, value = (
                    head_of(args, row, heads + head),
                    head_of(args, row, heads + kv_heads + head),
                )
                if is_scaled:
                    for own, scales in ((key, block + KEY_SCALES), (value, block + VALUE_SCALES)):
                        pointer(scales, np.float32)[place] = _quantize(own, size, largest, is_fp8)
                _store_key(pointer(block, element), place, key, size, pointer(scratch, element))
                for lane in range(0, size, LANES):
                    panel = (depth + lane // PANEL * PANEL) * BLOCK_SIZE
                    vector = load_before(value, lane, size, 0.0)
                    store(pointer(block, element), panel + place * PANEL + lane % PANEL, vector)

    return task


def _store_latents(form: int) -> Task:
    element, is_scaled, is_fp8 = ELEMENTS[form], form in LARGEST_CODES, form == SCALED_FP8
    largest = LARGEST_CODES.get(form, 0.0)

    def task(args: Pointer, index: int, scratch: int) -> None:
        size, latent = args[HEAD_SIZE], args[LATENT]
        for row in range(index * BLOCK_SIZE, min((index + 1) * BLOCK_SIZE, args[ROWS])):
            key, slot = head_of(args, row, 0), pointer(args[SLOTS], np.int32)[row]
            _rotate(args, key, pointer(args[POSITIONS], np.int32)[row])
            if args[KEY_NORM]:
                value = shifted(key, size - latent)
                normalise(value, value, latent, args[KEY_NORM], 0, as_float(args[KEY_EPS]))
            block, place = args[KEYS] + slot // BLOCK_SIZE * args[BLOCK_BYTES], slot % BLOCK_SIZE
            if is_scaled:
                pointer(block + KEY_SCALES, np.float32)[place] = _quantize(
                    key, size, largest, is_fp8
                )
            _store_key(pointer(block, element), place, key, size, pointer(scratch, element))

    return task
