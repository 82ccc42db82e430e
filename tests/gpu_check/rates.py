"""How fast an engine decodes, measured through its public API."""

import random
import time

import trio

import triolet
from tests.gpu_check.models import random_prompt


async def decode_rate(engine, config, batch, prompt_tokens, steps):
    """Tokens a second, from when the last request starts to decode until the first one ends."""
    chance, firsts, lasts = random.Random(batch), [], []
    sampling = triolet.Sampling(max_tokens=steps, temperature=0, ignore_eos=True)

    def now():
        return time.perf_counter(), engine.statistics().generated_tokens

    async def ask(prompt):
        async with engine.generate(prompt, sampling) as generation:
            await anext(generation)
            firsts.append(now())
            async for _ in generation:
                pass
            lasts.append(now())

    async with trio.open_nursery() as nursery:
        for _ in range(batch):
            nursery.start_soon(ask, random_prompt(chance, config, prompt_tokens))
    (began, before), (ended, after) = firsts[-1], lasts[0]
    assert after > before, "the requests never all decoded together"
    return (after - before) / (ended - began)


def step_bytes(config, batch, context):
    """What a decode step must read, in 16 bits: every matrix but the embedding, and all KV."""
    hidden, size = config["hidden_size"], config["head_dim"]
    heads, kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
    layer = hidden * (2 * size * (heads + kv_heads) + 3 * config["intermediate_size"])
    layer += batch * context * 2 * kv_heads * size
    return 2 * (config["num_hidden_layers"] * layer + config["vocab_size"] * hidden)
