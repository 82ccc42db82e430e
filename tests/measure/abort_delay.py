"""From a client's abort, perhaps through a proxy, to the replica's having freed its blocks.

python -m tests.measure.abort_delay PROXY_PORT REPLICA_PORT
"""

import json
import statistics
import sys
import time

import trio

from tests.support.http1 import open_http1
from tests.support.http2 import open_http2
from tests.support.server import COMPLETIONS, Server
from triolet.server.transport.listener import Address


async def delay(open_client, front, replica, stream):
    async def until_held(wanted):
        while bool(await replica.metric("triolet_kv_cache_usage_perc")) != wanted:
            pass

    model = (await replica.get("/v1/models")).json["data"][0]["id"]
    body = {"model": model, "prompt": "Once", "max_tokens": 200, "ignore_eos": True}
    async with open_client(front) as client:
        data = json.dumps(body | {"stream": stream}).encode()
        call = await client.request(
            "POST", COMPLETIONS, data, [("content-type", "application/json")]
        )
        await until_held(True)
        await trio.sleep(0.2)
        aborted = time.perf_counter()
        await call.cancel()
        await until_held(False)
        return time.perf_counter() - aborted


async def main(*ports):
    front, replica = (Address("127.0.0.1", int(port)) for port in ports)
    for open_client in (open_http1, open_http2):
        for stream in (True, False):
            arguments = open_client, front, Server(None, None, replica), stream
            median = statistics.median([await delay(*arguments) for _ in range(7)])
            print(
                f"{open_client.__name__[5:]}, stream={stream}: {1000 * median:.0f} ms", flush=True
            )


if __name__ == "__main__":
    trio.run(main, *sys.argv[1:])
