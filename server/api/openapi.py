"""The routes' description in OpenAPI."""

import inspect
from functools import cache
from typing import Any, get_args, get_origin

import attrs

from triolet.server.api.dialects.base import Dialect, Endpoint
from triolet.server.api.dialects.fields import JsonObject, alternatives
from triolet.server.api.routes import ENDPOINTS, is_unguarded
from triolet.version import installed_version

_PAGES = {
    "/": "A page with a chat and the engine's state.",
    "/v1/models": "List the models, under each of their names.",
    "/v1/models/{name}": "Describe one model.",
    "/v1/responses/{id}": "A stored response.",
    "/tokenizer_info": "The tokenizer's settings and its chat template.",
    "/health": "200 unless an engine has ended, or has work and completes no step.",
    "/ready": "As /health, and 503 from the start of a shutdown.",
    "/metrics": "Metrics, in Prometheus's text format.",
    "/version": "Triolet's version.",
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
        "info": {"title": "Triolet", "version": installed_version()},
        "paths": paths,
        "components": {"securitySchemes": schemes},
        "security": [{}, *({name: []} for name in schemes)],
    }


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
    if is_unguarded(path):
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
