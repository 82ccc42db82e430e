"""Stream one reply from an engine in your own program.  python examples/embedding.py [MODEL]"""

import sys

import trio

import triolet


async def main(model: str = "HuggingFaceTB/SmolLM2-360M-Instruct") -> None:
    messages = [{"role": "user", "content": "Explain a nursery in two sentences."}]
    async with triolet.open_engine(model) as engine:
        with trio.move_on_after(10):
            async with engine.generate(messages, triolet.Sampling(max_tokens=100)) as generation:
                async for chunk in generation:
                    print(chunk.text, end="", flush=True)
        # However the block was left, the sequence and its blocks have been released by now.
        print(f"\nKV blocks held: {engine.statistics().kv_blocks_used}")


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
