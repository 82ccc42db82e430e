"""`python -m tests.support.load URL`: closed-loop clients of /v1/completions, on loopback.

Each client keeps one connection, and asks again as soon as its reply is complete. The figures are
printed as JSON; a reply that fails or is cut short ends the run with status 1. It shares a machine
with the server, so a read only appends to a buffer, and a reply is parsed once, at its end.
"""

import argparse
import ipaddress
import json
import operator
import random
import re
import selectors
import socket
import sys
import time
from array import array
from contextlib import ExitStack
from urllib.parse import urlsplit

LAST_CHUNK = b"\r\n0\r\n\r\n"
READ_BYTES = 2**16
SHORTEST_REST = 0.002  # seconds


class BadReply(Exception):
    pass


def requests_of(options, words, client):
    """One client's bodies, each with the number of tokens that it asks for."""
    chance = random.Random(f"{options.seed}/{client}")
    fields = {"temperature": 0, **options.fields, "ignore_eos": True, "stream": options.stream}
    if options.stream:
        fields["stream_options"] = {"include_usage": True}
    shared = json.dumps(fields)[1:]
    while True:
        prompt = ",".join(chance.choices(words, k=chance.randint(*options.prompt)))
        tokens = chance.randint(*options.output)
        yield f'{{"prompt":[{prompt}],"max_tokens":{tokens},{shared}'.encode(), tokens


class Client:
    """A connection, and the one request that is open on it."""

    def __init__(self, connection, requests, options):
        self._connection, self._requests, self._options = connection, requests, options

    def ask(self):
        body, self.tokens = next(self._requests)
        head = "POST /v1/completions HTTP/1.1\r\nhost: localhost\r\n"
        head += f"content-type: application/json\r\ncontent-length: {len(body)}\r\n\r\n"
        self._data, self._head, self._length = bytearray(), None, None
        self.arrivals = []  # of each piece of the body
        self.sent = time.perf_counter()
        self._connection.settimeout(self._options.patience)
        self._connection.sendall(head.encode() + body)
        self._connection.setblocking(False)  # with a timeout, each read would poll first

    def read(self, now):
        """Whether the reply is now complete."""
        if not (piece := self._connection.recv(READ_BYTES)):
            raise BadReply(f"the server closed a connection after {bytes(self._data[-300:])}")
        data = self._data
        data += piece
        if self._head is None and not self._take_head():
            return False
        self.arrivals.append(now)
        return data.endswith(LAST_CHUNK) if self._length is None else len(data) >= self._length

    def _take_head(self):
        if (end := self._data.find(b"\r\n\r\n")) < 0:
            return False
        self._head = bytes(self._data[:end])
        del self._data[: end + 4]
        if stated := re.search(rb"(?i)\ncontent-length: *(\d+)", self._head):
            self._length = int(stated[1])
        return bool(self._data) or self._length == 0

    def check(self):
        body = self._data
        if self._length is None:
            body = b"".join(body.split(b"\r\n")[1::2])  # JSON holds no carriage return
        if not self._head.startswith(b"HTTP/1.1 200"):
            raise BadReply(f"{self._head.splitlines()[0].decode()}: {bytes(body[:300])}")
        if self._options.stream:
            if not body.endswith(b"\n\ndata: [DONE]\n\n"):
                raise BadReply(f"a stream was cut short: {bytes(body[-300:])}")
            body = body.rsplit(b"\n\n", 3)[-3].removeprefix(b"data: ")
        if (tokens := json.loads(body)["usage"]["completion_tokens"]) != self.tokens:
            raise BadReply(f"a reply has {tokens} tokens, not {self.tokens}")


class Tally:
    """What happened between `start` and `end`."""

    def __init__(self, start, end):
        self.start, self.end = start, end
        self.tokens = 0.0
        self.first_tokens, self.replies, self.gaps = array("d"), array("d"), array("d")

    def add(self, client):
        sent, arrivals = client.sent, client.arrivals
        # A request that crosses an edge counts for the share of its time that is inside.
        inside = min(arrivals[-1], self.end) - max(sent, self.start)
        self.tokens += client.tokens * max(inside, 0) / (arrivals[-1] - sent)
        if self.start <= sent < self.end:
            self.first_tokens.append(arrivals[0] - sent)
            self.replies.append(arrivals[-1] - sent)
            self.gaps.extend(map(operator.sub, arrivals[1:], arrivals))

    def figures(self, stream):
        return {
            "requests": len(self.replies),
            "tokens_per_second": round(self.tokens / (self.end - self.start), 1),
            "first_token_ms": _spread(self.first_tokens) if stream else None,
            "gap_ms": _spread(self.gaps) if stream else None,
            "reply_ms": _spread(self.replies),
        }


