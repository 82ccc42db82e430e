"""Answers the lines of a batch file, as many at once as keep the engine full."""

from collections.abc import Callable, Iterable
from functools import partial

import trio

from triolet.server.api.bodies import parse_body
from triolet.server.api.dialects.base import Dialect, new_id
from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.errors import ApiError, api_error_of
from triolet.server.api.routes import ENDPOINTS
from triolet.server.api.transcripts import Transcripts
from triolet.server.batch.lines import MAX_LINE, Line
from triolet.server.common.errors import EngineError, invalid
from triolet.server.engine.core import EngineCore
from triolet.server.engine.generation import Generation

DIALECTS = {path: kind for path, kind in ENDPOINTS.items() if issubclass(kind, Dialect)}


async def answer_all(
    core: EngineCore, lines: Iterable[Line], record: Callable[[Line, JsonObject], None]
) -> None:
    pending = iter(lines)

    async def work() -> None:
        for line in pending:
            record(line, await _answer(core, line))

    async with trio.open_nursery() as nursery:
        # Twice the slots, so that a prepared request is waiting whenever one frees.
        for _ in range(2 * core.capacity.limits.max_num_seqs):
            nursery.start_soon(work)


async def _answer(core: EngineCore, line: Line) -> JsonObject:
    custom_id = dialect = None
    try:
        entry = await core.off_loop(partial(_parse, line))
        if not isinstance(entry.get("custom_id"), str | int):
            raise invalid("custom_id", "is required, as a string")
        custom_id = entry["custom_id"]
        dialect = _dialect_of(core, entry)
        body = await _reply(dialect, entry["body"])
    except EngineError:
        raise  # no fault of this line's, so a rerun must try it again
    except Exception as error:
        failure, response = api_error_of(error), None
        if failure.code == "engine_failed":  # it came wrapped in a group
            raise core.closed_error() from error
        if dialect is not None:
            dialect.respell(failure)
            response = _response(dialect, failure.status, dialect.error_body(failure))
        details = {"code": failure.code or "invalid_request", "param": failure.param}
        details["message"] = f"Line {line.number}: {failure.message}"
        return {
            "custom_id": custom_id,
            "response": response,
            "error": details | {"line": line.number},
        }
    return {"custom_id": custom_id, "response": _response(dialect, 200, body), "error": None}


def _response(dialect: Dialect, status: int, body: JsonObject) -> JsonObject:
    return {"status_code": status, "request_id": dialect.id, "body": body}


def _parse(line: Line) -> JsonObject:
    if len(line.text) > MAX_LINE:
        raise ApiError(413, f"It is longer than {MAX_LINE} characters.", code="body_too_large")
    try:
        return parse_body(line.text.encode())
    except UnicodeEncodeError:
        raise ApiError(400, "It is not valid UTF-8 or UTF-16.", code="invalid_json") from None


def _dialect_of(core: EngineCore, entry: JsonObject) -> Dialect:
    if str(entry.get("method") or "POST").upper() != "POST":
        raise invalid("method", "must be POST")
    if not isinstance(url := entry.get("url"), str) or url not in DIALECTS:
        raise invalid("url", f"must be one of {', '.join(DIALECTS)}")
    if not isinstance(entry.get("body"), dict):
        raise invalid("body", "must be an object")
    return DIALECTS[url](core, new_id(DIALECTS[url].id_prefix))


async def _reply(dialect: Dialect, body: JsonObject) -> JsonObject:
    core = dialect.core
    dialect.check(body)
    dialect.request = await core.prepare(partial(dialect.read, body))
    kept = Transcripts(len(dialect.request.jobs))

    async def keep(index: int, generation: Generation) -> None:
        async for chunk in generation:
            kept.add(index, chunk)

    async with core.admit(dialect.request) as admission:
        await admission.read_all(keep)
    return dialect.whole(kept.chunks)
