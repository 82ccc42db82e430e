"""Shows a layer's fused queries, keys and values as three tensors, which are runs of its rows."""

import attrs
from gguf import GGML_QUANT_SIZES

from triolet.model.checkpoint.gguf.header import Header, TensorInfo
from triolet.model.errors import LoadError


def split_qkv(header: Header, gated: bool) -> Header:
    """If attention is `gated`, a query has a gate beside it, and so twice the rows."""
    tensors = dict(header.tensors)
    for name, info in header.tensors.items():
        layer, is_fused, ending = name.partition(".attn_qkv.")
        # A recurrent layer has a tensor of this name too, but not this one.
        if not is_fused or (out := tensors.get(f"{layer}.attn_output.weight")) is None:
            continue
        queries = out.shape[-1] * (1 + gated)
        keys, left_over = divmod(info.shape[0] - queries, 2)
        is_in_blocks = len(info.shape) == 1 and GGML_QUANT_SIZES[info.type][0] > 1
        if keys < 1 or left_over or is_in_blocks:
            raise LoadError(f"{name} is not {queries} rows of queries, and then keys and values")
        del tensors[name]
        parts = {"q": (0, queries), "k": (queries, keys), "v": (queries + keys, keys)}
        for part, rows in parts.items():
            if (own := f"{layer}.attn_{part}.{ending}") in tensors:
                raise LoadError(f"the GGUF file has both {name} and {own}")
            tensors[own] = _rows_of(info, *rows)
    return attrs.evolve(header, tensors=tensors)


def _rows_of(info: TensorInfo, start: int, count: int) -> TensorInfo:
    offset = info.offset + start * (info.size // info.shape[0])
    return attrs.evolve(info, offset=offset, shape=(count, *info.shape[1:]))
