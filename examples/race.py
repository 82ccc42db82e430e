"""Sample several answers at once. The first good one cancels the rest.

python examples/race.py [MODEL]
"""

import sys
from collections.abc import Callable

import trio

import triolet

QUESTION = [{"role": "user", "content": "What is the capital of Norway?"}]


async def race(engine: triolet.Engine, is_good: Callable[[str], bool]) -> str | None:
    winner = None

    async def attempt(seed: int) -> None:
        nonlocal winner
        reply = await engine.complete(QUESTION, triolet.Sampling(seed=seed, max_tokens=200))
        if winner is None and is_good(reply.text):
            winner = reply.text
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for seed in range(8):  # they share the prompt's blocks, which are computed once
            nursery.start_soon(attempt, seed)
    return winner


async def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    async with triolet.open_engine(model) as engine:
        print(await race(engine, lambda text: "Oslo" in text) or "No answer was good.")
        print(f"KV blocks held: {engine.statistics().kv_blocks_used}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
