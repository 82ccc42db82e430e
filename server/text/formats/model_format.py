"""One model's formats, as probed or as named by a flag, and what they mean for a request."""

import logging
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import attrs
from tokenizers import Tokenizer

from triolet.server.text.call_formats import HERMES, CallFormat, Thinking
from triolet.server.text.control_tokens import encode
from triolet.server.text.formats import named
from triolet.server.text.formats.arguments import TaggedArguments
from triolet.server.text.formats.describing import Turn, describe_tools, write_calls
from triolet.server.text.formats.parameters import parameter_types
from triolet.server.text.formats.probing import Probes
from triolet.server.text.formats.reply_format import ReplyFormat
from triolet.server.text.tool_fallback import spell_out
from triolet.server.text.tools import AllowedCalls

logger = logging.getLogger("triolet.engine")

Tools = Sequence[Mapping[str, Any]]


class ModelFormat:
    def __init__(
        self, probes: Probes, tokenizer: Tokenizer, call_parser: str, reasoning_parser: str
    ) -> None:
        self.probes = probes
        added = {
            token: each.content for token, each in tokenizer.get_added_tokens_decoder().items()
        }
        self.thinking, self.wrapping = probes.thinking, probes.wrapping
        if reasoning_parser != "auto":
            self.thinking = named.REASONING_FORMATS.get(reasoning_parser)
        if call_parser == "openai" or reasoning_parser == "openai_gptoss":
            self.wrapping = named.HARMONY_TEXT
        if self.thinking is not None:
            closing = encode(tokenizer, self.thinking.closer.strip())
            self.thinking = attrs.evolve(self.thinking, closing=tuple(closing))

        chosen = probes.calls if call_parser == "auto" else named.CALL_FORMATS[call_parser]
        if call_parser == "mistral" and "[ARGS]" in added.values():
            chosen = named.MISTRAL_NAMED
        knows_tools = probes.lists_tools or probes.writes_calls
        self.falls_back = chosen is None or (chosen == HERMES and not knows_tools)
        self.calls: CallFormat = chosen or HERMES
        self.end_tokens = frozenset(t for t, text in added.items() if text == self.calls.end_token)

        def tokens_in(texts: Iterable[str]) -> tuple[str, ...]:
            whole = "\0".join(texts)
            return tuple(token for token in added.values() if token.strip() and token in whole)

        thinking, wrapping = self.thinking, self.wrapping
        self._call_markers = tokens_in(self.calls.texts)
        self._thinking_markers = tokens_in([thinking.opener, thinking.closer] if thinking else [])
        self._text_markers = tokens_in(
            [*wrapping.openers, wrapping.closer, wrapping.resumer] if wrapping else []
        )
        self._is_unknown = chosen is None

    def log(self) -> None:
        if not self._is_unknown:
            logger.info("Tool calls: %s", self.calls)
        else:
            cause = "knows no tools"
            if self.probes.writes_calls:
                cause = "writes calls in a format that could not be worked out"
            elif self.probes.lists_tools:
                cause = "lists tools, but shows no call"
            logger.warning(
                "Tool calls: the chat template %s, so Triolet's own prompt asks for Hermes's "
                "format. --tool-call-parser names another.",
                cause,
            )
        if self.thinking is not None:
            markers = self.thinking.opener.strip(), self.thinking.closer.strip()
            logger.info("Reasoning: between %r and %r", *markers)

    def complete(self, turns: list[Turn], tools: Tools) -> tuple[list[Turn], Tools]:
        """What to give the template, so that the prompt has the tools, calls and results."""
        if self.falls_back:
            return spell_out(turns, tools), []
        if not self.probes.writes_calls:
            turns = spell_out([write_calls(turn, self.calls) for turn in turns], [])
        if self.probes.lists_tools:
            return turns, tools
        return describe_tools(turns, tools, self.calls), []

    def without_reasoning(self, prompt: str) -> str:
        """With the block closed, so that the model cannot reason."""
        if self.thinking is None:
            return prompt
        end, opener, closer = prompt.rstrip(), self.thinking.opener, self.thinking.closer
        if end.endswith(opener.strip()):
            return prompt + closer
        return prompt if self._is_past(self.thinking, end) else prompt + opener + closer

    def _is_past(self, thinking: Thinking, end: str) -> bool:
        """Whether a prompt that ends so leaves no place for reasoning."""
        closer = thinking.closer.strip()
        if self.probes.reasons_after.endswith(closer):
            closer = thinking.opener + thinking.closer.rstrip()
        return end.endswith(closer) or self._begins_text(end)

    def _begins_text(self, end: str) -> bool:
        return self.wrapping is not None and end.endswith(self.wrapping.openers[0].strip())

    def of_reply(
        self, prompt: str, continued: str | None, calls: AllowedCalls | None
    ) -> ReplyFormat:
        """`continued` is the message that the reply goes on with."""
        thinking, wrapping, end = self.thinking, self.wrapping, prompt.rstrip()
        if thinking is not None:
            opener, closer = thinking.opener.strip(), thinking.closer.strip()
            is_open = continued is not None and continued.rfind(opener) > continued.rfind(closer)
            if is_open or end.endswith(opener):
                thinking = attrs.evolve(thinking, begun=True)
            elif continued or self._is_past(thinking, end):
                thinking = None
        if wrapping is not None and (continued is not None or self._begins_text(end)):
            wrapping = attrs.evolve(wrapping, begun=True)
        types = {}
        if calls is not None and isinstance(calls.format.arguments, TaggedArguments):
            types = {
                tool.name: parameter_types(tool.schema, calls.required or tool.strict)
                for tool in calls.tools
            }
        markers = self._text_markers + self._call_markers * bool(calls)
        markers += self._thinking_markers * bool(thinking)
        return ReplyFormat(thinking, calls, wrapping, tuple(sorted(set(markers))), types)
