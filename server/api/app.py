"""The Quart application: its routes, and the hooks that every request passes."""

import logging
import re
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack
from datetime import UTC, datetime
from functools import partial
from typing import TYPE_CHECKING, Any, cast
from urllib.parse import quote

from quart import Request, Response, request
from quart.utils import encode_headers
from quart_trio import QuartTrio
from quart_trio.asgi import TrioASGIHTTPConnection, TrioASGILifespan
from quart_trio.wrappers import TrioResponse
from werkzeug.exceptions import HTTPException, MethodNotAllowed
from werkzeug.routing import Rule

from triolet.server.api import metrics
from triolet.server.api.access import Access, is_preflight
from triolet.server.api.bodies import MAX_BODY_BYTES
from triolet.server.api.dialects.base import Endpoint, new_id
from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.dialects.responses_request import ResponsesEndpoint
from triolet.server.api.dialects.responses_stored import StoredResponse, StoredResponses
from triolet.server.api.encoding import json_pieces, to_json
from triolet.server.api.errors import ApiError, api_error_of, shutting_down
from triolet.server.api.exchange import Exchange
from triolet.server.api.models import Models
from triolet.server.api.openapi import describe
from triolet.server.api.options import ApiOptions
from triolet.server.api.preloading import preload
from triolet.server.api.replies import Responder, failure_headers
from triolet.server.api.request_log import RequestLog
from triolet.server.api.root_path import LACKS_SLASH, under_root_path
from triolet.server.api.routes import ENDPOINTS, is_unguarded, page_paths
from triolet.server.api.state import ServerState
from triolet.server.api.tokenizer_info import tokenizer_info
from triolet.server.engine.core import EngineCore
from triolet.server.engine.engine import Engine, core_of
from triolet.server.page.files import page_files
from triolet.version import installed_version

if TYPE_CHECKING:
    from triolet.server.api.tracing import Tracing

EngineOrOpening = Engine | AbstractAsyncContextManager[Engine]

logger = logging.getLogger("triolet.api")

_REQUEST_LOG = "triolet.request_log"
_SAFE_LABEL = re.compile(r"[-\w.:/=+]{1,128}", re.ASCII)


class _Deferred(TrioResponse):
    """A reply that is only decided while it is sent.

    A view cannot hold a generation for a body generator to release: a generator that never starts
    runs no `finally`. So the view acquires nothing, and `run` owns it all.
    """

    def __init__(self, run: Callable[[Responder], Awaitable[None]]) -> None:
        super().__init__()
        self.run = run
        del self.headers["Content-Type"]


class _Connection(TrioASGIHTTPConnection):
    app: "App"

    @property
    def _transport(self) -> dict[str, Any]:
        """What our own transport adds to a request. Other hosts add nothing."""
        return (self.scope.get("extensions") or {}).get("triolet.transport", {})

    async def __call__(self, receive: Any, send: Any) -> None:
        given = cast(dict[str, Any], self.scope)
        scope = under_root_path(given, self.app.options.root_path, self.app.is_route)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        self._log = scope[_REQUEST_LOG] = RequestLog(scope["method"], path)
        self.scope = cast(Any, scope)
        quiet = is_unguarded(path)
        tracing = None if quiet else self.app.tracing()
        try:
            await super().__call__(receive, send)
        finally:
            self._log.close(
                self.app.server_state.metrics,
                stalled=self._transport.get("stalled", False),
                quiet=quiet,
                trace=partial(tracing.record, headers=scope["headers"]) if tracing else None,
            )

    async def _send_response(self, send: Any, response: Any) -> None:
        if isinstance(response, _Deferred):
            send_now, headers = self._transport.get("send_now"), encode_headers(response.headers)
            await response.run(Responder(send, send_now, headers, self._log))
        else:
            self._log.status, self._log.answered = response.status_code, True
            await super()._send_response(send, response)


