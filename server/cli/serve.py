"""`triolet serve`: the process around a server, with its signals, its log and its exit status."""

import contextlib
import logging
import resource
import signal
from collections.abc import AsyncIterator
from typing import Any

import attrs
import click
import trio

from triolet.model.errors import LoadError
from triolet.model.parallel.membership import from_torchrun
from triolet.model.runtime.worker import follow
from triolet.server.api.options import ApiOptions
from triolet.server.cli.config import Configurable, config_option
from triolet.server.cli.flags import flags_of, options_from
from triolet.server.cli.json_log import capture_other_output, early_output
from triolet.server.cli.models import models_from
from triolet.server.cli.process import (
    announce,
    defer_collections,
    fail,
    leave,
    never_wait_for_output,
    say_error,
    start_logging,
    tune_interpreter,
)
from triolet.server.common.errors import EngineError
from triolet.server.engine.engine import open_engines
from triolet.server.engine.options import EngineOptions
from triolet.server.transport.options import HostOptions

logger = logging.getLogger("triolet.serve")

LAST_CHANCE = 5.0  # seconds from a second signal to an exit that waits for nothing


class _Serve(Configurable):
    def parse_words(self, ctx: click.Context, args: list[str], has_a_model: bool) -> list[str]:
        given = {flag: value for flag, value, _ in self.split(args)}
        with early_output(as_json=given.get("--log-format") == "json"):
            return super().parse_words(ctx, args, has_a_model)


@click.command(cls=_Serve)
@click.argument("model", nargs=-1, metavar="MODEL...")
@config_option
@flags_of(HostOptions, ApiOptions, EngineOptions)
@click.option(
    "--log-level",
    type=click.Choice(["debug", "info", "warning", "error"], case_sensitive=False),
    default="info",
    help="debug explains admissions and releases; info has a line for each request. Default: info.",
)
@click.option(
    "--log-format",
    type=click.Choice(["text", "json"]),
    default="text",
    help="json makes each line of the log one object. Default: text.",
)
def serve(model: tuple[str, ...], log_level: str, log_format: str, **flags: Any) -> None:
    """Serve each MODEL, a folder, a GGUF file or a name on the Hugging Face hub, over HTTP.

    Flags that describe one checkpoint go to the first. To give another some of its own, quote them
    with it: "MODEL --quantization int8". Or list the models in a --config file.
    """
    with early_output(as_json := log_format == "json"):
        models = models_from(model, flags)
    process = _Process(models, options_from(HostOptions, flags), options_from(ApiOptions, flags))
    start_logging(log_level, as_json)
    defer_collections()
    _raise_descriptor_limit()
    first, options = process.models[0]
    try:
        member = from_torchrun(options.tensor_parallel_size)
    except LoadError as error:
        fail(error)
    if member is not None and member.rank > 0:
        follow(first, options, member)
    never_wait_for_output()  # not for a follower, whose exit would not wait for its last lines
    if as_json:
        capture_other_output()
    trio.run(process.run)


@attrs.define
class _Process:
    models: list[tuple[str, EngineOptions]]
    hosting: HostOptions
    api: ApiOptions
    _loaded: bool = False
    _draining: trio.Event = attrs.Factory(trio.Event)
    _work: trio.CancelScope = attrs.Factory(trio.CancelScope)

    async def run(self) -> None:
        with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._obey, signals)
                try:
                    with self._work:
                        await self._serve()
                except* (LoadError, OSError, EngineError) as group:
                    fail(group)
                leave(0)

    async def _serve(self) -> None:
        from triolet.server.serve import reserve, serve_on  # here, to keep Quart out of --help

        with reserve(self.hosting) as listener:
            async with open_engines(self.models) as engines:
                self._loaded = True
                tune_interpreter()
                async with trio.open_nursery() as nursery:
                    address = await nursery.start(
                        serve_on, listener, engines, self.hosting, self.api, self._draining.wait
                    )
                    names = ", ".join(engine.model_name for engine in engines)
                    announce(f"Serving {names} on {address.url}", url=address.url)

    async def _obey(self, signals: AsyncIterator[int]) -> None:
        await anext(signals)
        if self._loaded:
            logger.info(
                "Draining for up to %g s; signal again to stop now", self.hosting.shutdown_timeout
            )
            self._draining.set()
            await anext(signals)
        logger.info("Stopping")
        self._work.cancel()
        await trio.sleep(LAST_CHANCE)
        if self._loaded:
            say_error("The engine did not stop, and was abandoned.")
        leave(int(self._loaded))


def _raise_descriptor_limit() -> None:
    # The usual soft limit, 1,024, is below the number of requests that the queue holds.
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(OSError, ValueError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
