import attrs
import numpy as np
import pytest
import torch

from tests.support import kernel_cases as cases
from tests.support.kernel_cases import agree, indices, plan_of, run_sampling

pytestmark = pytest.mark.parametrize("kernels", ["numba", "triton-float32"], indirect=True)


@pytest.fixture(autouse=True)
def several_tiles(kernels):
    if not is_numba(kernels) and not torch.cuda.is_available():
        from triolet.kernels.gpu.sampling import Sampler

        kernels.sample = Sampler(tile=128)


def is_numba(kernels):
    return type(kernels).__name__ == "CpuKernels"


def test_every_setting_in_one_batch(kernels):
    for seed in range(10 if is_numba(kernels) else 1):
        cases.check_sampling(kernels, seed)


def test_a_real_vocabulary(kernels):
    if not is_numba(kernels) and not torch.cuda.is_available():
        kernels.sample = type(kernels.sample)()
    cases.check_sampling(kernels, 3, rows=3 + 45 * torch.cuda.is_available(), size=50257)


def test_ties_at_a_threshold_are_kept_and_the_lowest_token_of_equals_comes_first(kernels):
    logits = torch.zeros(4, 300)
    logits[:, [7, 140, 141, 299]], logits[:, 200] = 9, 10
    plan = plan_of(
        4, temperature=1, top_k=[2, 2, 0, 0], top_p=[1, 1, 0.5, 0.5], uniform=[0, 0.999] * 2
    )
    assert run_sampling(kernels, logits, plan).tokens[:, 0].tolist() == [7, 299, 7, 299]
    logits[:, 200] = 9
    samples = run_sampling(kernels, logits[:1], plan_of(1, logprobs=5))
    assert samples.tokens.tolist() == [[7, 7, 140, 141, 200, 299]]


def test_the_extremes_of_a_draw_pick_a_token_that_has_weight(kernels):
    logits = torch.full((2, 300), -torch.inf)
    logits[:, 130:260] = torch.randn(130)
    plan = plan_of(2, temperature=1, uniform=[0, np.nextafter(np.float32(1), 0)])
    assert run_sampling(kernels, logits, plan).tokens[:, 0].tolist() == [130, 259]


def test_a_row_with_no_finite_answer_has_no_token_and_harms_no_other(kernels):
    logits = torch.randn(5, 300)
    logits[0, 299], logits[1, 5], logits[2] = torch.nan, torch.inf, -torch.inf
    plan = plan_of(5, temperature=1, top_p=0.5, mask=[-1, -1, -1, 0, -1], masks=[[0] * 10])
    tokens = agree(kernels, lambda backend: run_sampling(backend, logits, plan).tokens[:, 0])
    assert tokens.clamp(max=0).tolist() == [-1, -1, -1, -2, 0]


def test_forbidden_tokens_are_scored_as_the_lowest(kernels):
    logits = torch.tensor([[-torch.inf, 2.0, -torch.inf, 1.0]])
    tokens, logprobs, _ = attrs.astuple(run_sampling(kernels, logits, plan_of(1, logprobs=5)))
    assert tokens.tolist() == [[1, 1, 3, 0, 2, -7]]
    assert logprobs[0, 3:5].tolist() == [-9999, -9999]


def test_tokens_are_patched_and_stored(kernels):
    tokens, history = indices([5, -1, -3, -2, *range(300)]), indices([-7] * 400)
    latest = indices([[11, 0], [-1, 0], [13, 0]])
    kernels.store_tokens(tokens, indices(range(399, 95, -1)), latest, history)
    assert tokens.tolist() == [5, 11, 13, 0, *range(300)]
    assert history.tolist() == [-7] * 96 + tokens.tolist()[::-1]
