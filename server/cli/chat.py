"""`triolet chat`: a conversation in the terminal, with a model in this process or on a server."""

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
from triolet.server.cli.flags import Command, flags_of, options_from
from triolet.server.cli.keyboard import Editor, Lines, command_in, has_terminal
from triolet.server.cli.process import fail, leave, start_logging
from triolet.server.cli.spellings import Forgiving
from triolet.server.client import ClientError, first_model, open_reply
from triolet.server.common.errors import EngineError, GenerationError, RequestError
from triolet.server.common.sampling import Sampling
from triolet.server.engine.engine import Engine, open_engine
from triolet.server.engine.options import EngineOptions

Messages = list[dict[str, str]]
Show = Callable[[str, str, str | None], None]  # reasoning, text, and a finish reason at the end
Ask = Callable[[Messages, Show], Awaitable[None]]

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")  # a model must not drive the terminal
_FULL = "the context is full; /clear starts afresh"
_AT_LIMIT = "the reply reached --max-tokens, or the context is full"
_UNKNOWN = "There is no command {}; /help lists them. To send it as text, put a space first."
_NO_TEXT = "{} takes no text after it. To send the line as a message, put a space first."
_COMMANDS = {"/clear": "clear", "/help": "help", "/?": "help"}
_COMMANDS |= dict.fromkeys(["/exit", "/quit", "/bye"], "exit")
_HELP = """\
/clear     Start afresh, with the same system prompt
/exit      Leave; so does Ctrl-D, or Ctrl-C at the prompt
/help      Show this
Enter      Send. A pasted block is one message
Alt-Enter  Start another line
Up, Down   Recall earlier messages; Ctrl-R searches them
Ctrl-C     Stop the reply, and keep the conversation"""

# Fields of `Sampling`. One that is not given is left to the model's or the server's default.
_SAMPLING: dict[str, tuple[type, str]] = {
    "temperature": (float, "0 always takes the likeliest token."),
    "top_p": (float, "Sample from the likeliest tokens that have this much probability together."),
    "top_k": (int, "Sample from this many of the likeliest tokens."),
    "min_p": (float, "Leave out tokens with less than this share of the likeliest's probability."),
    "repetition_penalty": (float, "Above 1, discourages tokens that have appeared."),
    "presence_penalty": (float, "Above 0, discourages tokens that the reply has used."),
    "frequency_penalty": (float, "Likewise, by how often it has used them."),
    "seed": (int, "Makes the replies repeatable."),
    "max_tokens": (int, "Most tokens in a reply. Default: the rest of the context."),
    "thinking_token_budget": (int, "Most tokens of reasoning before the answer."),
    "stop": (str, "Text at which a reply ends. May repeat."),
}


def _sampling_flags(command: Command) -> Command:
    for name, (kind, help) in reversed(_SAMPLING.items()):
        flag = "--" + name.replace("_", "-")
        command = click.option(flag, type=kind, multiple=name == "stop", help=help)(command)
    return command


@click.command(cls=Forgiving)
@click.argument("model", required=False)
@click.option("--url", help="Talk to this server, and load no model.")
@click.option(
    "--api-key", envvar=API_KEY_VARIABLE, help=f"For --url. Default: ${API_KEY_VARIABLE}."
)
@click.option("--system-prompt", help="The conversation's system message.")
@_sampling_flags
@flags_of(EngineOptions, without=("max_queued_requests", "served_model_name"))
def chat(
    model: str | None, url: str | None, api_key: str | None, system_prompt: str | None, **flags: Any
) -> None:
    """Chat with MODEL. Ctrl-C stops a reply, Ctrl-D leaves, and /help lists the rest."""
    fields = {name: value for name in _SAMPLING if (value := flags.pop(name)) not in (None, ())}
    sampling = options_from(Sampling, fields)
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
                loaded = await stack.enter_async_context(engine)
                ask: Ask = partial(_ask_engine, loaded, adapter, sampling)
            else:
                base = url.rstrip("/").removesuffix("/v1")
                body = {"model": model or await first_model(base, api_key), **fields}
                ask = partial(_ask_server, base, api_key, body)
            await _Conversation(ask, opening, "max_tokens" in fields).run()

    start_logging()
    try:
        trio.run(run)
    except* (LoadError, ClientError, EngineError) as group:
        fail(group)
    except* KeyboardInterrupt:  # while the model was loading
        leave(128 + signal.SIGINT)
    leave(0)


async def _ask_engine(
    engine: Engine, adapter: str | None, sampling: Sampling, messages: Messages, show: Show
) -> None:
    async with engine.generate(messages, sampling, model=adapter) as generation:
        async for chunk in generation:
            show(chunk.reasoning, chunk.text, chunk.finish_reason)


async def _ask_server(
    base: str, key: str | None, fields: dict[str, Any], messages: Messages, show: Show
) -> None:
    body, reason = {**fields, "messages": messages, "stream": True}, None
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
    def __init__(self, ask: Ask, opening: Messages, has_limit: bool) -> None:
        self._ask = ask
        self._opening = opening
        self._messages = list(opening)
        self._at_length = _AT_LIMIT if has_limit else _FULL
        self._interruptible = trio.CancelScope()

    async def run(self) -> None:
        async def obey() -> None:
            async for _ in signals:
                self._interruptible.cancel()

        source = Editor() if has_terminal() else Lines()
        with trio.open_signal_receiver(signal.SIGINT) as signals:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(obey)
                while (text := await self._read(source)) is not None:
                    # Only the whole line: "/clear the table" must not end a conversation.
                    action = _COMMANDS.get(text.rstrip())
                    if action == "exit":
                        break
                    if action == "clear":
                        self._messages = list(self._opening)
                    elif action == "help":
                        click.echo(_HELP)
                    elif isinstance(source, Editor) and (command := command_in(text)):
                        problem = _NO_TEXT if command in _COMMANDS else _UNKNOWN
                        click.echo(problem.format(command), err=True)
                    elif text.strip():
                        # The first line of a block keeps its indent.
                        is_block = "\n" in text.strip()
                        content = text.rstrip().lstrip("\n") if is_block else text.strip()
                        await self._reply_to({"role": "user", "content": content})
                if isinstance(source, Lines):
                    click.echo()
                nursery.cancel_scope.cancel()

    async def _read(self, source: Editor | Lines) -> str | None:
        """None at the end of the input, or on Ctrl-C."""
        with trio.CancelScope() as self._interruptible:
            return await source.read()
        return None

    async def _reply_to(self, question: dict[str, str]) -> None:
        pieces: list[str] = []

        def show(reasoning: str, text: str, finish_reason: str | None) -> None:
            pieces.append(text)
            if reasoning:
                click.secho(_CONTROLS.sub("", reasoning), dim=True, nl=False)
            click.echo(_CONTROLS.sub("", text), nl=False)
            if finish_reason == "length":
                click.secho(f"\n[{self._at_length}]", dim=True, nl=False)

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
