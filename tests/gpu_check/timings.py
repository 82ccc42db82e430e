"""Kernel timings: our paged attention beside torch's, which gets its keys in one piece."""

import time
from functools import partial

import attrs
import torch
from torch.nn.functional import scaled_dot_product_attention

from tests.support.kernel_cases import layout_of
from triolet.kernels.gpu.backend import TritonKernels
from triolet.kernels.interface import BLOCK_SIZE, Attention

HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
DTYPE = torch.bfloat16 if HAS_GPU else torch.float32


def kernels():
    is_hopper = HAS_GPU and torch.cuda.get_device_capability()[0] == 9
    return TritonKernels(DEVICE, DTYPE, False, is_hopper)


def seconds(run, repeats=20 if HAS_GPU else 1):
    """As a graph, so that launching is not what is timed."""
    replay = kernels().capture(lambda: [run() for _ in range(repeats)])
    finish = torch.cuda.synchronize if HAS_GPU else lambda: None
    replay()
    finish()
    began = time.perf_counter()
    replay()
    finish()
    return (time.perf_counter() - began) / repeats


def read_bandwidth():
    block = torch.ones(2**30 if HAS_GPU else 2**20, device=DEVICE)
    return block.nbytes / seconds(block.sum)


def time_attention(config, batches, length):
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    size, backend = config["head_dim"], kernels()
    attention = Attention(heads=heads, kv_heads=kv_heads, head_size=size, scale=size**-0.5)
    random = partial(torch.randn, dtype=DTYPE, device=DEVICE)
    for batch, rows, context in [*((n, 1, length) for n in batches), (1, 4 * length, 4 * length)]:
        tables = torch.randperm(batch * context // BLOCK_SIZE).view(batch, -1).tolist()
        layout = layout_of([(index, context - rows, context) for index in range(batch)], tables)
        fields = attrs.asdict(layout).items()
        moved = {name: value.to(DEVICE) for name, value in fields if torch.is_tensor(value)}
        layout = attrs.evolve(layout, **moved, max_length=context)
        cache = backend.new_cache(batch * context // BLOCK_SIZE, attention, DTYPE)
        cache.keys.normal_(), cache.values.normal_()
        qkv, out = (
            random(batch * rows, (heads + 2 * kv_heads) * size),
            random(batch * rows, heads * size),
        )
        ours = seconds(partial(backend.attend, out, qkv, attention, layout, cache))
        whole = random(batch, heads, rows, size), *random(2, batch, kv_heads, context, size)
        theirs = seconds(
            partial(scaled_dot_product_attention, *whole, is_causal=rows > 1, enable_gqa=True)
        )
        figures = f"{ours * 1e6:.0f} us, torch {theirs * 1e6:.0f} us"
        print(f"Attention of {batch} x {rows} rows over {context} tokens: {figures}")
