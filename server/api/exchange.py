"""The life of one request: upload, preparation, admission and reply, all in one nursery."""

from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import partial
from typing import TypeVar

import trio
from quart import Request as HttpRequest

from triolet.server.api.bodies import LARGE_BODY_BYTES, parse_body, receive_body
from triolet.server.api.dialects.base import (
    Dialect,
    Endpoint,
    ModelRoute,
    PoolingRoute,
    Query,
    TurnsOutLarge,
)
from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.encoding import LazyText, json_pieces, to_json
from triolet.server.api.errors import ApiError, api_error_of, shutting_down
from triolet.server.api.metrics import Metrics
from triolet.server.api.replies import EventStream, Responder
from triolet.server.api.request_log import RequestLog, SequenceLog
from triolet.server.api.state import REQUEST_OVERHEAD_BYTES, ServerState
from triolet.server.api.transcripts import Transcripts
from triolet.server.common.logprobs import count_entries
from triolet.server.common.threads import forget_locals
from triolet.server.engine.admission import Admission
from triolet.server.engine.generation import Generation
from triolet.server.text.images.sources import NeedsFetching

T = TypeVar("T")

FAREWELL_SECONDS = 1.0  # in which a request that was ended may still tell its client
WHOLE_REPLY_NAP = 0.25  # nobody is watching, so tokens are read in batches
CHUNK_BYTES, LOGPROB_BYTES = 1024, 8  # about what each holds while it waits to be serialized


