"""The routes, and their description in OpenAPI."""

import inspect
from functools import cache
from importlib.metadata import PackageNotFoundError, version
from typing import Any, get_args, get_origin

import attrs

from triolet.server.api.dialects.anthropic import CountTokens, Messages
from triolet.server.api.dialects.base import Dialect, Endpoint
from triolet.server.api.dialects.chat import ChatCompletions
from triolet.server.api.dialects.completions import Completions
from triolet.server.api.dialects.embeddings import Embeddings
from triolet.server.api.dialects.fields import JsonObject, alternatives
from triolet.server.api.dialects.responses import Responses
from triolet.server.api.dialects.responses_request import InputTokens
from triolet.server.api.dialects.scores import Classify, Rerank, Score
from triolet.server.api.dialects.tokenize import Detokenize, Tokenize

ENDPOINTS: dict[str, type[Endpoint]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/responses/input_tokens": InputTokens,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
    "/rerank": Rerank,
    "/v1/score": Score,
    "/score": Score,
    "/classify": Classify,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}
UNGUARDED = ("/", "/health", "/ready", "/metrics")

_PAGES = {
    "/": "A page with a chat and the engine's state.",
    "/v1/models": "List the models, under each of their names.",
    "/v1/models/{name}": "Describe one model.",
    "/v1/responses/{id}": "A stored response.",
    "/tokenizer_info": "The tokenizer's settings and its chat template.",
    "/health": "200 unless an engine has ended, or has work and completes no step.",
    "/ready": "As /health, and 503 from the start of a shutdown.",
    "/metrics": "Metrics, in Prometheus's text format.",
    "/openapi.json": "This description.",
}
_ERRORS = {
    "400": "The request cannot be served as written.",
    "401": "The API key is missing or wrong.",
    "403": "The page's origin is not allowed.",
    "404": "No such model, or stored item.",
    "408": "The upload stalled, or the request timed out.",
    "413": "The body is too large.",
    "503": "The server is full, shutting down or failed. See Retry-After.",
}
_JSON_TYPES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "string",
    list: "array",
    dict: "object",
}


@cache
def describe() -> JsonObject:
    paths = {path: {"post": _post(kind)} for path, kind in ENDPOINTS.items()}
    paths |= {path: {"get": _get(path, summary)} for path, summary in _PAGES.items()}
    paths["/v1/responses/{id}"]["delete"] = _get("/v1/responses/{id}", "Forget a stored response.")
    schemes = {
        "bearer": {"type": "http", "scheme": "bearer"},
        "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "Triolet", "version": _version()},
        "paths": paths,
        "components": {"securitySchemes": schemes},
        "security": [{}, *({name: []} for name in schemes)],
    }


def _version() -> str:
    try:
        return version("triolet")
    except PackageNotFoundError:  # a checkout that was never installed
        return "unknown"


def _post(kind: type[Endpoint]) -> JsonObject:
    replies: JsonObject = {"application/json": {"schema": {"type": "object"}}}
    if issubclass(kind, Dialect):
        replies["text/event-stream"] = {"schema": {"type": "string"}}
    body = {"application/json": {"schema": _schema(kind.body_type)}}
    return {
        "summary": inspect.getdoc(kind),
        "requestBody": {"required": True, "content": body},
        "responses": {"200": {"description": "The reply.", "content": replies}}
        | {status: {"description": meaning} for status, meaning in _ERRORS.items()},
    }


def _get(path: str, summary: str) -> JsonObject:
    operation: JsonObject = {"summary": summary, "responses": {"200": {"description": "Success."}}}
    if path in UNGUARDED:
        operation["security"] = []
    if variable := path.partition("{")[2].removesuffix("}"):
        name = {"name": variable, "in": "path", "required": True, "schema": {"type": "string"}}
        operation["parameters"] = [name]
    return operation


def _schema(annotation: Any) -> JsonObject:
    if len(options := alternatives(annotation)) > 1:
        return {"anyOf": list(map(_schema, options))}
    kind = get_origin(options[0]) or options[0]
    if attrs.has(kind):
        fields = attrs.fields(kind)
        properties = {field.name: _schema(field.type) for field in fields}
        for field in fields:
            if type(field.default) in _JSON_TYPES:
                properties[field.name]["default"] = field.default
        required = [field.name for field in fields if field.default is attrs.NOTHING]
        return {"type": "object", "properties": properties, "required": required}
    schema: JsonObject = {"type": _JSON_TYPES[kind]} if kind in _JSON_TYPES else {}
    return schema | {"items": _schema(get_args(options[0])[0])} if kind is list else schema
