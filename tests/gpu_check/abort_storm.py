"""Thousands of requests leave at random moments: nothing stays held, and no reply changes."""

import random

import trio

import triolet
from tests.gpu_check.models import QWEN3_8B, TINY, dummy_checkpoint, on_triton, random_prompt


def run(rehearsal):
    config = TINY if rehearsal else QWEN3_8B
    with dummy_checkpoint(config) as folder:
        return trio.run(check, folder, config, rehearsal)


async def check(folder, config, rehearsal):
    aborts, at_once, longest, probed = (12, 6, 32, 2) if rehearsal else (3000, 512, 1024, 128)
    options = {"max_model_len": 2 * longest, "kv_cache_tokens": 48 * longest}
    chance, slots = random.Random(0), trio.CapacityLimiter(at_once)
    probe = random_prompt(chance, config, 5), triolet.Sampling(max_tokens=probed, temperature=0)

    async def leave():
        # Mostly short, or nearly all would leave from the queue.
        prompt = random_prompt(chance, config, round(longest ** chance.random()))
        async with slots:
            with trio.move_on_after(2 * chance.random()):
                await engine.complete(prompt, triolet.Sampling(top_p=0.9, top_k=20))

    options |= on_triton(rehearsal)
    async with triolet.open_engine(folder, load_format="dummy", **options) as engine:
        before = await engine.complete(*probe)
        async with trio.open_nursery() as nursery:
            for _ in range(aborts):
                nursery.start_soon(leave)
        now = engine.statistics()
        assert (now.running, now.waiting, now.kv_blocks_used) == (0, 0, 0), now
        assert (await engine.complete(*probe)).token_ids == before.token_ids
    return {"aborts": aborts, "tokens": now.generated_tokens, "preemptions": now.preemptions}
