"""16-bit weights that are multiplied as integers."""

import pytest
import torch

from tests.support import kernel_cases as cases
from tests.support.kernel_cases import PLAIN, indices, poisoned
from triolet.kernels.cpu.backend import open_cpu_kernels
from triolet.kernels.cpu.target import TARGET
from triolet.kernels.interface import Routing, RoutingRule

pytestmark = pytest.mark.skipif(not TARGET.prefers_int16, reason="they stay floats here")


@pytest.fixture
def kernels():
    torch.manual_seed(0)
    with open_cpu_kernels(threads=3, rounds=True) as opened:
        yield opened


def product(kernels, x, weight, bias=None):
    out = poisoned(len(x) + 1, len(weight) + 3)
    kernels.matmul(out[:-1, :-3], x, kernels.pack(weight, bias))
    assert out[-1].isnan().all()
    assert out[:, -3:].isnan().all()
    return out[:-1, :-3]


def assert_near(ours, expected):
    assert ((ours - expected).norm(dim=1) <= 2e-4 * expected.norm(dim=1)).all()


def check_rows(kernels, form, inputs):
    weight, bias = cases.random_weight(form, 70, inputs), torch.randn(70)
    x = torch.randn(131, inputs) * torch.logspace(-12, 12, 131)[:, None]
    assert_near(product(kernels, x, weight), x @ weight.float().T)
    together = product(kernels, x, weight, bias)
    assert_near(together, x @ weight.float().T + bias)
    for rows in range(1, 14):
        assert torch.equal(product(kernels, x[60:][:rows], weight, bias), together[60:][:rows])


@pytest.mark.parametrize(
    ("form", "inputs"), [("bfloat16", 5), ("float16", 300), ("bfloat16", 4100)]
)
def test_a_row_is_near_float32_and_has_the_same_bits_in_any_batch(kernels, form, inputs):
    check_rows(kernels, form, inputs)


def test_no_sum_overflows_when_a_row_is_parallel_to_the_weights(kernels):
    """Every bfloat16 from 1 to 2, in runs of every length up to a group's and beyond."""
    sizes, runs = 1 + torch.arange(128) / 128, torch.ones(130, 130).tril()
    weight = (sizes[:, None, None] * runs).flatten(0, 1).bfloat16()
    x = torch.cat([runs, -runs])
    torch.testing.assert_close(product(kernels, x, weight), x @ weight.float().T, rtol=3e-4, atol=0)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf, -torch.inf])
def test_a_fault_reaches_its_row_or_its_column_and_nothing_else(kernels, fault):
    x, weight = torch.randn(3, 200), cases.random_weight("bfloat16", 40, 200)
    x[1, 37], weight[20, 150], x[2], weight[5] = fault, fault, 0, 0
    out, expected = product(kernels, x, weight), torch.ones(3, 40, dtype=torch.bool)
    expected[1] = expected[:, 20] = False
    assert torch.equal(out.isfinite(), expected)
    assert out[0, 5] == out[2, 0] == 0


def test_only_the_smallest_weights_lose_bits(kernels):
    table, out = cases.random_weight("bfloat16", 70, 150), poisoned(70, 150)
    kernels.embed(out, kernels.pack(table), indices(range(70)))
    assert (out == table).float().mean() > 0.95
    assert_near(out, table.float())


@pytest.mark.parametrize("rows", [1, 23])
def test_experts(kernels, rows):
    weights = [cases.random_weight("bfloat16", 40, 150) for _ in range(3)]
    x, biases = torch.randn(rows, 150), torch.randn(3, 40)
    pairs, starts = indices([0] * 2 * rows), indices([0] * 4)
    routing = Routing(
        experts=indices([[0, 0]] * rows), weights=poisoned(rows, 2), pairs=pairs, starts=starts
    )
    PLAIN.route(routing, torch.randn(rows, 3), RoutingRule())
    results = [poisoned(2 * rows, 40) for _ in range(2)]
    for backend, out in zip((kernels, PLAIN), results, strict=True):
        backend.expert_matmul(out, x, backend.pack_experts(weights, biases), routing)
    assert_near(*results)
