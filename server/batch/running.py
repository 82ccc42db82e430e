"""Answers the lines of a batch file, as many at once as keep the engine full."""

from collections.abc import Callable, Iterable
from functools import partial

import trio

from triolet.server.api.bodies import parse_body
from triolet.server.api.dialects.base import Dialect, ModelRoute, PoolingRoute, new_id
from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.errors import ApiError, api_error_of
from triolet.server.api.models import Models
from triolet.server.api.routes import ENDPOINTS
from triolet.server.api.transcripts import Transcripts
from triolet.server.batch.lines import MAX_LINE, Line
from triolet.server.batch.lineup import Lineup
from triolet.server.common.errors import EngineError, invalid
from triolet.server.engine.generation import Generation

ROUTES = {path: kind for path, kind in ENDPOINTS.items() if issubclass(kind, ModelRoute)}


async def answer_all(
    models: Models,
    lines: Iterable[Line],
    record: Callable[[Line, JsonObject, str | None], None],
    lineup: Lineup | None = None,
) -> None:
    """`record` gets each line, its record's fields, and for a reply the mark of its model."""
    pending = iter(lines)

    async def work() -> None:
        for line in pending:
            record(line, *await _answer(models, line, lineup))

    async with trio.open_nursery() as nursery:
        # Twice the slots, so that a prepared request is waiting whenever one frees.
        for _ in range(2 * max(core.capacity.limits.max_num_seqs for core in models.cores)):
            nursery.start_soon(work)


async def _answer(
    models: Models, line: Line, lineup: Lineup | None
) -> tuple[JsonObject, str | None]:
    custom_id = route = None
    try:
        entry = await models.cores[0].off_loop(partial(_parse, line))
        custom_id = _custom_id(entry)
        route = _route_of(models, entry)
        body = await _reply(route, entry["body"])
    except EngineError:
        raise  # no fault of this line's, so a rerun must try it again
    except Exception as error:
        failure, response = api_error_of(error), None
        if failure.code == "engine_failed":  # it came wrapped in a group
            raise (route.core if route else models.cores[0]).closed_error() from error
        if route is not None:
            route.respell(failure)
            response = _response(route, failure.status, route.error_body(failure))
        details: JsonObject = {"code": failure.code or "invalid_request", "param": failure.param}
        item = f", request {line.number}" * (line.number != line.start)
        details |= {"message": f"Line {line.start}{item}: {failure.message}", "line": line.start}
        return {"custom_id": custom_id, "response": response, "error": details}, None
    index = [route.core.name in core.variants for core in models.cores].index(True)
    mark = lineup.mark(entry["body"].get("model"), index) if lineup else None
    return {"custom_id": custom_id, "response": _response(route, 200, body), "error": None}, mark


def _custom_id(entry: JsonObject) -> str | int:
    given = entry.get("custom_id")
    if isinstance(given, float) and given.is_integer() and abs(given) < 2**53:
        return int(given)  # as a data frame writes it; a larger one has lost digits
    if not isinstance(given, str | int):
        raise invalid("custom_id", "is required, as a string")
    return given


def _response(route: ModelRoute, status: int, body: JsonObject) -> JsonObject:
    return {"status_code": status, "request_id": route.id, "body": body}


def _parse(line: Line) -> JsonObject:
    if len(line.text) > MAX_LINE:
        raise ApiError(413, f"It is longer than {MAX_LINE} characters.", code="body_too_large")
    try:
        return parse_body(line.json_text.encode())
    except UnicodeEncodeError:
        raise ApiError(400, "It is not valid UTF-8 or UTF-16.", code="invalid_json") from None


def _route_of(models: Models, entry: JsonObject) -> ModelRoute:
    if str(entry.get("method") or "POST").strip().upper() != "POST":
        raise invalid("method", "must be POST")
    if (url := str(entry.get("url")).strip()) not in ROUTES:
        raise invalid("url", f"must be one of {', '.join(ROUTES)}")
    if not isinstance(entry.get("body"), dict):
        raise invalid("body", "must be an object")
    return ROUTES[url](models, new_id(ROUTES[url].id_prefix))


async def _reply(route: ModelRoute, body: JsonObject) -> JsonObject:
    route.check(body)
    core = route.core
    route.request = await core.prepare(partial(route.read, body))
    if isinstance(route, PoolingRoute):
        async with core.admit(route.request) as admission:
            return route.whole(await admission.vectors())
    assert isinstance(route, Dialect)
    kept = Transcripts(len(route.request.jobs))

    async def keep(index: int, generation: Generation) -> None:
        async for chunk in generation:
            kept.add(index, chunk)

    async with core.admit(route.request) as admission:
        await admission.read_all(keep)
    return route.whole(kept.chunks)
