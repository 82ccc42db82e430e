"""Ask many questions at once, and keep what is ready by a deadline.

python examples/fan_out.py [MODEL]
"""

import sys

import trio

import triolet

TOPICS = ["tides", "glass", "bees", "chess", "rust", "maps", "yeast", "violins"]


async def fan_out(engine: triolet.Engine, seconds: float) -> dict[str, str]:
    answers = {}

    async def ask(topic: str) -> None:
        messages = [{"role": "user", "content": f"Give one short fact about {topic}."}]
        answers[topic] = (await engine.complete(messages, triolet.Sampling(max_tokens=200))).text

    with trio.move_on_after(seconds):  # one deadline ends every request that is still running
        async with trio.open_nursery() as nursery:
            for topic in TOPICS:
                nursery.start_soon(ask, topic)
    return answers


async def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    async with triolet.open_engine(model) as engine:
        answers = await fan_out(engine, seconds=5)
        for topic in TOPICS:
            print(f"{topic}: {answers.get(topic, '(too late)')}")
        print(f"KV blocks held: {engine.statistics().kv_blocks_used}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
