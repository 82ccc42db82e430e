"""What a benchmark of rates does not show, measured on a real `triolet serve`.

python -m tests.measure.serving MODEL [FLAG ...]
"""

import random
import statistics
import sys
import time
from pydoc_data.topics import topics

import psutil
import trio

from tests.support.clients import gather
from tests.support.processes import TRIOLET, open_child
from tests.support.server import CHAT, COMPLETIONS, Server, say

GREEDY = {"temperature": 0, "max_tokens": 128}
PASSAGE = " ".join(topics["truth"].split()[5:140])
COPY = f"Repeat this text exactly, word for word:\n\n{PASSAGE}"
QUESTIONS = ["Write a story about a lighthouse.", "How do vaccines work?", "Plan a day in Rome."]
SCHEMA = {"type": "array", "items": {"type": "string", "maxLength": 30}, "minItems": 100}


async def rate_of(server, body):
    began = time.perf_counter()
    usage = (await server.post(CHAT, body)).json["usage"]
    return usage["completion_tokens"], time.perf_counter() - began


async def close_in_prefill(server):
    body = {"prompt": random.choices(range(300, 30_000), k=2000), "stream": True}
    async with server.begin(COMPLETIONS, body):
        await trio.sleep(random.uniform(0.5, 2))
    closed = time.perf_counter()
    while await server.metric("triolet_kv_cache_usage_perc"):  # noqa: ASYNC110
        await trio.sleep(0.005)
    await server.post(COMPLETIONS, {"prompt": "Hello", "max_tokens": 1})
    return time.perf_counter() - closed


async def speculation(servers):
    for name, texts, extra in (
        ("copying", [COPY], {}),
        ("open questions", QUESTIONS, {}),
        ("open questions, sampled", QUESTIONS, {"temperature": 0.8, "seed": 1}),
    ):
        ratios = []
        for body in [{"messages": say(text)} | GREEDY | extra for text in texts]:
            for server in servers:  # so that the prompt is cached, and only decoding is timed
                await rate_of(server, body | {"max_tokens": 1})
            pairs = [[await rate_of(server, body) for server in servers] for _ in range(5)]
            ratios.append(statistics.median(off / on for (_, off), (_, on) in pairs))
        print(f"ngram / off, {name}: {', '.join(f'{ratio:.2f}' for ratio in ratios)}")


async def grammar_cost(server):
    plain = {"messages": say(QUESTIONS[0]), "ignore_eos": True} | GREEDY
    bound = {"messages": say(QUESTIONS[0]), "guided_json": SCHEMA} | GREEDY

    async def others_seconds(neighbour):
        rates = await gather(lambda body: rate_of(server, body), [plain] * 4 + [neighbour] * 4)
        return statistics.mean(seconds for _, seconds in rates[:4])

    await others_seconds(bound)
    ratios = [await others_seconds(bound) / await others_seconds(plain) for _ in range(11)]
    print(f"Time of 4 beside 4 with a schema / beside 4 without: {statistics.median(ratios):.2f}")


async def main(*arguments):
    command, began = (*TRIOLET, "serve", *arguments, "--port", "0"), time.perf_counter()
    async with open_child(*command, "--speculative", "off") as child:
        server, process = (
            Server(None, None, await child.address()),
            psutil.Process(child.process.pid),
        )
        print(f"Ready after {time.perf_counter() - began:.1f} s")
        print(f"Resident at the start: {process.memory_info().rss / 1e6:.0f} MB")
        waits = [await close_in_prefill(server) for _ in range(10)]
        print(
            f"Close in a 2,000-token prefill to the next reply: {max(waits):.2f} s at worst of 10"
        )
        await grammar_cost(server)
        before = sum(process.cpu_times()[:2])
        await trio.sleep(20)
        print(f"CPU in 20 idle seconds: {sum(process.cpu_times()[:2]) - before:.2f} s")
        cached = await server.metric("triolet_kv_cache_cached_perc")
        print(f"Resident: {process.memory_info().rss / 1e6:.0f} MB, with {cached:.1%} cached")
        print((await child.says("Weights take.*"))[0])
        async with open_child(*command, "--speculative", "ngram") as drafting:
            await speculation([server, Server(None, None, await drafting.address())])


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
