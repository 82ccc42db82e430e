"""What a benchmark asks of a server. Prompts are random ids, texts are random words, and replies
have a fixed length, so every server does the same work."""

import random

import attrs

from triolet.arithmetic import ceil_div

FIRST_TOKEN_ID = 300  # past the control and byte tokens of common vocabularies
FEWEST_WORDS = 4
# Each is one token in the usual vocabularies.
WORDS = (
    "the of and to in is was for on with as by at from that it water city music light house river "
    "time world school game road book night king war film church power small large old new long "
    "red green run make find give take work play live open near under"
)


@attrs.frozen
class Workload:
    name: str
    clients: int = 1
    requests: int = 1
    shared: int = 0  # prompt tokens that all of a round's requests begin with
    input: int = 32  # prompt tokens of each request's own
    output: int = 128
    texts: int = 0  # to embed in each request, in place of a prompt; `input` is their most words
    adapters: int = 0  # of the server's LoRA adapters, among which the requests take turns

    @property
    def task(self) -> str:
        return "embed" if self.texts else "generate"

    @property
    def counts_input(self) -> bool:
        """With one token to write, the rate that matters is that of reading the prompt."""
        return self.output == 1


@attrs.frozen
class Call:
    prompt: list[int]
    output: int
    abort_after: int | None  # this many events; None reads to the end
    texts: tuple[str, ...] = ()
    adapter: int | None = None


STANDARD = (
    Workload("single"),
    Workload("batch", clients=16, requests=16, input=64, output=64),
    Workload("prefill", input=1024, output=1),
    Workload("agents", clients=8, requests=16, shared=512, input=32, output=32),
)
EMBEDDING = (
    Workload("embed", clients=16, requests=128, input=200, texts=4),
    Workload("embed-batch", input=200, texts=512),
    Workload("embed-query", requests=100, input=12, texts=1),
)
WARM_UPS = {
    "generate": Workload("warm-up", clients=2, requests=2, input=16, output=8),
    "embed": Workload("warm-up", clients=2, requests=8, input=16, texts=4),
}

_LEAST = {"clients": 1, "requests": 1, "shared": 0, "input": 1, "output": 1}
_LEAST |= {"texts": 0, "adapters": 0}


def parse_workload(text: str) -> Workload:
    """A standard name, or settings such as `clients=8,input=256`."""
    for workload in STANDARD + EMBEDDING:
        if workload.name == text:
            return workload
    settings = {}
    for setting in text.split(","):
        key, _, value = setting.strip().partition("=")
        if key not in _LEAST:
            names = ", ".join(workload.name for workload in STANDARD + EMBEDDING)
            raise ValueError(f"{key!r} is no workload ({names}) or setting ({', '.join(_LEAST)})")
        if not value.isdecimal() or int(value) < _LEAST[key]:
            raise ValueError(f"{key} must be a whole number from {_LEAST[key]} up, not {value!r}")
        settings[key] = int(value)
    settings.setdefault("requests", settings.get("clients", 1))
    return Workload(text, **settings)


def draw_calls(
    workload: Workload, generator: random.Random, vocab_size: int, abort_rate: float
) -> list[Call]:
    if workload.texts:
        return [
            Call([], 0, None, draw_texts(workload, generator)) for _ in range(workload.requests)
        ]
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
            adapter=index % workload.adapters if workload.adapters else None,
        )
        for index in range(workload.requests)
    ]


def draw_texts(workload: Workload, generator: random.Random) -> tuple[str, ...]:
    """Lengths are even on a log scale: many short texts, and some long ones."""
    words, fewest = WORDS.split(), min(FEWEST_WORDS, workload.input)
    shares = (generator.random() for _ in range(workload.texts))
    lengths = [round(fewest * (workload.input / fewest) ** share) for share in shares]
    return tuple(" ".join(generator.choices(words, k=length)) for length in lengths)
