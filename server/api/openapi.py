"""The routes' description in OpenAPI 3.1."""

import inspect
from functools import cache
from typing import Any

import attrs

from triolet.server.api import reply_shapes as replies
from triolet.server.api import request_shapes as requests
from triolet.server.api.dialects.anthropic import AnthropicErrors
from triolet.server.api.dialects.base import Dialect, Endpoint
from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.dialects.openai import OpenAiDialect
from triolet.server.api.routes import ENDPOINTS, is_unguarded
from triolet.server.api.shapes import Components, Shape, either, enum, string
from triolet.version import installed_version

_JSON = "application/json"


@attrs.frozen
class _Post:
    name: str
    body: Shape
    reply: Shape
    example: JsonObject
    events: JsonObject | None = None


@attrs.frozen
class _Bodiless:
    path: str
    name: str
    summary: str
    reply: Any  # None if it never succeeds
    errors: tuple[int, ...] = ()
    query: JsonObject = attrs.Factory(dict)  # each parameter's description
    method: str = "get"
    media_type: str = _JSON


_QUESTION = "What is the capital of France?"
_ASKED = {"messages": [{"role": "user", "content": _QUESTION}]}
_BRIEF = {"max_tokens": 16}
_ANSWERS = ["Paris is the capital of France.", "Bread is made of flour."]
_POSTS = (
    _Post(
        "create_chat_completion", requests.CHAT, replies.CHAT, _ASKED | _BRIEF, replies.CHAT_EVENT
    ),
    _Post(
        "create_completion",
        requests.COMPLETION,
        replies.COMPLETION,
        {"prompt": "The capital of France is", **_BRIEF},
        replies.COMPLETION_EVENT,
    ),
    _Post(
        "create_response",
        requests.RESPONSES,
        replies.RESPONSE,
        {"input": _QUESTION, "max_output_tokens": 16},
        replies.RESPONSE_EVENT,
    ),
    _Post("count_input_tokens", requests.INPUT_TOKENS, replies.INPUT_TOKENS, {"input": _QUESTION}),
    _Post(
        "create_message", requests.MESSAGES, replies.MESSAGE, _ASKED | _BRIEF, replies.MESSAGE_EVENT
    ),
    _Post("count_message_tokens", requests.COUNT_TOKENS, replies.TOKEN_COUNT, _ASKED),
    _Post("create_embeddings", requests.EMBEDDINGS, replies.EMBEDDINGS, {"input": _ANSWERS}),
    _Post("rerank", requests.RERANK, replies.RANKING, {"query": _QUESTION, "documents": _ANSWERS}),
    _Post("score", requests.SCORE, replies.SCORES, {"queries": _QUESTION, "documents": _ANSWERS}),
    _Post("classify", requests.CLASSIFY, replies.CLASSIFICATIONS, {"input": _ANSWERS}),
    _Post("tokenize", requests.TOKENIZE, replies.TOKENS, {"prompt": _QUESTION}),
    _Post("detokenize", requests.DETOKENIZE, replies.TEXT, {"tokens": [10, 11, 12]}),
)
_STORED = "/v1/responses/{id}"
_BODILESS = (
    _Bodiless("/v1/models", "list_models", "The models, under each name.", replies.MODELS),
    _Bodiless("/v1/models/{name}", "get_model", "One model.", replies.MODEL, (404,)),
    _Bodiless(
        _STORED, "get_response", "A stored response.", replies.RESPONSE, (400, 404, 405, 503)
    ),
    _Bodiless(
        _STORED,
        "delete_response",
        "Forget a stored response.",
        replies.DELETED,
        (400, 404, 405),
        method="delete",
    ),
    _Bodiless(
        _STORED,
        "change_response",
        "Always refused: a stored response cannot be changed or cancelled.",
        None,
        (400,),
        method="post",
    ),
    _Bodiless(
        "/tokenizer_info",
        "get_tokenizer_info",
        "The tokenizer's settings and its chat template.",
        replies.TOKENIZER_INFO,
        (404,),
        query={"model": "One of /v1/models. Default: the first."},
    ),
    _Bodiless(
        "/health",
        "get_health",
        "200 unless an engine has ended, or has work and completes no step.",
        replies.HEALTH,
        (503,),
    ),
    _Bodiless(
        "/ready",
        "get_ready",
        "As /health, and 503 from the start of a shutdown.",
        replies.HEALTH,
        (503,),
    ),
    _Bodiless("/metrics", "get_metrics", "Prometheus's metrics.", str, media_type="text/plain"),
    _Bodiless("/version", "get_version", "Triolet's version.", replies.VERSION),
    _Bodiless("/openapi.json", "get_openapi", "This description.", JsonObject),
    _Bodiless("/", "get_page", "A chat, and the engine's state.", str, media_type="text/html"),
)
_ERRORS = {
    400: "The request cannot be served as written.",
    401: "The API key is missing or wrong.",
    403: "The page's origin is not allowed.",
    404: "No such model, or stored item.",
    405: "This path is another route's.",
    408: "The upload stalled, or the request timed out.",
    413: "The body is too large.",
    415: "The body is compressed.",
    500: "This request failed, as when its step ran out of memory.",
    503: "The server is full, shutting down or failed.",
}
_POST_ERRORS = 400, 404, 408, 413, 415, 500, 503