class Exchange:
    """Handles one POST: reads its body, prepares and admits it, and writes the reply."""

    def __init__(
        self, state: ServerState, endpoint: Endpoint, request: HttpRequest, log: RequestLog
    ) -> None:
        self._state = state
        self._endpoint = endpoint
        self._request = request
        self._log = log
        self._stream: EventStream | None = None
        self._working = trio.CancelScope()
        self._concluded = False
        self._interruption: ApiError | None = None

    async def run(self, responder: Responder) -> None:
        """Whoever cancels this, on a disconnect or otherwise, releases everything it holds."""
        self._responder = responder
        async with trio.open_nursery() as timer:
            if (timeout := self._state.options.request_timeout) is not None:
                timer.start_soon(self._time_out, timeout)
            # What a reply repeats of its body is held until the reply has been written.
            with self._state.tracking(self.abort), self._state.body_allowance() as reserve:
                async with trio.open_nursery() as self._nursery:
                    try:
                        with self._working:
                            await self._conclude(await self._work(reserve))
                    except Exception as error:
                        self._fail(failure := api_error_of(error))
                        # Also if it came too late to tell, while the reply was being serialized.
                        self._log.failure = self._log.failure or failure
                        forget_locals(error)
                    finally:
                        self._concluded = True  # the nursery may close: nothing more can start
            timer.cancel_scope.cancel()
        if self._nursery.cancel_scope.cancelled_caught:
            self._log.failure = self._log.failure or self._interruption

    def abort(self, failure: ApiError) -> None:
        """End the work and tell the client at once, even if the step in flight never ends."""
        if self._interruption is None:
            self._interruption = failure
            self._nursery.cancel_scope.relative_deadline = FAREWELL_SECONDS
            self._fail(failure)

    async def _time_out(self, seconds: float) -> None:
        await trio.sleep(seconds)
        message = f"The request took longer than {seconds:g} s."
        self.abort(ApiError(408, message, code="request_timeout", cause="timeout"))

    async def _conclude(self, rest: LazyText) -> None:
        if self._concluded:
            return
        self._concluded = True
        if self._stream is None:
            await self._responder.send_json(rest)
        else:
            self._stream.close(rest)

    def _fail(self, failure: ApiError) -> None:
        if self._concluded:
            return
        self._concluded = True
        self._working.cancel()
        self._log.failure = failure
        self._endpoint.respell(failure)
        if self._stream is not None and isinstance(self._endpoint, Dialect):
            self._stream.close(self._endpoint.error_frames(failure))
        else:
            body = to_json(self._endpoint.error_body(failure))
            self._nursery.start_soon(self._responder.send_json, body, failure)

    async def _work(self, reserve_echo: Callable[[int], None]) -> LazyText:
        """Returns the whole reply, or what is left of a streamed one."""
        state, endpoint = self._state, self._endpoint
        if state.draining:
            raise shutting_down()
        if isinstance(endpoint, ModelRoute):
            state.models.check_room(endpoint.task)  # a full server spends nothing on the body
        with state.body_allowance() as reserve:
            reserve(REQUEST_OVERHEAD_BYTES)
            body = await receive_body(self._request, state.options.stall_timeout, reserve)
            if isinstance(endpoint, Query):
                return json_pieces(await self._read(body, endpoint.answer))
            assert isinstance(endpoint, ModelRoute)
            request = await self._read(body, endpoint.build)
            endpoint.request = await endpoint.core.compile(request)
        reserve_echo(endpoint.echoed_bytes)
        self._responder.note_relaxed(endpoint.request.relaxed)
        if isinstance(endpoint, PoolingRoute):
            # Its vectors wait in memory for as long as the client takes to read them.
            reserve_echo(4 * len(request.jobs) * endpoint.core.capacity.vector_size)
            return await self._pool(endpoint)
        assert isinstance(endpoint, Dialect)
        return await self._generate(endpoint)

    async def _read(self, body: bytearray, read: Callable[[JsonObject], T]) -> T:
        run = self._endpoint.core.off_loop
        if len(body) <= LARGE_BODY_BYTES:
            with suppress(TurnsOutLarge):
                found = await run(self._reading(body.copy(), read), large=False)
                body.clear()
                return found
        self._endpoint.is_large = True
        return await run(self._reading(body, read), large=True)

    def _reading(self, body: bytearray, read: Callable[[JsonObject], T]) -> Callable[[], T]:
        """Parsing uses the body up, and one whose images must be fetched is read twice."""
        kept: list[JsonObject] = []

        def work() -> T:
            parsed = kept.pop() if kept else self._parse(body)
            try:
                return read(parsed)
            except NeedsFetching:
                kept.append(parsed)
                raise

        return work

    def _parse(self, raw: bytearray) -> JsonObject:
        try:
            body = parse_body(raw)
        finally:
            raw.clear()  # now, whoever still refers to it
        if isinstance(label := body.get("request_id"), str):
            self._log.label = self._log.label or label[:256]
        self._endpoint.check(body)
        self._log.core = self._endpoint.core
        return body

    def _log_sequences(self, route: ModelRoute, admission: Admission) -> Metrics:
        log, metrics = self._log, self._state.metrics.of[route.core.base]
        log.n = route.request.n
        log.sequences = [
            SequenceLog(metrics, log.arrived, lease, job)
            for lease, job in zip(admission.leases, route.request.jobs, strict=True)
        ]
        return metrics

    async def _pool(self, route: PoolingRoute) -> LazyText:
        def note(index: int, cached_tokens: int) -> None:
            self._log.sequences[index].note_vector(cached_tokens)

        async with route.core.admit(route.request) as admission:
            self._log_sequences(route, admission)
            vectors = await admission.vectors(note)
        return json_pieces(route.whole(vectors))

    async def _generate(self, dialect: Dialect) -> LazyText:
        request = dialect.request
        async with AsyncExitStack() as stack:
            # Its images may have to wait for room, and count as a body until then. That wait
            # lasts as long as others generate, so it must leave room for bodies of text.
            with self._state.body_allowance(share=0.75) as reserve:
                reserve(request.image_bytes + REQUEST_OVERHEAD_BYTES * bool(request.images))
                admission = await stack.enter_async_context(dialect.core.admit(request))
            self._log_sequences(dialect, admission).choices.observe(request.n)
            self._log.settings = {
                "temperature": float(request.settings[0].temperature),
                "top_p": float(request.settings[0].top_p),
                "max_tokens": request.sampling.max_tokens,
            }
            if not dialect.stream:
                kept = Transcripts(len(request.jobs))
                await admission.read_all(partial(self._keep, kept, not request.sampling.stop))
                return json_pieces(dialect.whole(kept.chunks))
            # The status line follows admission. Its writer is a sibling of this task, so that a
            # write which is stuck pins no block.
            self._stream = stream = EventStream(self._responder)
            stream.put(dialect.opening())
            self._nursery.start_soon(stream.write)
            if interval := self._state.options.heartbeat_interval:
                self._nursery.start_soon(stream.beat, dialect.heartbeat, interval)
            await admission.read_all(partial(self._relay, dialect, stream))
        return dialect.closing()

    async def _relay(
        self, dialect: Dialect, stream: EventStream, index: int, generation: Generation
    ) -> None:
        note = self._log.sequences[index].note
        async for chunk in generation:
            note(chunk)
            stream.check_backlog()
            if isinstance(frames := dialect.frames(index, chunk), str):
                stream.put(frames)
            else:
                entries = count_entries(chunk.logprobs) + count_entries(chunk.prompt_logprobs)
                stream.put(frames, CHUNK_BYTES + LOGPROB_BYTES * entries)

    async def _keep(
        self, kept: Transcripts, may_nap: bool, index: int, generation: Generation
    ) -> None:
        """Stop strings are found by the reader, so one that has any must keep up."""
        sequence = self._log.sequences[index]
        async for chunk in generation:
            sequence.note(chunk)
            kept.add(index, chunk)
            if may_nap and not sequence.lease.released.is_set():
                with trio.move_on_after(WHOLE_REPLY_NAP):
                    await sequence.lease.released.wait()
