"""Gates, routing rules, variants of attention and recurrences, on the CPU kernels."""

import platform

import attrs
import pytest
import torch

from tests.support import kernel_cases_attention as attention
from tests.support import kernel_cases_recurrence as recurrence
from tests.support import kernel_cases_rowwise as rowwise
from tests.support.kernel_cases import agree, layout_of, poisoned
from tests.support.kernel_cases_recurrence import Piece
from triolet.kernels.interface import KV_CODES, Attention

pytestmark = pytest.mark.parametrize("kernels", ["numba"], indirect=True)

LAYERS = {
    "convolution": recurrence.convolution,
    "wide-convolution": lambda: recurrence.convolution(channels=1100, taps=3),
    "delta-net": recurrence.delta_net,
    "delta-net-128": lambda: recurrence.delta_net(2, 2, 128, 128),
    "narrow-delta-net": lambda: recurrence.delta_net(1, 3, 5, 7),
}


def test_activations_gates_and_sums(kernels):
    rowwise.check_activate(kernels)
    rowwise.check_add(kernels)
    for activation in rowwise.ACTIVATIONS:
        rowwise.check_gate(kernels, activation)


@pytest.mark.parametrize("rule", rowwise.ROUTING_RULES)
def test_routing(kernels, rule):
    rowwise.check_route(kernels, rule)
    routing = rowwise.run_route(kernels, poisoned(1, 42), rowwise.routing_rule(rule, 42, True), 5)
    assert len(set(routing.experts[0].tolist()) & set(range(42))) == 5
    assert routing.weights.isnan().all()


@pytest.mark.parametrize("kv_dtype", [torch.float32, torch.float16, *KV_CODES], ids=str)
@pytest.mark.parametrize("variant", attention.VARIANTS)
def test_attention(kernels, variant, kv_dtype):
    attention.check_variant(kernels, variant, kv_dtype)
    attention.check_same_bits(kernels, variant, kv_dtype)


@pytest.mark.parametrize("heads", [3, 50, 128])
def test_latent_attention_over_several_pieces_of_the_cache_and_tasks_of_heads(kernels, heads):
    layer = attrs.evolve(attention.attention_of("latent"), heads=heads, rotary=None)
    latents, queries = torch.randn(290, 48), torch.randn(290, heads * 48)

    def run(backend, start=250):
        def layout(start):
            whole = layout_of([(0, start, 290)], [range(19, 0, -1)])
            return attrs.evolve(whole, max_length=290)

        cache, out = backend.new_cache(20, layer, torch.float32), poisoned(290 - start, heads * 40)
        backend.store_latents(latents.clone(), layer, layout(0), cache)
        backend.attend(out, queries[start:], layer, layout(start), cache)
        return out

    assert torch.equal(agree(kernels, run)[-1:], run(kernels, start=289))


def read_back(kernels, values, kv_dtype):
    """Each row is a sequence of one token, whose attention gives its value."""
    rows, size = values.shape
    layer = Attention(heads=1, kv_heads=1, head_size=size, scale=1)
    layout = layout_of([(row, 0, 1) for row in range(rows)], [[row] for row in range(rows)])
    qkv, out = torch.cat([torch.ones(rows, 2 * size), values], dim=1), poisoned(rows, size)
    cache = kernels.new_cache(rows, layer, kv_dtype)
    kernels.rotate_and_store(qkv, layer, layout, cache)
    kernels.attend(out, qkv, layer, layout, cache)
    return out


@pytest.mark.parametrize("kv_dtype", KV_CODES, ids=str)
def test_a_quantized_cache_rounds_to_the_nearest_code_and_ties_to_even(kernels, kv_dtype):
    codes = torch.arange(256, dtype=torch.uint8).view(kv_dtype).float()
    codes = codes[codes.abs() <= KV_CODES[kv_dtype]].unique()
    values = torch.cat([codes[:-1].lerp(codes[1:], part) for part in (0, 0.49, 0.5, 0.51, 1)])
    expected = (values.round() if kv_dtype == torch.int8 else values).to(kv_dtype).float()
    assert torch.equal(read_back(kernels, values[None], kv_dtype)[0], expected)


@pytest.mark.parametrize("kv_dtype", KV_CODES, ids=str)
def test_a_quantized_cache_hides_no_nan_or_infinity(kernels, kv_dtype):
    values = torch.ones(4, 20)
    values[:3, 17] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    out = read_back(kernels, values, kv_dtype)
    assert out[:3].isnan().all()
    torch.testing.assert_close(out[3], values[3])


@pytest.mark.parametrize("layer", LAYERS)
def test_recurrence(kernels, layer):
    recurrence.check_recurrence(kernels, LAYERS[layer]())
    recurrence.check_same_bits(kernels, LAYERS[layer]())


@pytest.mark.skipif(platform.machine() != "x86_64", reason="denormals are slow only there")
def test_a_fading_state_holds_no_denormals_and_the_caller_keeps_its_own(kernels):
    layer = recurrence.delta_net(1, 1, 16, 16)  # it fades by 1 / e a row
    rows = torch.randn(95, layer.inputs)
    rows[1:, 16:32] = 0  # no key writes to it again
    for length, is_gone in ((60, False), (95, True)):
        _, states = recurrence.run_steps(kernels, layer, [rows], [[Piece(0, 0, length, -1, 0)]])
        assert (states[0] == 0).all() == is_gone
    assert torch.tensor(1e-30) * 1e-10 > 0
