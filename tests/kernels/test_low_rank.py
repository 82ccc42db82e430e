import pytest
import torch

from tests.support.kernel_cases import agree, indices
from triolet.kernels.interface import AdapterRows, LowRank

BOUNDS, INPUTS, SIZE = [0, 150, 157, 189], 75, 2**14
RANKS = [[16, 0, 32], [0, 0, 0], [48, 16, 16]]  # by slot, then by layer


def adapters_for(slots, weights):
    places = torch.zeros(3, 5, 2, dtype=torch.int32)
    places[:, 2:, 0], places[:, 2:, 1] = torch.tensor(RANKS), torch.tensor([0, 11520, 12992])
    ranked, rows = torch.tensor(slots).sort(stable=True)
    starts = torch.searchsorted(ranked, torch.arange(4)).int()
    return AdapterRows(weights=weights, places=places, starts=starts, rows=rows.int())


def run_on(backend, x, slots, weights):
    out = torch.ones(len(x), 200)
    terms = LowRank(first=2, bounds=indices(BOUNDS), rank=48, widest=150)
    backend.low_rank(out[:, 5:194], x, terms, adapters_for(slots, weights))
    return out


@pytest.mark.parametrize("slots", [[2], [-1, -1], [0, -1, 2, 1, 0] * 4 + [2] * 15])
def test_each_row_gets_its_adapters_terms(kernels, slots):
    x, weights = torch.randn(len(slots), INPUTS), 0.1 * torch.randn(3, SIZE + 2048)
    out = agree(kernels, lambda backend: run_on(backend, x, slots, weights))
    assert (out != 1).sum(dim=1).bool().tolist() == [slot in (0, 2) for slot in slots]


@pytest.mark.parametrize("kernels", ["numba", "triton-float16-fixed"], indirect=True)
def test_a_row_gets_the_bits_it_gets_alone_even_beside_a_nan(kernels, ordered_dot):
    slots = [2, 0, 2, -1, 2, 0]
    x, weights = torch.randn(6, INPUTS), (0.1 * torch.randn(3, SIZE + 2048)).half()
    x[0] = torch.nan
    agree(kernels, lambda backend: run_on(backend, x[1:], slots[1:], weights))
    together = run_on(kernels, x, slots, weights)
    for row in range(1, 6):
        alone = run_on(kernels, x[row : row + 1], slots[row : row + 1], weights)
        assert torch.equal(alone[0], together[row])
