"""Renders a chat with the model's template, and learns from it what a reply can hold."""

import inspect
import re
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

import attrs

from triolet.server.common.errors import RequestError, invalid
from triolet.server.common.json_limits import outweighs
from triolet.server.common.threads import cancellable_in
from triolet.server.text.call_formats import FORMATS, HERMES
from triolet.server.text.chat import Chat, normalise
from triolet.server.text.control_tokens import ControlTokens
from triolet.server.text.fitting.fitter import Fitter
from triolet.server.text.fitting.trials import TOOL
from triolet.server.text.tool_fallback import spell_out
from triolet.server.text.tools import AllowedCalls, read_calls

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

THINKING_MARKERS = (("<think>", "</think>"), ("[THINK]", "[/THINK]"))
MANY_MESSAGES = 256

_UNTRUSTED = ("user", "tool")
_USER = {"role": "user", "content": "Hello"}
_CALL = {
    "id": "123456789",
    "type": "function",
    "function": {"name": "probe", "arguments": {"key": "value"}},
}
_RESULT = {"role": "tool", "tool_call_id": "123456789", "content": "the probe's result"}


@attrs.frozen
class Thinking:
    opener: str
    closer: str
    begun: bool  # the prompt ends inside the block; otherwise the model may open it
    budget: int | None = None  # of tokens


@attrs.frozen
class ReplyFormat:
    """What a reply may hold besides text."""

    thinking: Thinking | None = None
    calls: AllowedCalls | None = None

    @property
    def is_enforced(self) -> bool:
        """By a grammar."""
        return bool(self.calls and self.calls.enforced)

    def with_budget(self, tokens: int | None) -> "ReplyFormat":
        if self.thinking is None or tokens is None:
            return self
        return attrs.evolve(self, thinking=attrs.evolve(self.thinking, budget=tokens))

    @property
    def markers(self) -> tuple[str, ...]:
        thinking = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        return (*thinking, *(self.calls.format.markers if self.calls else ()))


PLAIN = ReplyFormat()


class ChatTemplate:
    """A model's Jinja template, and what probing it has shown about tools and reasoning."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast",
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
    ) -> None:
        given = tokenizer.chat_template
        source = "\n".join(given.values()) if isinstance(given, Mapping) else str(given)
        self.control_tokens = ControlTokens(tokenizer.backend_tokenizer, source)
        self._markers = next((pair for pair in THINKING_MARKERS if _mentions(source, pair)), None)
        # They would reach transformers as its own arguments, and one of them is code to run.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "conversations", "self"} - {"documents", "kwargs"}

        self._fitter = Fitter(tokenizer.apply_chat_template)

        # What a template does is surer than what it mentions.
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL]}
        text = self._probe([_USER, calling, _RESULT], [TOOL])
        shown = "what the probe does" in text and "the probe" in text.partition('"value"')[2]
        self._format = next((f for f in FORMATS if shown and re.search(f.sample, text)), None)

    def _probe(self, messages: list[Any], tools: list[Any]) -> str:
        try:
            return self._fitter.render(messages, tools)
        except Exception:
            return ""

    def render(
        self, chat: Chat, most_values: int, check_length: Callable[[int], None]
    ) -> tuple[str, ReplyFormat]:
        """The text is for `controls.encode`. Sizes are checked before any work that grows with
        them: `check_length` is told of characters that the text will hold."""
        if chat.add_generation_prompt and chat.continue_final_message:
            raise invalid("continue_final_message", "cannot be combined with add_generation_prompt")
        kwargs = chat.chat_template_kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
            raise invalid("chat_template_kwargs", "must map names to values")
        if reserved := self._reserved.intersection(kwargs):
            raise invalid("chat_template_kwargs", f"must not set {min(reserved)}")
        messages = normalise(chat.messages)
        check_length(sum([len(m["content"]) for m in messages if m["role"] in _UNTRUSTED]))
        parts = {"messages": messages, "tools": chat.tools, "chat_template_kwargs": kwargs}
        for param, part in parts.items():
            if outweighs(part, most_values):
                cause = f"{param} holds more than this model's context could."
                raise RequestError(cause, param, "context_length_exceeded")
        calls = read_calls(chat, self._format or HERMES)
        tools = list(map(_without_nulls, chat.tools)) if calls else []
        messages = [self.control_tokens.hide(m) if m["role"] in _UNTRUSTED else m for m in messages]
        opens_turn = not chat.continue_final_message and chat.add_generation_prompt is not False
        try:
            if self._format is None:
                messages, tools = spell_out(messages, tools), []
            # A template's work can grow with the square of the number of messages.
            with (
                cancellable_in("jinja2.sandbox") if len(messages) > MANY_MESSAGES else nullcontext()
            ):
                text = self._fitter.render(
                    messages,
                    tools,
                    add_generation_prompt=opens_turn,
                    continue_final_message=bool(chat.continue_final_message),
                    **kwargs,
                )
        except Exception as error:  # a template may raise anything at messages it dislikes
            reason = self.control_tokens.reveal(str(error)[:2000])
            cause = f"The chat template refused the messages: {reason}"
            raise RequestError(cause[:500], "messages") from error
        begun = messages[-1]["content"] if chat.continue_final_message else None
        return text, ReplyFormat(self._thinking(text, begun), calls)

    def _thinking(self, text: str, continued: str | None) -> Thinking | None:
        if self._markers is None:
            return None
        opener, closer = self._markers
        end = text.rstrip()
        is_open = continued is not None and continued.rfind(opener) > continued.rfind(closer)
        if is_open or end.endswith(opener):
            return Thinking(opener, closer, begun=True)
        return None if continued or end.endswith(closer) else Thinking(opener, closer, begun=False)


def _mentions(source: str, markers: tuple[str, str]) -> bool:
    return any(marker in source for marker in markers)


def _without_nulls(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = {name: value for name, value in tool["function"].items() if value is not None}
    return {**tool, "type": "function", "function": function}
