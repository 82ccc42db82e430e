"""Like kernel_cases.py, for each variant of attention and each type of cache."""

import random
from itertools import pairwise

import attrs
import torch

from tests.support.kernel_cases import PLAIN, agree, layout_of, poisoned
from triolet.kernels.interface import BLOCK_SIZE, KV_CODES, Attention, Norm
from triolet.kernels.plain_attention import PlainCache

# Heads, KV heads, head size and rotated width.
SHAPES = {
    "value-norm": (4, 2, 40, 40),
    "query-scales": (3, 1, 24, 12),
    "sinks": (8, 2, 64, 64),
    "sinks-window": (6, 2, 24, 24),
    "queries-only": (4, 2, 40, 20),
    "window": (2, 2, 32, 32),
    "head-256": (4, 1, 256, 64),
    "head-512": (2, 1, 512, 128),
    "latent": (5, 1, 8 + 40, 8),
    "latent-576": (16, 1, 64 + 512, 64),
}
VARIANTS = list(SHAPES)
TABLE = 6  # blocks for each sequence


def attention_of(variant):
    heads, kv_heads, size, rotated = SHAPES[variant]
    angles = torch.randn(256, rotated // 2)

    def norm(width=size):
        return Norm(torch.rand(width) + 0.5, 1e-6)

    fields = {
        "value-norm": {"query_norm": norm(), "key_norm": norm(), "value_norm": norm()},
        "query-scales": {"query_scales": torch.rand(256) + 0.5},
        "sinks": {"sinks": torch.tensor([-200, -3, 0, 1, 2, 3, 5, 200.0])},
        "sinks-window": {"sinks": 2 * torch.randn(heads), "window": 5, "soft_cap": 2.0},
        "queries-only": {"queries_only": True, "query_norm": norm(), "window": 33},
        "window": {"window": 18},
    }.get(variant, {})
    if "latent" in variant:
        fields = {"queries_only": True, "latent": size - rotated, "key_norm": norm(size - rotated)}
    rotary = torch.cat([angles.cos(), angles.sin()], dim=1)
    sizes = {"heads": heads, "kv_heads": kv_heads, "head_size": size}
    return Attention(**sizes, scale=size**-0.5, rotary=rotary, **fields)


def _store(backend, rows, attention, layout, cache):
    """Fill the cache from rows that have queries, keys and values. Returns what `attend` takes."""
    if not attention.queries_only:
        backend.rotate_and_store(rows, attention, layout, cache)
        return rows
    width = attention.heads * attention.head_size
    queries = rows[:, :width].clone()
    if attention.latent:
        latents = rows[:, width : width + attention.head_size].clone()
        backend.store_latents(latents, attention, layout, cache)
    else:
        backend.rotate_and_store(rows, attrs.evolve(attention, queries_only=False), layout, cache)
    backend.rotate_and_store(queries, attention, layout, cache)
    return queries


def _poisoned_cache(backend, blocks, attention, kv_dtype, width):
    cache = backend.new_cache(blocks, attention, kv_dtype)
    if not isinstance(cache, PlainCache):
        layout = layout_of(
            [(b, 0, BLOCK_SIZE) for b in range(blocks)], [[b] for b in range(blocks)]
        )
        _store(backend, poisoned(blocks * BLOCK_SIZE, width), attention, layout, cache)
    elif kv_dtype in KV_CODES:
        cache.key_scales[:] = cache.value_scales[:] = torch.nan
        cache.keys.view(torch.uint8)[:] = cache.values.view(torch.uint8)[:] = 0x7F  # NaN, in fp8
    else:
        cache.keys[:] = cache.values[:] = torch.nan
    return cache


def run_steps(backend, attention, kv_dtype, sequences, steps):
    """Each sequence's outputs. A step is a list of (sequence, start, end).

    Every slot starts as NaN, and a block that has left the window is swapped for one of NaN.
    """
    count = TABLE * len(sequences) + 1
    stale, *blocks = random.Random(0).sample(range(count), count)
    tables = [blocks[start : start + TABLE] for start in range(0, len(blocks), TABLE)]
    cache = _poisoned_cache(backend, count, attention, kv_dtype, sequences[0].shape[1])
    outputs = [[] for _ in sequences]
    for step in steps:
        for sequence, start, _ in step if attention.window else ():
            gone = max(0, start + 1 - attention.window) // BLOCK_SIZE
            tables[sequence][:gone] = [stale] * gone
        rows = torch.cat([sequences[sequence][start:end] for sequence, start, end in step])
        out, layout = (
            poisoned(len(rows), attention.heads * attention.value_size),
            layout_of(step, tables),
        )
        backend.attend(
            out, _store(backend, rows, attention, layout, cache), attention, layout, cache
        )
        for (sequence, _, _), part in zip(
            step, out.split([e - s for _, s, e in step]), strict=True
        ):
            outputs[sequence].append(part)
    return [torch.cat(parts) for parts in outputs]


def _sequences(attention, lengths):
    """Tokens and heads differ in size, so that one's scale will not do for another."""
    heads = attention.heads + 2 * attention.kv_heads
    sequences = [
        torch.randn(length, heads, attention.head_size) * (0.2 + torch.rand(length, heads, 1))
        for length in lengths
    ]
    sequences[0][1] = 0  # its scales are zero
    return [sequence.flatten(1) for sequence in sequences]


STEPS = [
    [(0, 0, 50), (1, 0, 1), (2, 0, 31)],
    [(2, 31, 32), (0, 50, 81), (1, 1, 4)],
    [(0, 81, 82), (1, 4, 5), (2, 32, 33)],
]
LENGTHS = [82, 5, 33]
# For Triton's interpreter, where each row is slow. A block still leaves a window of up to 18.
FEW_STEPS = [[(0, 0, 34)], [(1, 0, 2), (0, 34, 35)], [(0, 35, 36), (2, 0, 1)]]


def check_variant(kernels, variant, kv_dtype=torch.float32, steps=STEPS):
    attention = attention_of(variant)
    sequences = _sequences(attention, LENGTHS)

    def run(backend):
        return torch.cat(run_steps(backend, attention, kv_dtype, sequences, steps))

    if kv_dtype not in KV_CODES:
        agree(kernels, run, 1e-4 if kv_dtype == torch.float32 else 2e-3)
        return
    # A last bit can tip a number into the next code, so a few outputs may differ by a code's worth.
    errors = (run(kernels) - run(PLAIN)).abs()
    assert errors.mean() < max(2e-5, getattr(kernels, "tolerance", 0) / 2)
    assert errors.max() < 0.3


def check_same_bits(kernels, variant, kv_dtype):
    """A sequence gives the same bits in company, whole, and cut in other places."""
    attention = attention_of(variant)
    sequences = _sequences(attention, LENGTHS)
    expected = run_steps(kernels, attention, kv_dtype, sequences, STEPS)[0]
    for cuts in ([0, 82], [0, 1, 2, 17, 47, 48, 49, 82]):
        steps = [[(0, start, end)] for start, end in pairwise(cuts)]
        assert torch.equal(
            run_steps(kernels, attention, kv_dtype, sequences[:1], steps)[0], expected
        )
