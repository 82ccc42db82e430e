"""The attention kernel at head size 128 over 32k tokens, against its definition in float32."""

import random

import attrs
import torch

from tests.gpu_check.models import open_backend
from tests.gpu_check.report import REPORT
from tests.support.kernel_cases import layout_of
from triolet.kernels.interface import BLOCK_SIZE, Attention

SIZE = 128
TOLERANCE = {torch.bfloat16: 0.02, torch.float32: 1e-4}  # of the length of a head's output
SHARPNESS = 3  # an even mean of so many values would be near zero, whichever were read


def run(rehearsal):
    torch.manual_seed(0)
    heads, kv_heads, context, chunk, others = (
        (4, 2, 160, 20, 2) if rehearsal else (32, 8, 32768, 500, 47)
    )
    # On a card, the last blocks begin past element 2**31.
    pool = 64 if rehearsal else 2**31 // (BLOCK_SIZE * kv_heads * SIZE) + 8192
    lengths = [context, *(17 + 13 * index for index in range(others))]
    short = [(index, length - 1, length) for index, length in enumerate(lengths)][1:]
    last, tail = (0, context - 1, context), (0, context - chunk, context)
    steps = {
        "decode alone": [last],
        "decode beside short ones": [*short, last],
        "a chunk": [tail],
        "a chunk beside decodes": [*short, tail],
        "decode beside a prompt": [last, (1, 0, lengths[1])],
    }
    whole = Attention(heads=heads, kv_heads=kv_heads, head_size=SIZE, scale=SIZE**-0.5)
    with open_backend(rehearsal) as backend:
        stored = _Stored(backend.kernels, whole, lengths, pool)
        for window in (None, context // 8):
            for name, spans in steps.items():
                with REPORT.case(f"{name}, window {window}") as figures:
                    figures["error"] = error = stored.error(spans, window)
                    assert error <= TOLERANCE[backend.kernels.dtype], f"off by {error:.2%}"
    return REPORT.figures


class _Stored:
    """Random sequences whose keys and values are in scattered blocks of a cache."""

    def __init__(self, kernels, attention, lengths, pool):
        self._kernels, self._attention, self._context = kernels, attention, max(lengths)
        free = iter(random.Random(0).sample(range(pool), pool))
        self._tables = [[next(free) for _ in range(0, n, BLOCK_SIZE)] for n in lengths]
        self._cache = kernels.new_cache(pool, attention, kernels.dtype)
        width = (attention.heads + 2 * attention.kv_heads) * SIZE
        qkv = torch.randn(sum(lengths), width, device=kernels.device, dtype=kernels.dtype)
        qkv[:, : attention.heads * SIZE] *= SHARPNESS
        self._sequences = qkv.split(lengths)
        layout = self._layout([(index, 0, length) for index, length in enumerate(lengths)])
        kernels.rotate_and_store(qkv.clone(), attention, layout, self._cache)

    def error(self, spans, window):
        attention = attrs.evolve(self._attention, window=window)
        qkv = torch.cat([self._sequences[index][start:end] for index, start, end in spans])
        out = qkv.new_full((len(qkv), attention.heads * SIZE), torch.nan)
        self._kernels.attend(out, qkv, attention, self._layout(spans), self._cache)
        expected = torch.cat([self._expected(*span, attention) for span in spans])
        difference = out.view_as(expected).float() - expected
        return (difference.norm(dim=-1) / expected.norm(dim=-1)).max().item()

    def _expected(self, index, start, end, attention):
        heads, kv_heads = attention.heads, attention.kv_heads
        rows = self._sequences[index][:end].view(end, -1, SIZE)
        queries, keys, values = rows.split([heads, kv_heads, kv_heads], dim=1)
        positions = torch.arange(end, device=rows.device)
        back = positions[start:, None] - positions
        hidden, outputs = (back < 0) | (back >= (attention.window or end)), []
        for head in range(heads):
            own = head * kv_heads // heads
            scores = attention.scale * queries[start:, head].float() @ keys[:, own].float().T
            outputs.append(
                scores.masked_fill(hidden, -torch.inf).softmax(1) @ values[:, own].float()
            )
        return torch.stack(outputs, dim=1)

    def _layout(self, spans):
        layout = layout_of(spans, self._tables)
        fields, device = attrs.asdict(layout, recurse=False).items(), self._kernels.device
        moved = {name: value.to(device) for name, value in fields if torch.is_tensor(value)}
        return attrs.evolve(layout, **moved, max_length=self._context)
