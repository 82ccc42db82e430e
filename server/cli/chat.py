"""`triolet chat`: a conversation in the terminal, with a model in this process or on a server."""

import os
import re
import signal
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from functools import partial
from typing import Any

import attrs
import click
import trio

from triolet.model.errors import LoadError
from triolet.server.api.options import API_KEY_VARIABLE
from triolet.server.cli.flags import flags_of, options_from
from triolet.server.cli.process import fail, leave, start_logging
from triolet.server.cli.spellings import Forgiving
from triolet.server.client import ClientError, first_model, open_reply
from triolet.server.common.errors import EngineError, GenerationError, RequestError
from triolet.server.engine.engine import Engine, open_engine
from triolet.server.engine.options import EngineOptions

Messages = list[dict[str, str]]
Show = Callable[[str, str, str | None], None]  # reasoning, text, and a finish reason at the end
Ask = Callable[[Messages, Show], Awaitable[None]]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not drive the terminal


@click.command(cls=Forgiving)
@click.argument("model", required=False)
@click.option("--url", help="Talk to this server, and load no model.")
@click.option(
    "--api-key", envvar=API_KEY_VARIABLE, help=f"For --url. Default: ${API_KEY_VARIABLE}."
)
@click.option("--system-prompt", help="The conversation's system message.")
@flags_of(EngineOptions, without=("max_queued_requests", "served_model_name"))
def chat(
    model: str | None, url: str | None, api_key: str | None, system_prompt: str | None, **flags: Any
) -> None:
    """Chat with MODEL. Ctrl-C stops a reply, /clear starts afresh, and Ctrl-D leaves."""
    if model is None and url is None:
        raise click.UsageError("give a MODEL, or the --url of a server")
    if url is not None and not re.match("https?://", url):
        raise click.UsageError("--url must begin with http:// or https://")
    if url is not None and any(value is not None for value in flags.values()):
        raise click.UsageError("engine flags have no effect with --url")
    options = options_from(EngineOptions, flags)
    if len(options.lora_modules) > 1:
        raise click.UsageError("give --lora-modules only the adapter to chat with")
    adapter = next((name for name, _ in options.lora_modules), None)
    opening = [{"role": "system", "content": system_prompt}] if system_prompt else []

    async def run() -> None:
        async with AsyncExitStack() as stack:
            if url is None:
                engine = open_engine(model or "", **attrs.asdict(options))
                ask: Ask = partial(_ask_engine, await stack.enter_async_context(engine), adapter)
            else:
                base = url.rstrip("/").removesuffix("/v1")
                ask = partial(_ask_server, base, api_key, model or await first_model(base, api_key))
            await _Conversation(ask, opening).run()

    start_logging()
    try:
        trio.run(run)
    except* (LoadError, ClientError, EngineError) as group:
        fail(group)
    except* KeyboardInterrupt:  # while the model was loading
        leave(128 + signal.SIGINT)
    leave(0)


async def _ask_engine(engine: Engine, adapter: str | None, messages: Messages, show: Show) -> None:
    async with engine.generate(messages, model=adapter) as generation:
        async for chunk in generation:
            show(chunk.reasoning, chunk.text, chunk.finish_reason)


async def _ask_server(
    base: str, key: str | None, model: str, messages: Messages, show: Show
) -> None:
    body, reason = {"model": model, "messages": messages, "stream": True}, None
    async with open_reply(f"{base}/v1/chat/completions", key, body) as reply:
        async for event in reply:
            if "error" in event:
                raise ClientError(event["error"]["message"])
            for choice in event["choices"]:
                delta, reason = choice["delta"], choice.get("finish_reason")
                show(delta.get("reasoning_content") or "", delta.get("content") or "", reason)
    if reason is None:
        raise ClientError("the connection ended before the reply did")


class _Conversation:
    def __init__(self, ask: Ask, opening: Messages) -> None:
        self._ask = ask
        self._opening = opening
        self._messages = list(opening)
        self._typed = b""
        self._interruptible = trio.CancelScope()

    async def run(self) -> None:
        async def obey() -> None:
            async for _ in signals:
                self._interruptible.cancel()

        with trio.open_signal_receiver(signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(obey)
                while (line := await self._read()) is not None:
                    if line == "/clear":
                        self._messages = list(self._opening)
                    elif line:
                        await self._reply_to({"role": "user", "content": line})
                click.echo()
                nursery.cancel_scope.cancel()

    async def _read(self) -> str | None:
        """None at the end of the input, or on Ctrl-C."""
        with trio.CancelScope() as self._interruptible:
            click.secho("> ", bold=True, nl=False)
            while b"\n" not in self._typed:
                data = await trio.to_thread.run_sync(os.read, 0, 4096, abandon_on_cancel=True)
                if not data and not self._typed:
                    return None
                self._typed += data or b"\n"
            line, _, self._typed = self._typed.partition(b"\n")
            return line.decode(errors="replace").strip()
        return None

    async def _reply_to(self, question: dict[str, str]) -> None:
        pieces: list[str] = []

        def show(reasoning: str, text: str, finish_reason: str | None) -> None:
            pieces.append(text)
            if reasoning:
                click.secho(_CONTROLS.sub("", reasoning), dim=True, nl=False)
            click.echo(_CONTROLS.sub("", text), nl=False)
            if finish_reason == "length":
                click.secho("\n[the context is full; /clear starts afresh]", dim=True, nl=False)

        try:
            with trio.CancelScope() as self._interruptible:
                await self._ask([*self._messages, question], show)
        except EngineError:
            raise
        except (RequestError, GenerationError, ClientError) as error:
            click.echo(f"Error: {_CONTROLS.sub('', str(error))}", err=True)
        click.secho(" [stopped]" if self._interruptible.cancelled_caught else "", dim=True)
        if text := "".join(pieces):
            self._messages += [question, {"role": "assistant", "content": text}]
