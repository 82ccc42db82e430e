"""The engine as the rest of the server sees it. `Engine` is its public face."""

import copy
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import Any, TypeVar

import attrs
import trio

from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.model.errors import LoadError
from triolet.model.networks.vision.tiling import Tiler
from triolet.scheduler.batch import Adapter, Statistics
from triolet.server.common.errors import EngineError, OverloadedError, RequestError
from triolet.server.common.threads import Threads
from triolet.server.engine.admission import Admission
from triolet.server.engine.bridge import Bridge, OpenRunner
from triolet.server.engine.defaults import GenerationOverrides
from triolet.server.engine.fetching import AT_ONCE, fetch_all
from triolet.server.engine.lease import Lease
from triolet.server.engine.masking import MaskServer
from triolet.server.engine.options import EngineOptions
from triolet.server.engine.pixels import PixelStore
from triolet.server.engine.pooling import Pooler, PoolingInputs, Task, tasks_of
from triolet.server.engine.request import Inputs, Request, build_request
from triolet.server.engine.thinking_budget import ThinkingBudget
from triolet.server.text.grammar.compiler import GrammarCompiler
from triolet.server.text.grammar.process import GrammarRefused
from triolet.server.text.grammar.schemas import Enforceable, enforceable
from triolet.server.text.grammar.writing import write_grammar
from triolet.server.text.images.sources import FETCHED, NeedsFetching
from triolet.server.text.pooled_texts import TextTokenizer
from triolet.server.text.prompts import PromptEncoder
from triolet.server.text.template import PLAIN, ReplyFormat

GRACE_AFTER_DEATH = 0.1  # seconds in which readers see the error before their tasks are cancelled

AnyInputs = Inputs | PoolingInputs
T = TypeVar("T")


class EngineCore:
    """The engine as the HTTP API, `run-batch` and `Engine` use it: `prepare` a request, then
    `admit` it for the length of a block."""

    def __init__(
        self,
        names: Sequence[str],
        bridge: Bridge,
        encoder: PromptEncoder,
        defaults: GenerationDefaults,
        services: trio.Nursery,
        pooler: Pooler | None = None,
        overrides: GenerationOverrides | None = None,
    ) -> None:
        """`services` is open for as long as the step thread runs."""
        self.name, self.names = names[0], names
        self.base = self  # the model without an adapter
        self.variants = dict.fromkeys(names, self)  # it and its adapters, by each of their names
        self._adapter: Adapter | None = None
        self.tasks = tasks_of(pooler.pipeline if pooler else None, bridge.capacity)
        self._pooler = pooler
        self._bridge = bridge
        self.capacity = bridge.capacity
        self.encoder = encoder
        self._threads = Threads()
        self.pixels = (
            PixelStore(encoder.images.tiler, self._threads.run) if encoder.images else None
        )
        self._fetching = trio.CapacityLimiter(AT_ONCE)
        self.overrides = overrides or GenerationOverrides()
        self._defaults = self.overrides.over(defaults)
        self._services = services
        vocab_size = bridge.capacity.vocab_size
        self._grammars = GrammarCompiler(services, encoder.backend, defaults.end_tokens, vocab_size)

    def with_adapter(self, names: Sequence[str], adapter: Adapter) -> "EngineCore":
        """The same engine under other names, whose requests use that adapter."""
        variant = copy.copy(self)
        variant.name, variant.names, variant._adapter = names[0], names, adapter
        self.variants.update(dict.fromkeys(names, variant))
        return variant

    @property
    def healthy(self) -> bool:
        return self._bridge.healthy

    @property
    def most_sequences(self) -> int:
        return self._bridge.most_sequences

    @property
    def ended(self) -> trio.Event:
        """Set once the step thread has stopped, died or been given up."""
        return self._bridge.ended

    def closed_error(self) -> EngineError:
        return self._bridge.closed_error()

    def statistics(self) -> Statistics:
        return self._bridge.statistics()

    @property
    def reads_images(self) -> bool:
        return self.encoder.images is not None

    @property
    def pooler(self) -> Pooler:
        assert self._pooler is not None  # `require` has been asked
        return self._pooler

    def require(self, task: Task, advice: str = "") -> None:
        if task not in self.tasks:
            cause = f"The model {self.name!r} cannot {task}. It can {' or '.join(self.tasks)}."
            raise RequestError(f"{cause} {advice}".strip(), "model", "unsupported_task")

    def check_room(self) -> None:
        """Raise unless a request could be admitted now."""
        self._bridge.check_room(1)

    async def off_loop(self, work: Callable[[], T], *, large: bool = False) -> T:
        """Run `work` in a thread, and again if it turns out to need images from other hosts."""
        try:
            return await self._threads.run(work, large=large)
        except NeedsFetching as needs:
            params = needs.params
        async with self._fetching:
            token = FETCHED.set(await fetch_all(params))
            try:
                return await self._threads.run(work, large=True)
            finally:
                FETCHED.reset(token)

    async def prepare(self, read: Callable[[], AnyInputs], *, large: bool = False) -> Request:
        """Call `read` in a thread, then tokenize, validate and compile what it gives.

        A prepared request holds nothing of the engine's, so there is nothing to release.
        """
        return await self.compile(await self.off_loop(lambda: self.build(read()), large=large))

    def build(self, inputs: AnyInputs) -> Request:
        """The first half of `prepare`, which runs off the event loop."""
        if isinstance(inputs, PoolingInputs):
            count = sum(len(each.texts) for each in inputs.fields)
            self._bridge.check_size(count, inputs.texts.param)
            return self.pooler.build_request(inputs)
        self.require("generate")
        self._bridge.check_size(len(inputs.prompts) * inputs.n)
        sampling = self.overrides.with_length(inputs.sampling, self.capacity.max_model_len)
        inputs = attrs.evolve(inputs, sampling=sampling)
        return build_request(inputs, self.encoder, self._defaults, self.capacity, self._adapter)

    async def compile(self, request: Request) -> Request:
        """The second half, which adds the grammar."""
        if not request.needs_grammar:
            return request
        structure = request.sampling.structured_outputs
        grammar, held = await self._compile(structure, request.reply_format)
        reply_format = attrs.evolve(request.reply_format, types=held.reply_format.types)
        return attrs.evolve(
            request, grammar=grammar, relaxed=held.relaxed, reply_format=reply_format
        )

    def admit(self, request: Request, *, packed: bool = True) -> Admission:
        vocabulary = self.encoder.vocabulary
        return Admission(self._bridge, vocabulary, request, self._serve_masks, packed, self.pixels)

    async def _compile(
        self, structure: Mapping[str, Any] | None, reply_format: ReplyFormat
    ) -> tuple[str, Enforceable]:
        """The grammar, and what it enforces."""

        def token_of(marker: str) -> int | None:
            token: int | None = self.encoder.need_backend("messages").token_to_id(marker)
            return token if token in special else None

        try:
            self._bridge.check_open()
            special = await self._grammars.special_tokens()
            held = await enforceable(structure, reply_format, self._grammars, self.off_loop)
            write = partial(write_grammar, held.structure, held.reply_format, token_of)
            await self._grammars.check(grammar := await self.off_loop(write))
            return grammar, held
        except OSError as error:
            self._bridge.check_open()
            raise OverloadedError(f"The server cannot compile a grammar now: {error}") from None
        except GrammarRefused as error:
            problem = str(error)
        if structure is not None and reply_format.calls is not None:
            await self._compile(structure, PLAIN)  # blame the answer only if it fails alone
        param = "structured_outputs" if reply_format.calls is None else "tools"
        raise RequestError(f"{param} cannot be enforced: {problem}", param, "invalid_grammar")

    def _serve_masks(
        self, grammar: str | None, budget: ThinkingBudget | None, leases: list[Lease]
    ) -> MaskServer:
        server = MaskServer(self._bridge, self._grammars, grammar, budget, leases)
        self._services.start_soon(server.run)
        return server


