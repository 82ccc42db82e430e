"""Gates, routing rules, the variants of attention and recurrences, against plain torch."""

import pytest
import torch

from tests.support import kernel_cases_attention as attention
from tests.support import kernel_cases_recurrence as recurrence
from tests.support import kernel_cases_rowwise as rowwise

HAS_GPU = torch.cuda.is_available()
FULL, HALF = "triton-float32", "triton-float16-fixed"
on_triton = pytest.mark.parametrize(
    "kernels", [FULL, HALF, *["triton-bfloat16"] * HAS_GPU], indirect=True
)


@on_triton
def test_activations_gates_and_sums(kernels):
    rowwise.check_activate(kernels)
    rowwise.check_add(kernels)
    for activation in rowwise.ACTIVATIONS:
        rowwise.check_gate(kernels, activation)


@pytest.mark.parametrize("kernels", [FULL], indirect=True)
@pytest.mark.parametrize("rule", rowwise.ROUTING_RULES)
def test_routing(kernels, rule):
    rowwise.check_route(kernels, rule)


@on_triton
@pytest.mark.parametrize("kv", [torch.float32, torch.int8, torch.float8_e4m3fn], ids=str)
@pytest.mark.parametrize("variant", attention.VARIANTS)
def test_attention(kernels, variant, kv):
    attention.check_variant(kernels, variant, kv)


@on_triton
@pytest.mark.parametrize("layer", [recurrence.convolution, recurrence.delta_net])
def test_recurrence(kernels, layer):
    recurrence.check_recurrence(kernels, layer())