def _header(description: str, kind: str = "string", required: bool = True) -> JsonObject:
    return {"description": description, "required": required, "schema": {"type": kind}}


_ERROR_HEADERS = {
    401: {"WWW-Authenticate": _header("Bearer")},
    503: {"Retry-After": _header("Seconds to wait.", "integer")},
}
_REQUEST_ID = {"X-Request-Id": _header("The request's name in the log.")}
_RELAXED = {
    "X-Relaxed-Keywords": _header("Keywords of its schemas that are not enforced.", required=False)
}
_SCHEMES = {
    "bearer": {"type": "http", "scheme": "bearer"},
    "header": {"type": "apiKey", "in": "header", "name": "x-api-key"},
}


@cache
def describe() -> JsonObject:
    components = Components()
    paths: dict[str, JsonObject] = {
        path: {"post": _post(path, kind, components)} for path, kind in ENDPOINTS.items()
    }
    for route in _BODILESS:
        paths.setdefault(route.path, {})[route.method] = _bodiless(route, components)
    paths["/v1/responses"]["post"]["responses"]["200"]["links"] = {
        route.name: {"operationId": route.name, "parameters": {"id": "$response.body#/id"}}
        for route in _BODILESS
        if route.path == _STORED and route.reply
    }
    paths["/v1/models"]["get"]["responses"]["200"]["links"] = {
        "get_model": {
            "operationId": "get_model",
            "parameters": {"name": "$response.body#/first_id"},
        }
    }
    about = "A field that is not listed is ignored, and a null counts as absent."
    return {
        "openapi": "3.1.0",
        "info": {"title": "Triolet", "version": installed_version(), "description": about},
        "paths": paths,
        "components": {
            "schemas": dict(sorted(components.schemas.items())),
            "securitySchemes": _SCHEMES,
        },
        "security": [{}, *({name: []} for name in _SCHEMES)],
    }


def _post(path: str, kind: type[Endpoint], components: Components) -> JsonObject:
    (route,) = (each for each in _POSTS if kind.body_type in each.body.read)
    content = {_JSON: {"schema": components.schema(route.reply)}}
    if route.events:
        content["text/event-stream"] = {"schema": components.schema(_event(kind, route.events))}
    headers = _REQUEST_ID | (_RELAXED if issubclass(kind, Dialect) else {})
    success = {"description": "The reply.", "headers": headers, "content": content}
    error = replies.ANTHROPIC_ERROR if issubclass(kind, AnthropicErrors) else replies.OPENAI_ERROR
    body = {"schema": components.schema(route.body), "example": route.example}
    operation = {
        "operationId": route.name + _alias_suffix(path),
        "summary": inspect.getdoc(kind),
        "requestBody": {"required": True, "content": {_JSON: body}},
        "responses": {"200": success} | _failures(path, _POST_ERRORS, components.schema(error)),
    }
    if kind.refused:
        lines = (f"- `{name}`: {each.reason}." for name, each in kind.refused.items())
        opening = "These fields are refused, unless they ask for nothing:\n"
        operation["description"] = "\n".join([opening, *lines])
    return operation


def _alias_suffix(path: str) -> str:
    """Each of an endpoint's paths needs an operationId of its own."""
    if path == next(first for first, kind in ENDPOINTS.items() if kind is ENDPOINTS[path]):
        return ""
    return f"_{path.rpartition('/')[0].strip('/') or 'unversioned'}"


def _event(kind: type[Endpoint], data: JsonObject) -> JsonObject:
    """OpenAPI 3.1 has no word for a stream's items. Tools take its schema as that of one event."""
    text = string(contentMediaType=_JSON, contentSchema=data)
    if issubclass(kind, OpenAiDialect):
        fields = {"data": either(enum("[DONE]"), text)}
    else:
        fields = {"event": string(), "data": text}
    about = "Each server-sent event, if `stream` is true."
    return {"description": about, "type": "object", "properties": fields, "required": list(fields)}


def _bodiless(route: _Bodiless, components: Components) -> JsonObject:
    responses = _failures(route.path, route.errors, components.schema(replies.OPENAI_ERROR))
    if route.reply:
        content = {route.media_type: {"schema": components.schema(route.reply)}}
        responses = {"200": {"description": "The reply.", "content": content}} | responses
    parameters = [
        {"name": name, "in": "query", "description": meaning, "schema": string()}
        for name, meaning in route.query.items()
    ]
    if variable := route.path.partition("{")[2].removesuffix("}"):
        schema = string(minLength=1)
        parameters.append({"name": variable, "in": "path", "required": True, "schema": schema})
    operation = {
        "operationId": route.name,
        "summary": route.summary,
        "parameters": parameters,
        "responses": responses,
    }
    return operation | ({"security": []} if is_unguarded(route.path) else {})


def _failures(path: str, statuses: tuple[int, ...], schema: JsonObject) -> JsonObject:
    of_access = (403,) if is_unguarded(path) else (401, 403)
    return {
        str(status): {"description": _ERRORS[status], "content": {_JSON: {"schema": schema}}}
        | ({"headers": _ERROR_HEADERS[status]} if status in _ERROR_HEADERS else {})
        for status in sorted((*statuses, *of_access))
    }
