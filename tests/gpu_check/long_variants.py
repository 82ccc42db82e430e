"""Each variant of attention and the delta rule at real shapes, as graphs, against plain torch.

Contexts are long enough to be split, and pools are large enough to need 64-bit addresses.
"""

import random
from functools import partial

import attrs
import torch

from tests.gpu_check.models import open_backend
from tests.gpu_check.report import REPORT
from tests.kernels.gpu.family_launches import ATTENTIONS
from tests.support.kernel_cases import layout_of
from tests.support.kernel_cases_recurrence import Piece, layout_with_states
from triolet.arithmetic import ceil_div
from triolet.kernels.interface import BLOCK_SIZE, KV_CODES, DeltaRule
from triolet.kernels.plain import PlainKernels

TOLERANCE = {torch.bfloat16: 0.03, torch.float32: 1e-4}  # of the length of a head's result
VARIANTS = ("Qwen3.5-35B", "gpt-oss", "gpt-oss, full", "Gemma 4 31B, full", "DeepSeek-V3")


def run(rehearsal):
    torch.manual_seed(0)
    cases = {"delta rule": partial(delta_error, rehearsal=rehearsal)}
    with open_backend(rehearsal) as backend:
        kernels = backend.kernels
        for name in ["gpt-oss"] if rehearsal else VARIANTS:
            for kv in [torch.int8] if rehearsal else [kernels.dtype, *KV_CODES]:
                given = {"variant": ATTENTIONS[name], "kv": kv, "rehearsal": rehearsal}
                cases[f"{name}, {kv}"] = partial(attention_error, **given)
        for name, measure in cases.items():
            with REPORT.case(name) as figures:
                figures["error"] = error = measure(kernels)
                assert error <= TOLERANCE[kernels.dtype], f"off by {error:.2%}"
    return REPORT.figures


def attention_error(kernels, variant, kv, rehearsal):
    """Of `attend` alone, so both back ends read the same codes. Unused slots hold NaN."""
    context, chunk, device = *((160, 3) if rehearsal else (16384, 300)), kernels.device
    layer = attrs.evolve(variant, heads=2, kv_heads=1) if rehearsal else variant
    sinks = None if layer.sinks is None else 4 + torch.randn(layer.heads, device=device)
    # Sharp, since an even mean of so many values would be near zero, whichever were read.
    layer = attrs.evolve(layer, scale=3 * layer.head_size**-0.5, sinks=sinks)
    lengths = [context, *range(17, 40 if rehearsal else 600, 31)]
    used = sum(ceil_div(length, BLOCK_SIZE) for length in lengths)
    pool = used + (0 if rehearsal else 2**31 // (BLOCK_SIZE * layer.kv_heads * layer.head_size))
    free = iter(random.Random(0).sample(range(pool - used, pool), used))
    tables = [[next(free) for _ in range(0, length, BLOCK_SIZE)] for length in lengths]
    spans = [(index, length - 1, length) for index, length in enumerate(lengths)]
    mixed = [*spans[1:], (0, context - chunk, context)]

    seen = [(i, max(0, start + 1 - (layer.window or end)), end) for i, start, end in mixed]
    cache, slots = kernels.new_cache(pool, layer, kv), layout_of(seen, tables).slots.to(device)
    _fill(cache.keys, cache.key_scales, slots)
    if not layer.latent:
        _fill(cache.values, cache.value_scales, slots)

    errors, plain = [], PlainKernels(device, torch.float32)
    for step in (spans[:1], spans, mixed):
        layout = _moved(attrs.evolve(layout_of(step, tables), max_length=context), device)
        rows = len(layout.positions)
        qkv = torch.randn(rows, layer.heads * layer.head_size, device=device).to(kernels.dtype)
        out = qkv.new_empty(rows, layer.heads * layer.value_size)
        replay = kernels.capture(partial(kernels.attend, out, qkv, layer, layout, cache))
        expected = out.fill_(torch.nan).float().clone()
        replay()
        plain.attend(expected, qkv, layer, layout, cache)
        errors.append(_error(out, expected, layer.value_size))
    return torch.stack(errors).max().item()


def _fill(data, scales, slots):
    """Numbers of about 1 in these slots, and NaN in the others."""
    heads = torch.randn(len(slots), *data.shape[1:], device=data.device)
    if scales is None:
        data.fill_(torch.nan)[slots] = heads.to(data.dtype)
        return
    largest = KV_CODES[data.dtype]
    scales.fill_(torch.nan)[slots] = scale = heads.abs().amax(dim=2) / largest
    codes = (heads / scale[..., None]).clamp(-largest, largest).to(data.dtype)
    data.view(torch.uint8).fill_(0x7F)[slots] = codes.view(torch.uint8)


def delta_error(kernels, rehearsal):
    """A long prompt with snapshots, beside more prompts than have programs, drafts and decoding."""
    heads, size, longest, others = (2, 16, 70, 2) if rehearsal else (32, 128, 2000, 16)
    draw = partial(torch.randn, device=kernels.device)
    sizes = {"key_heads": heads // 2, "value_heads": heads, "key_size": size, "value_size": size}
    rule = DeltaRule(**sizes, rates=-(2 * draw(heads) - 4).exp(), biases=draw(heads))
    first, count = 0 if rehearsal else 2**31 // (heads * size * size), others + 3
    snapshots = {16: first + others + 1, longest // 32 * 16: first + others + 2}
    pieces = [Piece(i, 0, 1 + i * i // 2, first + i, first + i) for i in range(others)]
    pieces.append(Piece(others, 0, longest, -1, first + others, snapshots))
    layout = _moved(layout_with_states(pieces, padding=3), kernels.device)
    rows = len(layout.positions)
    given, gates = (draw(rows, n * heads).to(kernels.dtype) for n in (2 * size, 2))
    states, start = draw(first + count, heads, size, size), draw(count, heads, size, size)
    qkv, out = given.clone(), given.new_empty(rows, heads * size)

    def results(operation):
        qkv.copy_(given), out.fill_(torch.nan), states[first:].copy_(start)
        operation()
        return out[:-3].clone(), states[first:].clone()

    arguments = out, qkv, gates, rule, layout, states
    ours = results(kernels.capture(partial(kernels.delta_rule, *arguments)))
    expected = results(partial(PlainKernels(kernels.device, kernels.dtype).delta_rule, *arguments))
    # By row, since one head's result can cancel to almost nothing.
    errors = _error(ours[0], expected[0], heads * size), _error(ours[1], expected[1], size * size)
    return torch.stack(errors).max().item()


def _error(ours, expected, width):
    ours, expected = (each.float().view(-1, width) for each in (ours, expected))
    return ((ours - expected).norm(dim=1) / expected.norm(dim=1)).max()


def _moved(value, device):
    if attrs.has(type(value)):
        fields = attrs.asdict(value, recurse=False).items()
        return type(value)(**{name: _moved(field, device) for name, field in fields})
    return value.to(device) if torch.is_tensor(value) else value
