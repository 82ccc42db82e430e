"""The official SDKs, pointed at a test's server."""

import trio


def openai_client(address, api_key="none"):
    import openai

    return openai.AsyncOpenAI(base_url=f"{address.url}/v1", api_key=api_key, max_retries=0)


def anthropic_client(address, api_key="none"):
    import anthropic

    return anthropic.AsyncAnthropic(base_url=address.url, api_key=api_key, max_retries=0)


async def gather(work, items, at_once=None):
    """`await work(item)` for every item, concurrently; the results are in the items' order."""
    items = list(items)
    results = [None] * len(items)
    limiter = trio.CapacityLimiter(at_once or len(items))

    async def run(index):
        async with limiter:
            results[index] = await work(items[index])

    async with trio.open_nursery() as nursery:
        for index in range(len(items)):
            nursery.start_soon(run, index)
    return results