class _Lifespan(TrioASGILifespan):
    app: "App"

    async def __call__(self, receive: Any, send: Any) -> None:
        self.app.tracing()  # now, so that no request waits for its imports
        try:
            await self._run(receive, send)
        finally:
            await self.app.stop_tracing()

    async def _run(self, receive: Any, send: Any) -> None:
        if not self.app.opening:
            return await super().__call__(receive, send)
        held: list[Any] = []

        async def hold_back_shutdown(message: Any) -> None:
            # A server that hears of the shutdown may stop before the engine has closed.
            if message["type"].startswith("lifespan.shutdown"):
                held.append(message)
            else:
                await send(message)

        async with AsyncExitStack() as stack:
            try:
                engines = [
                    each if isinstance(each, Engine) else await stack.enter_async_context(each)
                    for each in self.app.opening
                ]
                self.app.attach(engines)
            except Exception as error:
                # To a server, an exception here means that there is no lifespan; it would serve.
                await receive()
                held.append({"type": "lifespan.startup.failed", "message": str(error)})
            else:
                await super().__call__(receive, hold_back_shutdown)
        for message in held:
            await send(message)


class App(QuartTrio):
    """The HTTP API over one engine or several, as an ASGI application."""

    asgi_http_class = _Connection
    asgi_lifespan_class = _Lifespan
    server_state: ServerState

    def __init__(
        self, engine: EngineOrOpening | Sequence[EngineOrOpening], options: ApiOptions
    ) -> None:
        super().__init__("triolet.app", static_folder=None, template_folder=None)
        # Quart's timeout would cut a long stream silently. Uploads are timed as they are read.
        self.config.update(RESPONSE_TIMEOUT=None, MAX_CONTENT_LENGTH=MAX_BODY_BYTES)
        self.url_map.strict_slashes = self.url_map.merge_slashes = False
        self.options = options
        self._replaceable: dict[str, Rule] = {}
        self._traces_url = options.traces_url
        self._tracing: Tracing | None = None
        self._access = Access(options)
        given = list(engine) if isinstance(engine, Sequence) else [engine]
        engines = [each for each in given if isinstance(each, Engine)]
        self.opening = given if len(engines) < len(given) else []
        if not self.opening:
            self.attach(engines)

        self.after_serving(self.stop_tracing)  # before the host hears that it may exit
        self.before_request(self._guard)
        self.after_request(self._add_headers)
        self.register_error_handler(Exception, self._refuse)
        for path, kind in ENDPOINTS.items():
            self.add_url_rule(path, path, partial(self._exchange, kind), methods=["POST"])
        self.route("/v1/responses/<path:name>", methods=["GET", "POST", "DELETE"])(self._stored)
        self.get("/")(self._page)
        for path, name in page_paths().items():
            self.add_url_rule(path, path, partial(self._page_file, name))
        self.get("/v1/models")(self._models)
        self.get("/v1/models/<path:name>")(self._model)
        # Named by their paths, since a program's own views may have their functions' names.
        self.get("/tokenizer_info", endpoint="/tokenizer_info")(self._tokenizer_info)
        self.get("/version", endpoint="/version")(self._version)
        self.get("/health")(self._health)
        self.get("/ready")(self._ready)
        self.get("/metrics")(self._metrics)
        self.get("/openapi.json")(self._openapi)
        rules = self.url_map.iter_rules()
        self._replaceable = {each.rule: each for each in rules if not is_unguarded(each.rule)}

    def add_url_rule(self, rule: str, *args: Any, **options: Any) -> None:
        """A program's route replaces ours, or one that a release adds would hide it."""
        super().add_url_rule(rule, *args, **options)
        if (ours := self._replaceable.get(rule)) and ours.methods:
            for each in self.url_map.iter_rules():
                if each.rule == rule and each is not ours and not each.websocket:
                    ours.methods -= each.methods or set()

    def attach(self, engines: Sequence[Engine]) -> None:
        cores = list(map(core_of, engines))
        self.server_state = ServerState(Models(cores), self.options)
        self._tokenizers = {}
        for core in cores:
            preload(core)
            if core.encoder.tokenizer is not None:
                self._tokenizers[core.base] = tokenizer_info(core.encoder.tokenizer)

    def tracing(self) -> "Tracing | None":
        """It starts with the lifespan, or with the first request where the host runs none."""
        if self._tracing is None and self._traces_url is not None:
            try:
                from triolet.server.api.tracing import Tracing  # here, since it needs an extra

                self._tracing = Tracing(self._traces_url)
            except Exception:  # at a bad OTEL_ variable, which must not cost any request
                logger.exception("OpenTelemetry did not start, so no spans are sent")
                self._traces_url = None
        return self._tracing

    async def stop_tracing(self) -> None:
        tracing, self._tracing = self._tracing, None
        if tracing is not None:
            await tracing.aclose()

    def is_route(self, path: str) -> bool:
        return bool(self.url_map.bind("").allowed_methods(path))

    async def _guard(self) -> Response | None:
        current = _current_request()
        log = _log_of(current)
        log.label = current.headers.get("X-Request-Id")
        log.rule = current.url_rule.rule if current.url_rule else None
        if current.method == "POST" and (kind := ENDPOINTS.get(current.endpoint or "")):
            log.id, log.core = new_id(kind.id_prefix), self.server_state.models.default(kind.task)
        self.server_state.store.expire()
        self._access.check_origin(current)
        if is_preflight(current):  # a browser sends no key with it
            return self.response_class(status=204)
        if not is_unguarded(current.path):
            self._access.check_key(current)
        return None

    async def _add_headers(self, response: Response) -> Response:
        current = _current_request()
        log = _log_of(current)
        label = log.label if log.label and _SAFE_LABEL.fullmatch(log.label) else log.id
        if label is not None:
            response.headers["X-Request-Id"] = label
        if current.path.startswith(("/v1/messages", "/v1/models")):  # where Anthropic's SDK looks
            response.headers["Request-Id"] = label or new_id(Endpoint.id_prefix)
        if "Allow" in response.headers and current.path.rstrip("/") in ENDPOINTS:
            response.headers["Allow"] = "OPTIONS, POST"  # a stored response's rule may match too
        for name, value in self._access.cors_headers(current).items():
            response.headers[name] = value
        return response

    async def _refuse(self, error: Exception) -> Response:
        current = _current_request()
        if isinstance(error, HTTPException):
            message = f"{error.name}: {current.method[:16]} {current.path[:200]}"
            failure = ApiError(error.code or 500, message)
        else:
            failure = api_error_of(error)
        _log_of(current).failure = failure
        endpoint = ENDPOINTS.get(current.path.rstrip("/"), Endpoint)
        response = self._json(endpoint.error_body(failure), failure.status)
        response.headers.update(failure_headers(failure))
        if isinstance(error, MethodNotAllowed):
            response.headers["Allow"] = ", ".join(sorted(error.valid_methods or ()))
        return response

    def _json(self, body: JsonObject, status: int = 200) -> Response:
        return self.response_class(to_json(body), status, content_type="application/json")

    async def _exchange(self, kind: type[Endpoint]) -> Response:
        current = _current_request()
        log = _log_of(current)
        assert log.id is not None
        endpoint = kind(self.server_state.models, log.id)
        if isinstance(endpoint, ResponsesEndpoint):
            endpoint.stored = self._responses_of(current)
        exchange = Exchange(self.server_state, endpoint, current, log)

        async def run(responder: Responder) -> None:
            try:
                await exchange.run(responder)
            finally:
                endpoint.abandon()

        return _Deferred(run)

    def _responses_of(self, current: Request) -> StoredResponses:
        return StoredResponses(self.server_state.store, self._access.owner(current))

    async def _stored(self, name: str) -> Response:
        current = _current_request()
        if current.path.rstrip("/") in ENDPOINTS:
            raise MethodNotAllowed(["OPTIONS", "POST"])
        if current.method == "POST" or "/" in name or current.args.get("stream") == "true":
            message = "This is not supported: a stored response can be read whole, or deleted."
            raise ApiError(400, message, code="not_stored")
        if current.method == "DELETE":
            self._responses_of(current).delete(name)
            return self._json({"id": name, "object": "response.deleted", "deleted": True})
        return _Deferred(partial(self._send_stored, self._responses_of(current).get(name)))

    async def _send_stored(self, response: StoredResponse, responder: Responder) -> None:
        # A slow reader keeps it alive after the store has let it go.
        with self.server_state.body_allowance() as reserve:
            try:
                reserve(response.size)
            except ApiError as failure:
                await responder.send_json(to_json(Endpoint.error_body(failure)), failure)
            else:
                await responder.send_json(json_pieces(response.body))

    async def _tokenizer_info(self) -> Response:
        core = self.server_state.models.choose(_current_request().args.get("model"), None)
        if (info := self._tokenizers.get(core.base)) is None:
            raise ApiError(404, "This model has no tokenizer.")
        return _Deferred(partial(Responder.send_json, body=json_pieces(info)))

    def _card(self, name: str, core: EngineCore) -> JsonObject:
        """One object that both OpenAI's and Anthropic's clients can read."""
        started, length = self.server_state.started, core.capacity.max_model_len
        return {
            "id": name,
            "object": "model",
            "created": started,
            "owned_by": "triolet",
            "max_model_len": length,
            "parent": None if core is core.base else core.base.name,
            "tasks": list(core.tasks),
            "type": "model",
            "display_name": name,
            "created_at": datetime.fromtimestamp(started, UTC).isoformat(),
            "lifecycle": "active",
            "max_input_tokens": length,
            "max_tokens": length,
        }

    async def _page(self) -> Response:
        current = _current_request()
        if cast(dict[str, Any], current.scope).get(LACKS_SLASH):  # its links are relative
            query = quote(current.query_string, safe="%&=+")
            location = f"{quote(current.root_path)}/{'?' * bool(query)}{query}"
            return self.response_class(status=307, headers={"Location": location})
        content, headers = page_files()["index.html"]
        return self.response_class(content, headers=headers)

    async def _page_file(self, name: str) -> Response:
        content, headers = page_files()[name]
        return self.response_class(content, headers=headers)

    async def _models(self) -> Response:
        cards = [self._card(*each) for each in self.server_state.models.by_name.items()]
        ends = {"has_more": False, "first_id": cards[0]["id"], "last_id": cards[-1]["id"]}
        return self._json({"object": "list", "data": cards} | ends)

    async def _model(self, name: str) -> Response:
        models = self.server_state.models
        if name not in models.by_name and f"/{name}" in models.by_name:
            name = f"/{name}"  # a folder's leading slash gets lost on the way
        return self._json(self._card(name, models.choose(name, None)))

    async def _health(self) -> Response:
        cores = self.server_state.models.cores
        if not all(core.healthy for core in cores):
            which = "An" if len(cores) > 1 else "The"  # unnamed, since this route needs no key
            message = f"{which} engine has work and completes no step, or has ended."
            raise ApiError(503, message, code="unhealthy", cause="error")
        return self._json({"status": "ok"})

    async def _ready(self) -> Response:
        if self.server_state.draining:
            raise shutting_down()
        return await self._health()

    async def _metrics(self) -> Response:
        body = self.server_state.metrics.render()
        return self.response_class(body, content_type=metrics.CONTENT_TYPE)

    async def _version(self) -> Response:
        return self._json({"version": installed_version()})

    async def _openapi(self) -> Response:
        prefix = quote(_current_request().root_path)
        return self._json(describe() | ({"servers": [{"url": prefix}]} if prefix else {}))


def _current_request() -> Request:
    return cast(Request, cast(Any, request)._get_current_object())


def _log_of(current: Request) -> RequestLog:
    return cast(RequestLog, cast(dict[str, Any], current.scope)[_REQUEST_LOG])
