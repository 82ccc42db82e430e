"""Bad words and ranks, worked out by hand, on every back end."""

import pytest
import torch

from tests.support.kernel_cases import PLAIN, history_of, plan_of, run_sampling
from triolet.kernels.interface import BAD_WORD_TOKENS
from triolet.model.runtime.interface import MAX_BAD_WORD_TOKENS

pytestmark = pytest.mark.parametrize("kernels", ["numba", "triton-float32"], indirect=True)


def test_a_bad_word_is_never_completed(kernels):
    longest = [*range(41 - BAD_WORD_TOKENS, 40), 0]
    assert len(longest) == MAX_BAD_WORD_TOKENS
    others = [(200 + index, 0) for index in range(70)]  # more than a GPU reads at once
    words = [(0,), (38, 39, 1), *others, (39, 0), longest, (8, *longest[1:])]
    cases = [  # the words that apply, the prompt's length, the position, and the token
        ((0, 0), 0, 40, 0),
        ((0, 1), 40, 40, 1),
        ((0, 2), 38, 40, 2),
        ((0, 2), 39, 40, 1),  # the word began in the prompt
        ((0, 2), 0, 39, 1),
        ((1, 72), 0, 40, 0),
        ((1, 73), 0, 40, 2),
        ((73, 74), 9, 40, 1),
        ((73, 74), 10, 40, 0),
        ((74, 75), 0, 40, 0),
    ]
    spans, prompts, positions, expected = zip(*cases, strict=True)
    starts, ends = zip(*spans, strict=True)
    given = {"prompt_length": prompts, "seen_start": 99, "seen_end": positions}
    plan = plan_of(len(cases), words=words, words_start=starts, words_end=ends, **given)
    logits = -torch.arange(300.0).repeat(len(cases), 1)
    for backend in (kernels, PLAIN):
        samples = run_sampling(backend, logits, plan, history_of(range(40)))
        assert tuple(samples.tokens[:, 0].tolist()) == expected


def test_a_rank_counts_the_tokens_that_are_at_least_as_likely(kernels):
    logits = -torch.arange(300.0).repeat(5, 1)
    logits[:, 11], logits[:, 5] = -10, -torch.inf
    plan = plan_of(5, forced=[-1, 4, 10, 299, 5], logprobs=0)
    for backend in (kernels, PLAIN):
        assert run_sampling(backend, logits, plan).ranks.tolist() == [1, 5, 11, 299, 300]
