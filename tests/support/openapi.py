"""Holds bodies and replies against /openapi.json."""

import json
from functools import cache

import jsonschema_rs

from triolet.server.api.openapi import describe


def resolved(document, schema):
    if "$ref" not in schema:
        return schema
    return document["components"]["schemas"][schema["$ref"].removeprefix("#/components/schemas/")]


def body_of(path):
    return describe()["paths"][path]["post"]["requestBody"]["content"]["application/json"]


@cache
def _validator(schema, closed):
    named = describe()["components"]["schemas"]
    if closed:
        named = {name: each | {"additionalProperties": False} for name, each in named.items()}
    whole = json.loads(schema) | {"components": {"schemas": named}}
    return jsonschema_rs.Draft202012Validator(whole, validate_formats=True)


def allows(path, body):
    return _validator(json.dumps(body_of(path)["schema"]), False).is_valid(body)


def check_reply(method, path, answer):
    """Stricter than the document: a field that it does not list fails too."""
    described = describe()["paths"][path][method.lower()]["responses"][str(answer.status)]
    for name, header in described.get("headers", {}).items():
        assert name.lower() in answer.headers or not header["required"], name
    media_type = answer.headers["content-type"].partition(";")[0]
    schema = described["content"][media_type]["schema"]
    if media_type == "text/event-stream":
        data = schema["properties"]["data"]
        schema, values = data.get("anyOf", [data])[-1]["contentSchema"], answer.events
    else:
        values = [answer.json if media_type == "application/json" else answer.body.decode()]
    for value in values:
        # An error may quote a lone surrogate, which the validator cannot take.
        text = json.dumps(value, ensure_ascii=False).encode(errors="replace")
        _validator(json.dumps(schema), True).validate(json.loads(text))
