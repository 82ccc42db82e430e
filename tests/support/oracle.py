"""Checks an engine's output against transformers, and against itself in other company."""

import random
from contextlib import AsyncExitStack

import attrs
import pytest
import trio

import triolet
from tests.support.checkpoints import auto_class
from tests.support.fake import assert_idle
from triolet.server.common.output import fold
from triolet.server.engine.engine import core_of
from triolet.server.engine.request import Inputs

TOLERANCE = 0.02
INTERPRETER = {"kernels": "triton", "dtype": "float32", "max_model_len": 64}


def load_reference(folder, **keywords):
    import torch
    from transformers import AutoConfig

    keywords.setdefault("attn_implementation", "eager")
    kind = auto_class(AutoConfig.from_pretrained(folder))
    return kind.from_pretrained(folder, dtype=torch.float32, **keywords).eval()


def random_prompts(lengths, vocab_size=256, seed=0):
    generator = random.Random(seed)
    return [generator.choices(range(vocab_size), k=length) for length in lengths]


async def complete_together(engine, prompts, samplings):
    """`samplings` is one for all the prompts, or a list. All are prepared before any is queued."""
    core = core_of(engine)
    each = samplings if isinstance(samplings, list) else [samplings] * len(prompts)
    requests = [await prepare(engine, *pair) for pair in zip(prompts, each, strict=True)]
    async with AsyncExitStack() as stack:
        held = [await stack.enter_async_context(core.admit(r, packed=False)) for r in requests]
        return [fold([chunk async for chunk in admission.generation(0)]) for admission in held]


async def prepare(engine, prompt, sampling, n=1):
    return await core_of(engine).prepare(lambda: Inputs([prompt], sampling, n))


def scored_greedy(max_tokens):
    """What is compared with transformers: every token's logprob, and the three likeliest."""
    return triolet.Sampling(
        max_tokens=max_tokens,
        temperature=0,
        repetition_penalty=1,
        ignore_eos=True,
        logprobs=3,
        prompt_logprobs=0,
    )


async def assert_matches_reference(engine, reference, prompts, max_tokens=8, tolerance=TOLERANCE):
    """Run token-id prompts as one batch: the same greedy tokens, and every logprob close.

    Returns the largest difference.
    """
    import torch

    worst = 0.0
    replies = await complete_together(engine, prompts, scored_greedy(max_tokens))
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = torch.tensor([*prompt, *reply.token_ids])
        with torch.no_grad():
            expected = reference(tokens[None, :-1]).logits[0].log_softmax(dim=1)
        generated = expected[len(prompt) - 1 :]
        assert list(reply.token_ids) == generated.argmax(dim=1).tolist()
        ours = [entry.logprob for entry in (*reply.prompt_logprobs, *reply.logprobs)]
        ours += [other.logprob for entry in reply.logprobs for other in entry.top]
        theirs = expected.gather(1, tokens[1:, None]).flatten().tolist()
        theirs += generated.topk(3).values.flatten().tolist()
        assert ours == pytest.approx(theirs, abs=tolerance)
        worst = max(worst, *(abs(a - b) for a, b in zip(ours, theirs, strict=True)))
    return worst


def _bits(reply):
    return reply.token_ids, reply.logprobs, reply.prompt_logprobs


async def assert_same_bits(folder, *, seed=0, vocab_size=256, **options):
    """Random requests give the same floats alone as they do under every kind of disturbance.

    Those are: a batch, other chunks, the prefix cache, preemption, drafts, cancelled neighbours.
    """
    generator = random.Random(seed)
    (shared,) = random_prompts([generator.randrange(33, 60)], vocab_size, seed)
    tails = random_prompts([generator.randrange(1, 40) for _ in range(6)], vocab_size, seed + 1)
    prompts = [(shared if index % 3 else []) + tail * 2 for index, tail in enumerate(tails)]
    samplings = [
        triolet.Sampling(
            max_tokens=generator.randrange(34, 50),
            temperature=generator.choice([0, 0.7, 1.2]),
            top_k=generator.choice([0, 20]),
            top_p=generator.choice([1, 0.9]),
            frequency_penalty=generator.choice([0, 0.3]),
            seed=generator.randrange(2**32),
            ignore_eos=True,
            logprobs=2,
            prompt_logprobs=1 if index == 0 else None,
        )
        for index in range(len(prompts))
    ]
    options |= {"max_model_len": 192}
    async with triolet.open_engine(folder, **options | {"speculative": "off"}) as engine:
        alone = []
        for index, (prompt, sampling) in enumerate(zip(prompts, samplings, strict=True)):
            cold = attrs.evolve(sampling, cache_salt=str(index))
            alone.append(_bits(await engine.complete(prompt, cold)))
        assert engine.statistics().cached_prompt_tokens == 0

    async def leave_early(engine, prompt):
        async with engine.generate(prompt, triolet.Sampling(ignore_eos=True)) as generation:
            await anext(generation)

    crowded = {
        "kv_cache_tokens": 192,
        "max_num_batched_tokens": generator.randrange(7, 30),
        "speculative": "ngram",
    }
    async with triolet.open_engine(folder, **options | crowded) as engine:
        for _ in range(2):
            async with trio.open_nursery() as nursery:
                for prompt in prompts[:3]:
                    nursery.start_soon(leave_early, engine, prompt)
                replies = await complete_together(engine, prompts, samplings)
            assert [_bits(reply) for reply in replies] == alone
        statistics = engine.statistics()
        assert statistics.preemptions > 0
        assert statistics.cached_prompt_tokens > 0
        assert_idle(engine)
