"""What a benchmark asks of a server. Unless they come from a file, prompts are random ids,
texts are random words and replies have a set length, so every server does the same work."""

import math
import random
from contextlib import suppress
from itertools import accumulate
from typing import Any

import attrs

from triolet.arithmetic import ceil_div
from triolet.server.bench.prompt_files import read_prompts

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
    longest_input: int = 0  # if given, lengths are drawn evenly from `input` up to this
    longest_output: int = 0  # likewise
    rate: float = 0.0  # requests a second, which arrive at random whether or not others have ended
    prompts: str | None = None  # a file of them. Replies then end by themselves, or at `output`

    @property
    def task(self) -> str:
        return "embed" if self.texts else "generate"

    @property
    def counts_input(self) -> bool:
        """With one token to write, the rate that matters is that of reading the prompt."""
        return max(self.output, self.longest_output) == 1


@attrs.frozen
class Call:
    prompt: list[int]
    output: int
    abort_after: int | None  # this many events; None reads to the end
    texts: tuple[str, ...] = ()
    adapter: int | None = None
    given: dict[str, Any] | None = None  # a real prompt, in place of `prompt`
    arrival: float | None = None  # in seconds since the round began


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
_EXCLUSIVE = [("prompts", other) for other in ("input", "shared", "texts")]
_EXCLUSIVE += [("texts", other) for other in ("longest_input", "adapters")]


def parse_workload(text: str) -> Workload:
    """A standard name, or settings such as `clients=8,input=256`."""
    for workload in STANDARD + EMBEDDING:
        if workload.name == text:
            return workload
    settings: dict[str, Any] = {}
    for setting in text.split(","):
        key, _, value = setting.strip().partition("=")
        settings |= _parse_setting(key, value)
    for one, other in _EXCLUSIVE:
        if settings.get(one) and settings.get(other):
            raise ValueError(f"{other.replace('longest_', 'a range of ')} cannot go with {one}")
    in_file = len(read_prompts(settings["prompts"])) if "prompts" in settings else 0
    settings.setdefault("requests", in_file or settings.get("clients", 1))
    if "rate" in settings:
        settings.setdefault("clients", settings["requests"])
    return Workload(text, **settings)


def _parse_setting(key: str, value: str) -> dict[str, Any]:
    if key == "prompts":
        return {key: value}
    if key == "rate":
        with suppress(ValueError):
            if 0 < float(value) < math.inf:
                return {key: float(value)}
        raise ValueError(f"rate must be a number above 0, not {value!r}")
    if key not in _LEAST:
        names = ", ".join(workload.name for workload in STANDARD + EMBEDDING)
        keys = ", ".join([*_LEAST, "rate", "prompts"])
        raise ValueError(f"{key!r} is no workload ({names}) or setting ({keys})")
    bounds = value.split("-", 1) if key in ("input", "output") else [value]
    if not all(each.isdecimal() and int(each) >= _LEAST[key] for each in bounds):
        raise ValueError(f"{key} must be a whole number from {_LEAST[key]} up, not {value!r}")
    return dict(zip((key, f"longest_{key}"), sorted(map(int, bounds)), strict=False))


def draw_calls(
    workload: Workload,
    generator: random.Random,
    vocab_size: int,
    abort_rate: float,
    contents: random.Random | None = None,
) -> list[Call]:
    """`contents`, if given, draws the ids and the texts, and `generator` all else."""
    count, contents = workload.requests, contents or generator
    if workload.texts:
        calls = [Call([], 0, None, draw_texts(workload, contents)) for _ in range(count)]
    else:
        calls = _draw_generations(workload, generator, contents, vocab_size, abort_rate)
    if not workload.rate:
        return calls
    arrivals = accumulate((generator.expovariate(workload.rate) for _ in calls), initial=0.0)
    return [attrs.evolve(call, arrival=at) for call, at in zip(calls, arrivals, strict=False)]


def _draw_generations(
    workload: Workload,
    generator: random.Random,
    contents: random.Random,
    vocab_size: int,
    abort_rate: float,
) -> list[Call]:
    ids = range(FIRST_TOKEN_ID if vocab_size > 2 * FIRST_TOKEN_ID else 0, vocab_size)
    prefix = contents.choices(ids, k=workload.shared)
    # At least one finishes, so that there is a rate to report.
    aborts = min(round(abort_rate * workload.requests), workload.requests - 1)
    aborted = set(generator.sample(range(workload.requests), aborts))
    real, calls = read_prompts(workload.prompts) if workload.prompts else (), []
    for index in range(workload.requests):
        length = generator.randint(workload.input, workload.longest_input or workload.input)
        output = generator.randint(workload.output, workload.longest_output or workload.output)
        calls.append(
            Call(
                [] if real else prefix + contents.choices(ids, k=length),
                output,
                generator.randrange(ceil_div(output, 2)) if index in aborted else None,
                adapter=index % workload.adapters if workload.adapters else None,
                given=real[index % len(real)] if real else None,
            )
        )
    return calls


def draw_texts(workload: Workload, generator: random.Random) -> tuple[str, ...]:
    """Lengths are even on a log scale: many short texts, and some long ones."""
    words, fewest = WORDS.split(), min(FEWEST_WORDS, workload.input)
    shares = (generator.random() for _ in range(workload.texts))
    lengths = [round(fewest * (workload.input / fewest) ** share) for share in shares]
    return tuple(" ".join(generator.choices(words, k=length)) for length in lengths)
