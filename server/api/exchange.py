"""The life of one request: upload, preparation, admission and reply, all in one nursery."""

from functools import partial

import trio
from quart import Request as HttpRequest

from triolet.server.api.bodies import LARGE_BODY_BYTES, parse_body, receive_body
from triolet.server.api.failures import Failure, failure_of, shutting_down
from triolet.server.api.fields import JsonObject
from triolet.server.api.planning import Plan, adopt_plan, make_plan
from triolet.server.api.record import Record, SequenceRecord
from triolet.server.api.replies import EventStream, Responder
from triolet.server.api.service import Service
from triolet.server.api.translation import Dialect, Endpoint, Query, to_json
from triolet.server.engine.generation import Generation
from triolet.server.engine.output import Chunk

FAREWELL_SECONDS = 1.0  # in which a request that was ended may still tell its client
WHOLE_REPLY_NAP = 0.25  # nobody is watching, so tokens are read in batches
INLINE_TOKENS = 256  # more than this, of logprobs or of an echoed prompt, is worded in a thread


class Exchange:
    def __init__(
        self, service: Service, endpoint: Endpoint, request: HttpRequest, record: Record
    ) -> None:
        self._service = service
        self._core = service.core
        self._endpoint = endpoint
        self._request = request
        self._record = record
        self._stream: EventStream | None = None
        self._working = trio.CancelScope()
        self._concluded = False
        self._interruption: Failure | None = None

    async def run(self, responder: Responder) -> None:
        """Whoever cancels this, on a disconnect or otherwise, releases everything it holds."""
        self._responder = responder
        async with trio.open_nursery() as timer:
            if (timeout := self._service.options.request_timeout) is not None:
                timer.start_soon(self._time_out, timeout)
            with self._service.tracking(self.abort):
                async with trio.open_nursery() as self._nursery:
                    try:
                        with self._working:
                            await self._conclude(await self._work())
                    except Exception as error:
                        self._fail(failure_of(error))
                    finally:
                        self._concluded = True  # the nursery may close: nothing more can start
            timer.cancel_scope.cancel()
        if self._nursery.cancel_scope.cancelled_caught:
            self._record.failure = self._record.failure or self._interruption

    def abort(self, failure: Failure) -> None:
        """End the work and tell the client at once, even if the step in flight never ends."""
        if self._interruption is None:
            self._interruption = failure
            self._nursery.cancel_scope.relative_deadline = FAREWELL_SECONDS
            self._fail(failure)

    async def _time_out(self, seconds: float) -> None:
        await trio.sleep(seconds)
        message = f"The request took longer than {seconds:g} s."
        self.abort(Failure(408, message, code="request_timeout", cause="timeout"))

    async def _conclude(self, rest: bytes) -> None:
        if self._concluded:
            return
        self._concluded = True
        if self._stream is None:
            await self._responder.send_json(rest)
        else:
            self._stream.close(rest.decode())

    def _fail(self, failure: Failure) -> None:
        if self._concluded:
            return
        self._concluded = True
        self._working.cancel()
        self._record.failure = failure
        self._endpoint.respell(failure)
        if self._stream is not None and isinstance(self._endpoint, Dialect):
            self._stream.close(self._endpoint.error_frames(failure))
        else:
            body = to_json(self._endpoint.error_body(failure)).encode()
            self._nursery.start_soon(self._responder.send_json, body, failure)

    async def _work(self) -> bytes:
        """Returns the whole reply, or what is left of a streamed one."""
        service, core, endpoint = self._service, self._core, self._endpoint
        if service.draining:
            raise shutting_down()
        if isinstance(endpoint, Dialect):
            core.bridge.check_room(1)  # a full server spends nothing on the body
        with service.body_allowance() as reserve:
            body = await receive_body(self._request, service.options.stall_timeout, reserve)
            large = len(body) > LARGE_BODY_BYTES
            if isinstance(endpoint, Query):
                return await core.off_loop(partial(self._answer, endpoint, body), large=large)
            assert isinstance(endpoint, Dialect)
            plan = await core.off_loop(partial(self._plan, endpoint, body), large=large)
            del body
            await adopt_plan(endpoint, plan)
        return await self._generate(endpoint, plan)

    def _parse(self, raw: bytearray) -> JsonObject:
        body = parse_body(raw)
        if isinstance(label := body.get("request_id"), str):
            self._record.label = self._record.label or label[:256]
        self._endpoint.check(body)
        return body

    def _answer(self, query: Query, raw: bytearray) -> bytes:
        return to_json(query.answer(self._parse(raw))).encode()

    def _plan(self, dialect: Dialect, raw: bytearray) -> Plan:
        return make_plan(dialect, self._parse(raw))

    async def _generate(self, dialect: Dialect, plan: Plan) -> bytes:
        record, metrics, requests = self._record, self._service.metrics, dialect.requests
        kept: list[list[Chunk]] = [[] for _ in requests]
        admission = self._core.admit(requests)
        async with admission as generations:
            record.n = plan.n
            record.sequences = [
                SequenceRecord(metrics, record.arrived, lease, request)
                for lease, request in zip(admission.leases, requests, strict=True)
            ]
            metrics.choices.observe(plan.n)
            if plan.stream:
                # The status line follows admission. Its writer is a sibling of this task, so that
                # a write which is stuck pins no block.
                self._stream = stream = EventStream(self._responder)
                stream.put(dialect.opening())
                self._nursery.start_soon(stream.write)
                if interval := self._service.options.heartbeat_interval:
                    self._nursery.start_soon(stream.beat, dialect.heartbeat, interval)
                reader = partial(self._relay, dialect, stream)
            else:
                reader = partial(self._keep, kept, not requests[0].sampling.stop)
            if len(generations) == 1:
                await reader(0, generations[0])
            else:
                async with trio.open_nursery() as choices:
                    for index, generation in enumerate(generations):
                        choices.start_soon(reader, index, generation)
        if plan.stream:
            return dialect.closing().encode()

        def word() -> bytes:
            return to_json(dialect.whole(kept)).encode()

        weight = sum([_weight(dialect, chunk, chunk is c[0]) for c in kept for chunk in c])
        return word() if weight <= INLINE_TOKENS else await self._core.off_loop(word, large=True)

    async def _relay(
        self, dialect: Dialect, stream: EventStream, index: int, generation: Generation
    ) -> None:
        note = self._record.sequences[index].note
        first = True
        async for chunk in generation:
            note(chunk)
            if (first or chunk.logprobs) and _weight(dialect, chunk, first) > INLINE_TOKENS:
                word = partial(dialect.frames, index, chunk)
                stream.put(await self._core.off_loop(word, large=True))
            else:
                stream.put(dialect.frames(index, chunk))
            first = False

    async def _keep(
        self, kept: list[list[Chunk]], may_nap: bool, index: int, generation: Generation
    ) -> None:
        """Stop strings are found by the reader, so one that has any must keep up."""
        sequence = self._record.sequences[index]
        async for chunk in generation:
            sequence.note(chunk)
            kept[index].append(chunk)
            if may_nap and not sequence.lease.released.is_set():
                with trio.move_on_after(WHOLE_REPLY_NAP):
                    await sequence.lease.released.wait()


def _weight(dialect: Dialect, chunk: Chunk, first: bool) -> int:
    """About how many tokens must be worded one by one."""
    echoed = chunk.usage.prompt_tokens if first and dialect.repeats_prompt else 0
    return len(chunk.logprobs) + echoed
