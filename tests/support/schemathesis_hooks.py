"""Loaded by schemathesis. It keeps generated requests cheap, and lets more of them be served."""

import random

import schemathesis

LIMITS = {
    "/v1/chat/completions": "max_tokens",
    "/v1/completions": "max_tokens",
    "/v1/messages": "max_tokens",
    "/v1/responses": "max_output_tokens",
}
NEEDED = {"messages", "prompt", "input", "query", "queries", "documents", "tokens"}


def chance_of(body):
    return random.Random(ascii(body))


@schemathesis.hook
def map_body(context, body):
    """One of forty random fields is nearly always refused, so most bodies keep only two."""
    chance = chance_of(body)
    if not isinstance(body, dict) or chance.random() < 0.2:
        return body
    others = sorted(body.keys() - NEEDED - {"model"})
    kept = NEEDED | set(chance.sample(others, min(2, len(others))))
    return {name: value for name, value in body.items() if name in kept}


@schemathesis.hook
def before_call(context, case, kwargs):
    """With no limit, a reply fills the context. And few bodies would ask for a stream."""
    if (limit := LIMITS.get(case.path)) and isinstance(case.body, dict):
        case.body = {limit: 4, "stream": chance_of(case.body).random() < 0.5} | case.body
