"""Sends a route bodies that each have one part replaced at random."""

import copy
import random

from tests.support.openapi import body_of, check_reply, resolved
from triolet.server.api.openapi import describe

ODD = [None, True, 0, -1, 1, 3, 2**63, 0.5, float("nan"), "", "a", "auto", "user", "\ud800", [], {}]
WORDS = ["type", "role", "content", "text", "name", "function", "schema", "json", "input", "tools"]
KINDS = ["text", "function", "tool", "tool_use", "tool_result", "json_schema", "namespace"]


def odd_value(chance, depth=0):
    match chance.randrange(5 if depth < 3 else 2):
        case 0 | 1:
            return chance.choice(ODD + KINDS)
        case 2:
            return [odd_value(chance, depth + 1) for _ in range(chance.randrange(1, 3))]
    value = {word: odd_value(chance, depth + 1) for word in chance.sample(WORDS, 2)}
    return value | {"type": chance.choice(KINDS)}


def damage(chance, value):
    """Replace one part of the value, at any depth."""
    if not value or not isinstance(value, dict | list) or chance.random() < 0.25:
        return odd_value(chance)
    key = chance.choice(list(value)) if isinstance(value, dict) else chance.randrange(len(value))
    value[key] = damage(chance, value[key])
    return value


async def assert_survives_damage(server, path, good, count=400):
    chance, statuses = random.Random(path), set()
    names = list(resolved(describe(), body_of(path)["schema"])["properties"])
    for _ in range(count):
        body = copy.deepcopy(good)
        name = chance.choice(names if chance.random() < 0.6 else list(body))
        body[name] = damage(chance, body.get(name))
        answer = await server.post(path, body)
        assert answer.status in (200, 400, 404), (body, answer.body)
        assert b"internal_error" not in answer.body, body
        check_reply("POST", path, answer)
        statuses.add(answer.status)
    await server.settle()
    assert {200, 400} <= statuses
