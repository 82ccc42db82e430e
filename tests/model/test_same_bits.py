"""On a CPU, a request's floats do not depend on anything but the request."""

import pytest

import triolet
from tests.support.oracle import assert_same_bits, random_prompts


@pytest.mark.parametrize(
    "options",
    [{}, {"quantization": "int8"}, {"quantization": "int4"}, {"dtype": "float32"}],
    ids=str,
)
@pytest.mark.parametrize("seed", range(4))
async def test_company_changes_no_bit(tiny_model, options, seed):
    await assert_same_bits(tiny_model, seed=seed, **options)


async def test_the_number_of_threads_changes_no_bit(tiny_model, monkeypatch):
    sampling = triolet.Sampling(max_tokens=20, seed=1, logprobs=3, prompt_logprobs=1)
    replies = []
    for threads in ("1", "2", "5"):
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
        async with triolet.open_engine(tiny_model) as engine:
            replies.append(await engine.complete(*random_prompts([150]), sampling))
    assert replies[0] == replies[1] == replies[2]