@asynccontextmanager
async def open_core(
    name: str,
    open_runner: OpenRunner,
    encoder: PromptEncoder,
    defaults: GenerationDefaults,
    options: EngineOptions,
    run_ranks: Callable[[Callable[[Exception], None]], Awaitable[None]] | None = None,
    texts: TextTokenizer | None = None,
    tiler: Tiler | None = None,
) -> AsyncIterator[EngineCore]:
    """`run_ranks` reports a lost rank to its argument, and is cancelled once the bridge ends."""
    bridge = Bridge(options.max_queued_requests, options.step_timeout)
    opened = False
    services: trio.Nursery

    def lose_rank(error: Exception) -> None:
        bridge.give_up(error if opened else LoadError(str(error)))

    async def supervise(body: trio.CancelScope) -> None:
        nonlocal services
        # Shielded: the thread needs the other ranks, and masks, until it has stopped.
        with trio.CancelScope(shield=True):
            async with trio.open_nursery() as services:
                if run_ranks is not None:
                    services.start_soon(run_ranks, lose_rank)
                await bridge.run(open_runner)
                services.cancel_scope.cancel()
        if bridge.error is not None:
            await trio.sleep(GRACE_AFTER_DEATH)
            body.cancel()

    escaped: BaseException | None = None
    try:
        async with trio.open_nursery() as nursery:
            try:
                nursery.start_soon(supervise, nursery.cancel_scope)
                await bridge.loaded.wait()
                if bridge.error is None:
                    opened = True
                    pooler = (
                        Pooler(texts, bridge.capacity, options.auto_truncate) if texts else None
                    )
                    if tiler is not None and bridge.capacity.limits.tower:
                        encoder.accept_images(tiler, options.media_hosts)
                    names, overrides = options.names_of(name), options.generation_overrides
                    yield EngineCore(names, bridge, encoder, defaults, services, pooler, overrides)
            finally:
                bridge.stop()
    except BaseExceptionGroup as group:
        # The nursery is ours, not the caller's: what their block raised comes out as it was.
        escaped = group.exceptions[0] if len(group.exceptions) == 1 else group
    if bridge.error is not None and not opened and escaped is None:
        raise bridge.error
    if bridge.error is not None and _only_echoes_death(escaped):
        raise bridge.closed_error()
    if escaped is not None:
        raise escaped


def _only_echoes_death(error: BaseException | None) -> bool:
    if isinstance(error, BaseExceptionGroup):
        return all(map(_only_echoes_death, error.exceptions))
    return error is None or isinstance(error, EngineError | trio.Cancelled)
