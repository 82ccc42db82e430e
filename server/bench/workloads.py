"""What a benchmark asks of a server. Prompts are random ids and replies have a fixed length, so
every server does the same work."""

import random

import attrs

from triolet.arithmetic import ceil_div

FIRST_TOKEN_ID = 300  # past the control and byte tokens of common vocabularies


@attrs.frozen
class Workload:
    name: str
    clients: int = 1
    requests: int = 1
    shared: int = 0  # prompt tokens that all of a round's requests begin with
    input: int = 32  # prompt tokens of each request's own
    output: int = 128

    @property
    def counts_input(self) -> bool:
        """With one token to write, the rate that matters is that of reading the prompt."""
        return self.output == 1


@attrs.frozen
class Call:
    prompt: list[int]
    output: int
    abort_after: int | None  # this many events; None reads to the end


STANDARD = (
    Workload("single"),
    Workload("batch", clients=16, requests=16, input=64, output=64),
    Workload("prefill", input=1024, output=1),
    Workload("agents", clients=8, requests=16, shared=512, input=32, output=32),
)
WARM_UP = Workload("warm-up", clients=2, requests=2, input=16, output=8)

_LEAST = {"clients": 1, "requests": 1, "shared": 0, "input": 1, "output": 1}


def parse_workload(text: str) -> Workload:
    """A standard name, or settings such as `clients=8,input=256`."""
    for workload in STANDARD:
        if workload.name == text:
            return workload
    settings = {}
    for setting in text.split(","):
        key, _, value = setting.strip().partition("=")
        if key not in _LEAST:
            names = ", ".join(workload.name for workload in STANDARD)
            raise ValueError(f"{key!r} is no workload ({names}) or setting ({', '.join(_LEAST)})")
        if not value.isdecimal() or int(value) < _LEAST[key]:
            raise ValueError(f"{key} must be a whole number from {_LEAST[key]} up, not {value!r}")
        settings[key] = int(value)
    settings.setdefault("requests", settings.get("clients", 1))
    return Workload(text, **settings)


def draw_calls(
    workload: Workload, generator: random.Random, vocab_size: int, abort_rate: float
) -> list[Call]:
    ids = range(FIRST_TOKEN_ID if vocab_size > 2 * FIRST_TOKEN_ID else 0, vocab_size)
    prefix = generator.choices(ids, k=workload.shared)
    # At least one finishes, so that there is a rate to report.
    aborts = min(round(abort_rate * workload.requests), workload.requests - 1)
    aborted = set(generator.sample(range(workload.requests), aborts))
    return [
        Call(
            prefix + generator.choices(ids, k=workload.input),
            workload.output,
            generator.randrange(ceil_div(workload.output, 2)) if index in aborted else None,
        )
        for index in range(workload.requests)
    ]
