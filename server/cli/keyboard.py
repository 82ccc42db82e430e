"""Where `triolet chat` gets its messages: a line editor on a terminal, or else plain lines."""

import os
import re
import select
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

import click
import trio

if TYPE_CHECKING:
    from prompt_toolkit.key_binding import KeyPressEvent

_COMMAND = re.compile(r"(/(?:[a-z]+|\?))(?: .*)?")


def command_in(text: str) -> str | None:
    """A path or a block of several lines is no command, even if it begins with a slash."""
    found = _COMMAND.fullmatch(text.rstrip())
    return found[1] if found else None


def has_terminal() -> bool:
    can_draw = os.environ.get("TERM", "").lower() not in ("dumb", "unknown")
    return can_draw and os.isatty(0) and (os.isatty(1) or os.isatty(2))


class Lines:
    """A message on each line of standard input."""

    def __init__(self) -> None:
        self._typed = b""

    async def read(self) -> str | None:
        click.secho("> ", bold=True, nl=False)
        while b"\n" not in self._typed:
            data = await trio.to_thread.run_sync(os.read, 0, 4096, abandon_on_cancel=True)
            if not data and not self._typed:
                return None
            self._typed += data or b"\n"
        line, _, self._typed = self._typed.partition(b"\n")
        return line.decode(errors="replace").strip()


class Editor:
    """prompt_toolkit, which runs an event loop of its own, in a thread."""

    def __init__(self) -> None:
        from prompt_toolkit import PromptSession  # here, to keep it out of --help
        from prompt_toolkit.filters import is_searching
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output

        keys = KeyBindings()
        keys.add("enter", filter=~is_searching)(_on_enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add("tab")(lambda event: event.current_buffer.insert_text("\t"))
        self._session = PromptSession[str](
            [("bold", "> ")],
            multiline=True,
            key_bindings=keys,
            enable_suspend=True,
            output=create_output(always_prefer_tty=True),
        )

    async def read(self) -> str | None:
        """None on Ctrl-D or Ctrl-C. Even if it is cancelled, the terminal is left as it was."""
        app, unwanted = self._session.app, threading.Event()

        def leave_if_unwanted() -> None:
            if unwanted.is_set() and app.is_running and not app.is_done:
                app.exit(exception=EOFError())

        def prompt() -> str | None:
            with suppress(EOFError, KeyboardInterrupt):
                return self._session.prompt(pre_run=leave_if_unwanted, handle_sigint=False)
            return None

        async def pass_on_cancellation() -> None:
            try:
                await trio.sleep_forever()
            finally:
                unwanted.set()
                if (loop := app.loop) is not None:
                    with suppress(RuntimeError):  # it has just closed
                        loop.call_soon_threadsafe(leave_if_unwanted)

        async with trio.open_nursery() as nursery:
            nursery.start_soon(pass_on_cancellation)
            text = await trio.to_thread.run_sync(prompt)
            nursery.cancel_scope.cancel()
        # Bytes that were not UTF-8 come as lone surrogates.
        return text and text.encode(errors="surrogateescape").decode(errors="replace")


def _on_enter(event: "KeyPressEvent") -> None:
    """Send, unless more text is already waiting.

    Then this is a paste that the terminal did not mark, as when it came during a reply.
    """
    waiting = "".join(press.data for press in event.key_processor.input_queue)
    is_paste = re.match(r"[\t\n\r]|[^\x00-\x1f]", waiting) or (
        not waiting and select.select([0], [], [], 0)[0]
    )
    if is_paste and not command_in(event.current_buffer.text):
        event.current_buffer.insert_text("\n")
    else:
        event.current_buffer.validate_and_handle()
