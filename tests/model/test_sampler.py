"""What each sampling setting means, worked out by hand or by transformers."""

from collections import Counter

import numpy as np
import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import triolet
from tests.support.kernel_cases import PLAIN, history_of, run_sampling
from tests.support.oracle import load_reference
from triolet.kernels.cpu.backend import open_cpu_kernels
from triolet.model.runtime.interface import Draws, SamplerSettings, logit_bias
from triolet.model.runtime.sampler import SamplePlanner

LOGITS = torch.tensor([1.0, 3.0, -2.0, 2.5, 0.0, 2.0])


@pytest.fixture(params=["numba", "torch"])
def choose(request):
    with open_cpu_kernels(threads=1) as numba:
        kernels = numba if request.param == "numba" else PLAIN

        def choose(history=(), draws=1, logits=LOGITS, **settings):
            everyone = [SamplerSettings(key=key, **settings) for key in range(draws)]
            positions = np.full(draws, len(history))
            plan = SamplePlanner().plan(Draws(everyone), [1] * draws, positions, 0)
            samples = run_sampling(kernels, logits.repeat(draws, 1), plan, history_of(history))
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
        ([1], {"prompt_length": 1, "repetition_penalty": 1.3}, 3),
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


@pytest.mark.parametrize("speculative", ["off", "ngram"])
async def test_penalties_count_a_cached_prompt_and_the_reply_so_far(tiny_model, speculative):
    prompt, reference, reply = [7, 8, 9, 10] * 10, load_reference(tiny_model), []
    bias = dict.fromkeys(range(5, 13), 30)  # so that tokens repeat, and are drafted
    for _ in range(60):
        with torch.no_grad():
            logits = reference(torch.tensor([prompt + reply])).logits[0, -1]
        for token in set(prompt + reply):
            logits[token] *= 1 / 1.5 if logits[token] > 0 else 1.5
        for token, count in Counter(reply).items():
            logits[token] -= 0.5 + 0.25 * count
        logits[list(bias)] += 30
        reply.append(int(logits.argmax()))
    penalties = {"repetition_penalty": 1.5, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    sampling = triolet.Sampling(max_tokens=60, temperature=0, logit_bias=bias, **penalties)
    async with triolet.open_engine(tiny_model, speculative=speculative, device="cpu") as engine:
        for cached in (0, 32):
            ours = await engine.complete(prompt, sampling)
            assert (list(ours.token_ids), ours.usage.cached_tokens) == (reply, cached)
        assert bool(engine.statistics().draft_tokens) == (speculative == "ngram")
