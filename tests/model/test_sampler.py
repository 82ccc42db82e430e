"""What each sampling setting means, worked out by hand or by transformers."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from tests.support.kernel_cases import PLAIN, run_sampling
from triolet.kernels.cpu.backend import open_cpu_kernels
from triolet.model.runtime.interface import LogitRow, SamplerSettings
from triolet.model.runtime.penalties import TokenCounts, logit_bias
from triolet.model.runtime.sampler import plan_sampling

LOGITS = torch.tensor([1.0, 3.0, -2.0, 2.5, 0.0, 2.0])


@pytest.fixture(params=["numba", "torch"])
def choose(request):
    with open_cpu_kernels(threads=1) as numba:
        kernels = numba if request.param == "numba" else PLAIN

        def choose(history=(), draws=1, logits=LOGITS, **settings):
            everyone = [SamplerSettings(key=key, **settings) for key in range(draws)]
            rows = [LogitRow(s, history, len(history), None, s.new_counts()) for s in everyone]
            samples = run_sampling(kernels, logits.repeat(draws, 1), plan_sampling(rows))
            return samples.tokens[:, 0].tolist()

        yield choose


@pytest.mark.parametrize(
    ("settings", "warpers"),
    [
        ({}, []),
        ({"top_k": 2}, [TopKLogitsWarper(2)]),
        ({"top_p": 0.8}, [TopPLogitsWarper(0.8)]),
        ({"min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"top_k": 4, "top_p": 0.7}, [TopKLogitsWarper(4), TopPLogitsWarper(0.7)]),
    ],
)
def test_draws_follow_the_distribution_of_transformers(choose, settings, warpers):
    scores = LOGITS[None] / 1.5
    for warper in warpers:
        scores = warper(None, scores)
    expected = scores[0].softmax(0).numpy()
    shares = np.bincount(choose(draws=4000, temperature=1.5, **settings), minlength=6) / 4000
    assert shares == pytest.approx(expected, abs=0.025)
    assert ((shares > 0) == (expected > 0)).all()


@pytest.mark.parametrize(
    ("history", "settings", "token"),
    [
        ([1], {"prompt_length": 1, "prompt_tokens": np.int32([1]), "repetition_penalty": 1.3}, 3),
        ([1], {"prompt_length": 1, "presence_penalty": 2, "frequency_penalty": 2}, 1),
        ([1, 1], {"presence_penalty": 0.3}, 1),
        ([1, 1], {"frequency_penalty": 0.3}, 3),
        ([], {"logit_bias": logit_bias({2: 5.5})}, 2),
        ([0], {"min_tokens": 2, "early_bias": logit_bias({}, {1, 3})}, 5),
        ([0, 0], {"min_tokens": 2, "early_bias": logit_bias({}, {1, 3})}, 1),
    ],
)
def test_penalties_bias_and_min_tokens(choose, history, settings, token):
    assert choose(history, **settings) == [token]


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_that_is_not_finite_has_no_token(choose, poison, temperature):
    logits = LOGITS.clone()
    logits[4] = poison
    assert choose(logits=logits, temperature=temperature) == [-1]


@pytest.mark.parametrize("seed", range(20))
def test_counts_that_are_kept_equal_counts_made_afresh(seed):
    chance = random.Random(seed)
    prompt = np.unique(np.int32(chance.choices(range(60), k=chance.choice([0, 30]))))
    original, counts, reply = prompt.copy(), TokenCounts(prompt, 0.5, 0.25), []
    for _ in range(100):
        drafts = chance.choices(range(60), k=chance.choice([0, 1, 9]))
        afresh = {token: -0.5 - 0.25 * n for token, n in Counter(reply + drafts).items()}
        expected = dict.fromkeys(prompt.tolist(), 0) | afresh
        assert sorted(zip(*counts.edits(drafts), strict=True)) == sorted(expected.items())
        reply.append(chance.randrange(60))
        counts.add(reply[-1])
    assert prompt.tolist() == original.tolist()  # the other choices share it
