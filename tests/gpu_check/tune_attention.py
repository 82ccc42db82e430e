"""Attention's tiles, stages and splits at Qwen3-8B's shape, beside SDPA and the roofline.

SDPA gets its keys in one piece, and one call for each length.
"""

import json
from collections import Counter
from functools import partial

import attrs
import torch
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

from tests.gpu_check.sweeping import Trial, copies_for, sweep_all
from tests.gpu_check.timings import DEVICE, DTYPE, HAS_GPU, kernels
from tests.support.kernel_cases import layout_of
from triolet.kernels.gpu.attention import PagedAttention
from triolet.kernels.gpu.attention_tiles import default_tiles
from triolet.kernels.interface import BLOCK_SIZE, Attention

QWEN3_8B, QWEN3_30B_A3B, TINY = (32, 8, 128), (32, 4, 128), (2, 1, 16)
SHORT = {
    "waves": (0, 1, 2, 3, 4, 8),
    "stages": (2, 3, 4, 5),
    "keys": (32, 64, 128),
    "warps": (2, 4, 8),
    "fewest_keys": (64, 128, 256),
}
TALL = {
    "waves": (0, 1, 2, 4),
    "keys": (32, 64, 128),
    "stages": (2, 3, 4, 5),
    "lines": (64, 128),
    "warps": (4, 8),
}
VARIED = [(1, 256 * (1 + index % 8)) for index in range(255)]
# The heads, the tile to tune, and each sequence's rows and length.
CASES = {
    "decode 1 x 1k": (QWEN3_8B, "short", [(1, 1024)]),
    "decode 1 x 32k": (QWEN3_8B, "short", [(1, 32768)]),
    "decode 64 x 2k": (QWEN3_8B, "short", [(1, 2048)] * 64),
    "decode 255 varied and 1 x 32k": (QWEN3_8B, "short", [*VARIED, (1, 32768)]),
    "verify 16 x 4 rows over 4k": (QWEN3_8B, "short", [(4, 4096)] * 16),
    "prefill 4k": (QWEN3_8B, "tall", [(4096, 4096)]),
    "prefill 128 rows over 32k": (QWEN3_8B, "tall", [(128, 32768)]),
    "mixed 255 varied and 512 rows": (QWEN3_8B, "short", [*VARIED, (512, 2048)]),
    "MoE decode 64 x 2k": (QWEN3_30B_A3B, "short", [(1, 2048)] * 64),
}
REHEARSAL = {"decode": (TINY, "short", [(1, 16)]), "prefill": (TINY, "tall", [(9, 16)])}

random = partial(torch.randn, dtype=DTYPE, device=DEVICE)


def scattered_layout(sequences):
    counts = [length // BLOCK_SIZE for _, length in sequences]
    tables = [part.tolist() for part in torch.randperm(sum(counts)).split(counts)]
    spans = [(index, length - rows, length) for index, (rows, length) in enumerate(sequences)]
    layout = layout_of(spans, tables)
    fields = attrs.asdict(layout, recurse=False).items()
    moved = {name: value.to(DEVICE) for name, value in fields if torch.is_tensor(value)}
    return attrs.evolve(layout, **moved, max_length=32768)


def sdpa_of(attention, sequences, copies):
    calls = []
    for (rows, length), count in Counter(sequences).items():
        queries = random(count, attention.heads, rows, attention.head_size)
        both = random(copies, 2, count, attention.kv_heads, length, attention.head_size)
        mask = causal_lower_right(rows, length) if rows > 1 else None
        calls.append((queries, both, mask))

    def run(index):
        for queries, both, mask in calls:
            scaled_dot_product_attention(queries, *both[index], mask, enable_gqa=True)

    return run


def trial_of(shape, tuned, sequences, choices):
    (heads, kv_heads, size), backend = shape, kernels()
    attention = Attention(heads=heads, kv_heads=kv_heads, head_size=size, scale=size**-0.5)
    layout, tokens = scattered_layout(sequences), sum(length for _, length in sequences)
    read_bytes = 2 * tokens * kv_heads * size * DTYPE.itemsize
    copies = copies_for(read_bytes)
    caches = [backend.new_cache(tokens // BLOCK_SIZE, attention, DTYPE) for _ in range(copies)]
    for cache in caches:
        cache.keys.normal_(), cache.values.normal_()
    qkv, out = (random(len(layout.positions), n * size) for n in (heads + 2 * kv_heads, heads))
    usual = default_tiles(backend.card, attention, DTYPE.itemsize, fixed=False)

    def run(tile, index):
        tiles = attrs.evolve(usual, **{tuned: tile})
        attend = PagedAttention(backend.card, backend.workspace, tiles)
        attend(out, qkv, attention, layout, caches[index])

    seen = sum(rows * (length - (rows - 1) / 2) for rows, length in sequences)
    return Trial(
        default=getattr(usual, tuned),
        choices=choices or {"short": SHORT, "tall": TALL}[tuned],
        run=run,
        copies=copies,
        out=out,
        peers={"sdpa": sdpa_of(attention, sequences, copies)},
        read_bytes=read_bytes,
        flops=4 * seen * heads * size,
    )


def run(rehearsal: bool) -> dict:
    cases, choices = (REHEARSAL, {"waves": (0,)}) if rehearsal else (CASES, None)
    return sweep_all({name: partial(trial_of, *case, choices) for name, case in cases.items()})


if __name__ == "__main__":
    print(json.dumps(run(rehearsal=not HAS_GPU), indent=1))
