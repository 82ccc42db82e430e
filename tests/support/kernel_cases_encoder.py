"""Like kernel_cases.py, for attention that looks ahead and for pooling."""

import attrs
import torch

from tests.support.kernel_cases import agree, indices, layout_of, poisoned
from triolet.kernels.interface import Attention

WINDOWS = [None, 1, 6]


def check_looking_ahead(kernels, window, lengths=(37, 1, 18)):
    """Whole texts, and then a part of one that sees only so far, as in an image."""
    layer = Attention(heads=2, kv_heads=2, head_size=24, scale=0.2, window=window)
    tables = [[7, 2, 4], [0, 1, 3], [8, 6, 5]]
    whole = layout_of([(text, 0, length) for text, length in enumerate(lengths)], tables)
    whole = attrs.evolve(whole, ends=indices([n for n in lengths for _ in range(n)]))
    part = attrs.evolve(layout_of([(0, 10, 17)], tables), ends=indices([11, 12, *[33] * 5]))
    qkv = torch.randn(sum(lengths), 3 * 48)

    def run(backend):
        cache, outputs = backend.new_cache(9, layer, kernels.dtype), []
        every_slot = layout_of([(text, 0, 48) for text in range(3)], tables)
        backend.rotate_and_store(poisoned(144, 3 * 48), layer, every_slot, cache)
        backend.rotate_and_store(qkv.clone(), layer, whole, cache)
        for layout, rows in ((whole, qkv), (part, qkv[10:17])):
            outputs.append(poisoned(len(rows), 48))
            backend.attend(outputs[-1], rows, layer, layout, cache)
        return outputs

    first_text = agree(kernels, run)[0][: lengths[0]]
    if window is None:
        q, k, v = qkv[: lengths[0]].view(-1, 3, 2, 24).permute(1, 2, 0, 3)
        expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, scale=0.2)
        torch.testing.assert_close(
            first_text, expected.transpose(0, 1).flatten(1), atol=0.05, rtol=0
        )


def check_pool(kernels, largest, width=70):
    x, weights = torch.randn(45, width) - 2, torch.rand(45)
    x[3], weights[3], weights[40:42] = torch.nan, 0, 0
    starts = indices([0, 39, 40, 40, 42, 45])

    def run(backend):
        out = torch.ones(5, width + 3)
        backend.pool(out[:, 2:-1], x, weights, starts, largest)
        return out

    assert not agree(kernels, run)[2:4, 2:-1].any()
