"""From a dialect's body to the engine's requests, under limits on what one body may ask for."""

import attrs
import trio

from triolet.server.api.fields import JsonObject
from triolet.server.api.translation import Dialect
from triolet.server.engine.errors import invalid
from triolet.server.engine.request import Request

MAX_PROMPT_TOKENS = 2**24  # over all the sequences of one request
MAX_PROMPT_LOGPROBS = 2**21  # likewise, alternatives included


@attrs.frozen
class Plan:
    requests: list[Request]  # one for each prompt
    n: int
    stream: bool


def make_plan(dialect: Dialect, body: JsonObject) -> Plan:
    """Runs off the event loop."""
    order = dialect.read(body)
    top = order.sampling.prompt_logprobs
    most = MAX_PROMPT_TOKENS if top is None else MAX_PROMPT_LOGPROBS // (top + 1)
    requests, tokens = [], 0
    for prompt in order.prompts:
        trio.from_thread.check_cancelled()
        requests.append(dialect.core.build(prompt, order.sampling))
        tokens += len(requests[-1].prompt) * order.n
        if tokens > most:
            param = "n" if order.n > 1 else "prompt" if top is None else "prompt_logprobs"
            raise invalid(param, f"asks for more than {most} prompt tokens in one request")
    return Plan(requests, order.n, order.stream)


async def adopt_plan(dialect: Dialect, plan: Plan) -> None:
    """Give the dialect its `requests`: each prompt's choices, with their grammar."""
    dialect.requests = [
        attrs.evolve(request, choice=choice) if choice else request
        for request in await dialect.core.compile(plan.requests)
        for choice in range(plan.n)
    ]