def _spread(seconds):
    if not (ordered := sorted(seconds)):
        return None
    places = {"median": len(ordered) // 2, "p99": len(ordered) * 99 // 100, "max": -1}
    return {name: round(1000 * ordered[place], 3) for name, place in places.items()}


def run_load(options):
    words = list(map(str, range(options.vocab_size)))
    with ExitStack() as stack:
        selector, clients = stack.enter_context(selectors.DefaultSelector()), []
        for number in range(options.clients):
            connection = socket.create_connection(options.url, options.patience)
            stack.enter_context(connection).setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            clients.append(Client(connection, requests_of(options, words, number), options))
            selector.register(connection, selectors.EVENT_READ, clients[-1])
        began, began_cpu, began_unix = time.perf_counter(), time.process_time(), time.time()
        tally = Tally(began + options.warm_up, began + options.warm_up + options.seconds)
        _drive(selector, clients, tally, options)
        cpu_share = (time.process_time() - began_cpu) / (time.perf_counter() - began)
    return tally.figures(options.stream) | {
        "client_cpu_share": round(cpu_share, 3),
        "window": [began_unix + edge - began for edge in (tally.start, tally.end)],  # Unix times
    }


def _drive(selector, clients, tally, options):
    """All go on asking until the last counted reply is in, so that it too meets the full load."""
    for client in clients:
        client.ask()
    counted, deadline = set(clients), tally.end + options.patience
    began, began_cpu = time.perf_counter(), time.process_time()
    while counted:
        # A read costs the same however much it brings, so a rest loses no tokens, only precision.
        earned_at = began + (time.process_time() - began_cpu) / options.cpu_share
        if (rest := earned_at - time.perf_counter()) > SHORTEST_REST:
            time.sleep(rest)
        ready = selector.select(1)
        if (now := time.perf_counter()) > deadline:
            raise BadReply(f"{len(counted)} replies did not end in time")
        for key, _ in ready:
            if (client := key.data).read(now):
                client.check()
                tally.add(client)
                client.ask()
                if client.sent >= tally.end:
                    counted.discard(client)


def loopback(url):
    parts = urlsplit(url)
    host = "127.0.0.1" if parts.hostname == "localhost" else parts.hostname
    if parts.scheme != "http" or not ipaddress.ip_address(host).is_loopback:
        raise ValueError(url)
    return host, parts.port or 80


def lengths(text):
    least, _, most = text.partition("-")
    if not 1 <= int(least) <= int(most or least):
        raise ValueError(text)
    return int(least), int(most or least)


def parse(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.support.load", description=__doc__)
    add = parser.add_argument
    add("url", type=loopback, help="such as http://127.0.0.1:8000")
    add("--clients", type=int, default=1)
    add("--seconds", type=float, default=10, help="that are measured")
    add("--warm-up", type=float, default=0, help="seconds of load before those")
    add("--patience", type=float, default=60, help="seconds after them, for the last replies")
    add("--prompt", type=lengths, default="30-430", help="tokens: N or LEAST-MOST")
    add("--output", type=lengths, default="20-380", help="tokens: N or LEAST-MOST")
    add("--vocab-size", type=int, default=256)
    add("--stream", action=argparse.BooleanOptionalAction, default=True)
    add("--fields", type=json.loads, default={}, help="JSON for each body; greedy by default")
    add("--cpu-share", type=float, default=0.4, help="of a core; at it, times are less exact")
    add("--seed", type=int, default=0, help="a seed used before meets the prefix cache")
    return parser.parse_args(arguments)


if __name__ == "__main__":
    try:
        print(json.dumps(run_load(parse())))
    except (BadReply, OSError) as error:
        sys.exit(f"Error: {error}")
