import attrs
import pytest
import torch

from tests.support import kernel_cases as cases
from tests.support.kernel_cases import agree, indices, poisoned
from triolet.kernels.interface import Norm


def is_numba(kernels):
    return type(kernels).__name__ == "CpuKernels"


@pytest.mark.parametrize("form", cases.FORMS)
def test_matmul_at_every_tile_height(kernels, form):
    for rows in [*range(1, 15), 25] if is_numba(kernels) else [1, 18, 259]:
        cases.check_matmul(kernels, form, rows, outputs=70, inputs=100)


@pytest.mark.parametrize("kernels", ["numba", "triton-float16-fixed"], indirect=True)
@pytest.mark.parametrize("form", cases.FORMS)
def test_matmul_in_several_row_blocks_gives_a_row_the_bits_it_gets_alone(
    kernels, form, ordered_dot
):
    rows, inputs = 131, 4100 if is_numba(kernels) else 200
    _, run = cases.check_matmul(kernels, form, rows, outputs=64, inputs=inputs, group=5000)
    x = torch.randn(rows, inputs)
    together = run(kernels, x)
    for part in (slice(0, 1), slice(70, 72), slice(50, 131)):
        assert torch.equal(run(kernels, x[part]), together[part])


@pytest.mark.parametrize("form", cases.FORMS)
def test_a_nan_reaches_all_of_its_row_and_no_other(kernels, form):
    x, out = torch.randn(3, 64), poisoned(3, 32)
    x[1, 37] = torch.nan
    kernels.matmul(out, x, kernels.pack(cases.random_weight(form, 32, 64)))
    assert out.isnan().sum(dim=1).tolist() == [0, 32, 0]


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("rows", [1, 53])
def test_experts(kernels, form, rows):
    cases.check_experts(kernels, form, rows)


@pytest.mark.parametrize("form", [*cases.FLOAT_FORMS, "int8"])
def test_embedding(kernels, form):
    table = cases.random_weight(form, 70, 50)

    def run(backend):
        out = poisoned(70, 50)
        backend.embed(out, backend.pack(table), indices(range(69, -1, -1)), scale=3.0)
        return out

    agree(kernels, run, 1e-6)


@pytest.mark.parametrize("width", [5, 16, 77])
@pytest.mark.parametrize("centred", [False, True])
def test_norm(kernels, width, centred):
    norm = Norm(torch.randn(width), 1e-2, torch.randn(width) if centred else None)
    x, start = torch.randn(5, width) + 1, torch.randn(5, width)

    def run(backend):
        alone, in_place, residual = poisoned(5, width), x.clone(), start.clone()
        backend.norm(alone, x, norm)
        backend.norm(in_place, in_place, norm, residual)
        return alone, in_place, residual

    agree(kernels, run, 1e-5)


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
@pytest.mark.parametrize("width", [37, 74])
def test_activation(kernels, activation, width):
    x = torch.randn(4, 74) * torch.tensor([[0.01], [1], [10], [60]])

    def run(backend):
        out = poisoned(4, width)
        backend.activate(out, x, activation)
        return out

    agree(kernels, run, 1e-5)


def test_gather_and_soft_cap(kernels):
    x = torch.randn(4, 37) * torch.tensor([[0.01], [1], [30], [1e4]])

    def run(backend):
        out = poisoned(5, 37)
        backend.gather(out, x, indices([3, 0, 1, 2, 2]))
        backend.soft_cap(out, 30.0)
        return out

    agree(kernels, run, 1e-5)


def test_attention(kernels):
    for seed in range(30) if is_numba(kernels) else (0, 3, 7, 8):  # these four have every feature
        cases.check_attention(kernels, seed, *(torch.float16, 2e-3) * (seed % 2))


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize("kernels", ["numba", "triton-float32"], indirect=True)
def test_a_product_can_fill_some_columns_of_a_wider_tensor(kernels, form):
    weight, x = cases.random_weight(form, 40, 64), cases.random_inputs(3, 64)

    def run(backend):
        out = torch.ones(3, 50)
        backend.matmul(out[:, 3:43], x, backend.pack(weight))
        return out

    agree(kernels, run)


def test_an_order_may_repeat_inputs(kernels):
    order = torch.cat([torch.arange(70), torch.randint(70, (26,))])[torch.randperm(96)].int()
    weight = attrs.evolve(cases.random_weight("stored-int4", 40, 96), order=order)
    x = torch.randn(5, 70)

    def run(backend):
        out = poisoned(5, 40)
        backend.matmul(out, x, backend.pack(weight))
        return out

    agree(kernels, run)
