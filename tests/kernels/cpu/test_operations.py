"""Gates, routing rules, variants of attention and recurrences, on the CPU kernels."""

import platform

import pytest
import torch

from tests.support import kernel_cases_attention as attention
from tests.support import kernel_cases_recurrence as recurrence
from tests.support import kernel_cases_rowwise as rowwise
from tests.support.kernel_cases import poisoned
from tests.support.kernel_cases_recurrence import Piece
from triolet.kernels.interface import KV_CODES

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
