"""Experts' biases, and four-bit codes with a table."""

import pytest
import torch

from tests.support import kernel_cases as cases
from tests.support.kernel_cases import PLAIN, agree, indices, poisoned
from triolet.kernels.interface import Routing, RoutingRule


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
