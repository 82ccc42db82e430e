"""Renders a chat with the model's template, and learns from it what a reply can hold."""

import inspect
import sys
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import TYPE_CHECKING, Any

from triolet.server.common.errors import RequestError, invalid
from triolet.server.common.json_limits import outweighs
from triolet.server.common.threads import cancellable_in
from triolet.server.text.chat import Chat, normalise
from triolet.server.text.control_tokens import ControlTokens
from triolet.server.text.fitting.fitter import Fitter
from triolet.server.text.formats.model_format import ModelFormat, Tools
from triolet.server.text.formats.probing import Probes
from triolet.server.text.formats.reply_format import PLAIN, ReplyFormat
from triolet.server.text.tools import read_calls

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from triolet.server.text.images.placing import ChatImages, ImageFormat

__all__ = ["PLAIN", "ChatTemplate", "ReplyFormat"]

MANY_MESSAGES = 256

_UNTRUSTED = ("user", "tool")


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
        # They would reach transformers as its own arguments, and one of them is code to run.
        arguments = inspect.signature(tokenizer.apply_chat_template).parameters
        self._reserved = {*arguments, "messages", "conversations", "self"} - {"documents", "kwargs"}

        self._fitter = Fitter(tokenizer.apply_chat_template)
        probes = Probes(self._fitter.render, source, tokenizer.eos_token)
        backend = tokenizer.backend_tokenizer
        self.format = ModelFormat(probes, backend, tool_call_parser, reasoning_parser)

    def fit(self, format: "ImageFormat") -> "ImageFormat":
        return format.fitted(self._fitter.render)

    def check_arguments(self, kwargs: Mapping[str, Any]) -> None:
        """Raise if the simplest chat fails with these arguments, and not without them."""
        chat = Chat([{"role": "user", "content": "Hi"}])
        try:
            self.render(chat, sys.maxsize, lambda _: None, defaults=kwargs)
        except RequestError as error:
            if error.param == "chat_template_kwargs" or self._renders(chat):
                raise

    def _renders(self, chat: Chat) -> bool:
        try:
            self.render(chat, sys.maxsize, lambda _: None)
        except RequestError:
            return False
        return True

    def render(
        self,
        chat: Chat,
        most_values: int,
        check_length: Callable[[int], None],
        images: "ChatImages | None" = None,
        defaults: Mapping[str, Any] | None = None,
    ) -> tuple[str, ReplyFormat]:
        """The text is for `controls.encode`. Sizes are checked before any work that grows with
        them: `check_length` is told of characters that the text will hold."""
        if chat.add_generation_prompt and chat.continue_final_message:
            raise invalid("continue_final_message", "cannot be combined with add_generation_prompt")
        kwargs = chat.chat_template_kwargs
        if not isinstance(kwargs, Mapping) or not all(isinstance(name, str) for name in kwargs):
            raise invalid("chat_template_kwargs", "must map names to values")
        if defaults:
            kwargs = _with_defaults(kwargs, defaults)
        if reserved := self._reserved.intersection(kwargs):
            raise invalid("chat_template_kwargs", f"must not set {min(reserved)}")
        messages = normalise(chat.messages, None if images is None else images.add)
        check_length(sum([len(m["content"]) for m in messages if m["role"] in _UNTRUSTED]))
        parts = {"messages": messages, "tools": chat.tools, "chat_template_kwargs": kwargs}
        for param, part in parts.items():
            if outweighs(part, most_values):
                cause = f"{param} holds more than this model's context could."
                raise RequestError(cause, param, "context_length_exceeded")
        calls = read_calls(chat, self.format.calls)
        tools: Tools = list(map(_without_nulls, chat.tools)) if calls else []
        messages = [self.control_tokens.hide(m) if m["role"] in _UNTRUSTED else m for m in messages]
        opens_turn = not chat.continue_final_message and chat.add_generation_prompt is not False
        wants_no_reasoning = kwargs.get("reasoning_effort") == "none"
        if wants_no_reasoning and not self.format.probes.takes_no_effort:
            kwargs = {name: value for name, value in kwargs.items() if name != "reasoning_effort"}
        try:
            messages, tools = self.format.complete(messages, tools)
            # A template's work can grow with the square of the number of messages, and fitting
            # may give each call a message of its own.
            turns = max(len(messages), sum([len(m.get("tool_calls", ())) for m in messages]))
            with cancellable_in("jinja2.sandbox") if turns > MANY_MESSAGES else nullcontext():
                text = self._fitter.render(
                    messages,
                    tools,
                    images.as_parts if images else None,
                    add_generation_prompt=opens_turn,
                    continue_final_message=bool(chat.continue_final_message),
                    **kwargs,
                )
        except Exception as error:  # a template may raise anything at messages it dislikes
            reason = self.control_tokens.reveal(str(error)[:2000])
            cause = f"The chat template refused the messages: {reason}"
            raise RequestError(cause[:500], "messages") from error
        begun = messages[-1]["content"] if chat.continue_final_message else None
        if opens_turn and wants_no_reasoning:
            text = self.format.without_reasoning(text)
        return text, self.format.of_reply(text, begun, calls)


def _with_defaults(kwargs: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    kept = dict(defaults)
    if kwargs.get("enable_thinking") and kept.get("reasoning_effort") == "none":
        del kept["reasoning_effort"]  # it would turn off what the request turns on
    return {**kept, **kwargs}


def _without_nulls(tool: Mapping[str, Any]) -> dict[str, Any]:
    function = {name: value for name, value in tool["function"].items() if value is not None}
    return {**tool, "type": "function", "function": function}
