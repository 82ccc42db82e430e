"""Experts' biases, and four-bit codes with a table."""

import pytest
import torch

from tests.support import kernel_cases as cases
from tests.support.kernel_cases import PLAIN, TABLE_FORMS, agree, indices, poisoned, with_table
from triolet.kernels.interface import Routing, RoutingRule
from triolet.kernels.plain import dequantize


def product(backend, x, weight, bias=None):
    out = poisoned(len(x), len(weight.codes))
    backend.matmul(out, x, backend.pack(weight, bias))
    return out


def check_experts(kernels, weights, rows):
    outputs, inputs = getattr(weights[0], "codes", weights[0]).shape
    x, biases = cases.random_inputs(rows, inputs), torch.randn(len(weights), outputs)
    routing = Routing(
        experts=indices([[0, 0]] * rows),
        weights=poisoned(rows, 2),
        pairs=indices([0] * 2 * rows),
        starts=indices([0] * (len(weights) + 1)),
    )
    PLAIN.route(routing, torch.randn(rows, len(weights)), RoutingRule())

    def run(backend):
        out = poisoned(2 * rows, outputs)
        backend.expert_matmul(out, x, backend.pack_experts(weights, biases), routing)
        return out

    agree(kernels, run)


@pytest.mark.parametrize(("form", "rows", "inputs"), [("bfloat16", 9, 40), ("int4", 1, 1024)])
def test_each_expert_adds_its_own_bias_once(kernels, form, rows, inputs):
    """With 1,024 inputs, Triton splits them between programs."""
    check_experts(kernels, [cases.random_weight(form, 40, inputs) for _ in range(3)], rows)


@pytest.mark.parametrize("form", TABLE_FORMS)
@pytest.mark.parametrize("kernels", ["numba", "triton-float16-fixed"], indirect=True)
def test_a_table_gives_exact_values(kernels, form):
    weight = with_table(form, 40, 48)
    weight.output_scales.fill_(1)
    if form == "nvfp4":  # every scale that is not NaN, subnormal ones included
        weight.scales.view(torch.uint8).view(-1).copy_(torch.arange(120) * 127 // 120)
    elif form == "uneven":  # so that products fit float16
        weight.scales.copy_(weight.scales.to(torch.float8_e4m3fn))
    assert torch.equal(product(kernels, torch.eye(48), weight), dequantize(weight).T)


@pytest.mark.parametrize("form", TABLE_FORMS)
@pytest.mark.parametrize("kernels", ["numba"], indirect=True)
def test_a_table_gives_the_same_bits_at_every_tile_height(kernels, form):
    weight, x, bias = with_table(form, 70, 100), torch.randn(25, 100), torch.randn(70)
    together = agree(kernels, lambda backend: product(backend, x, weight, bias))
    for rows in range(1, 14):
        assert torch.equal(product(kernels, x[-rows:], weight, bias), together[-rows:])


@pytest.mark.parametrize(("form", "group"), [("nvfp4", 16), ("mxfp4", 32), ("nvfp4", 160)])
def test_experts_with_a_table(kernels, form, group):
    check_experts(kernels, [with_table(form, 40, 150, group) for _ in range(3)], 5)


@pytest.mark.parametrize("form", TABLE_FORMS)
@pytest.mark.parametrize("kernels", ["triton-float32"], indirect=True)
def test_a_table_that_is_written_out_for_cublas(kernels, form):
    weight, x = with_table(form, 40, 150), torch.randn(513, 150)
    agree(kernels, lambda backend: product(backend, x, weight))
