"""Has a template write known replies, and learns from them how its model writes one."""

import json
from collections.abc import Callable, Sequence
from typing import Any

import attrs

from triolet.server.text.call_formats import CallFormat, Thinking, Wrapping
from triolet.server.text.fitting.trials import DESCRIPTION
from triolet.server.text.formats import named
from triolet.server.text.formats.arguments import CDATA, TaggedArguments
from triolet.server.text.formats.parameters import parameter_types
from triolet.server.text.formats.patterns import MARKER, shared_start, split
from triolet.server.text.formats.reply_format import ReplyFormat
from triolet.server.text.formats.samples import ARGUMENTS, CLOSER, FUNCTION, IDS, format_of
from triolet.server.text.reply_parser import ReplyParser
from triolet.server.text.tools import AllowedCalls, Tool

_QUESTION, _WHY, _TEXT = "ProbeQuestion", "ProbeReasoning", "ProbeAnswer"
_USER = {"role": "user", "content": _QUESTION}
_THOUGHT = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), _WHY)
_NO_EFFORT = {"enable_thinking": False, "reasoning_effort": "none"}
_HARDER = {"keya": "two words", "keyb": [1, 2], "keyd": "12", "keye": {"in": ["a", True]}}
_TYPES = {"keya": "string", "keyb": "array", "keyc": "integer", "keyd": "string", "keye": "object"}
_ANY = {"description": "Any", "additionalProperties": {"type": "string"}}  # some templates insist
_SCHEMA = {
    "type": "object",
    "properties": {key: {"type": kind} | _ANY for key, kind in _TYPES.items()},
}
_TOOL = {
    "type": "function",
    "function": {"name": FUNCTION, "description": DESCRIPTION, "parameters": _SCHEMA},
}


class Probes:
    """`render` is a `Fitter`'s. `source` is the template, and `eos` the tokenizer's end token."""

    def __init__(self, render: Callable[..., str], source: str, eos: str | None) -> None:
        self._render = render
        self._source = source
        whole = self._prompt(add_generation_prompt=True)
        self.lists_tools = DESCRIPTION in whole
        self.takes_no_effort = bool(self._prompt(add_generation_prompt=True, **_NO_EFFORT))
        prompt = whole.rpartition(_QUESTION)[2]
        text = self._reply(_TEXT)
        reasoned = self._reply(_TEXT, (), **_THOUGHT)
        one = self._reply("", [ARGUMENTS])
        # With Harmony and its like, what closes reasoning also leads to the model's turn.
        self.reasons_after = (
            prompt.rstrip() if _WHY in reasoned and reasoned.startswith(prompt) else ""
        )
        self.writes_calls = "valued" in one
        texts = [prompt, *filter(None, [text, reasoned, one])]
        self._opening = shared_start(*texts)  # of the model's turn
        self._endings = self._find_endings(prompt, text.partition(_TEXT)[2], eos)
        # Some templates add a turn of instructions after every conversation.
        closed = self._prompt().rpartition(_QUESTION)[2]
        self._trailer = closed.partition(self._endings[0])[2] if self._endings else ""
        if self._to_ending(rest := prompt.removeprefix(self._opening)) != rest:
            self._opening = shared_start(text, one or text.partition(_TEXT)[0])
        self.thinking: Thinking | None
        self.wrapping: Wrapping | None
        self.calls: CallFormat | None
        if "<|channel|>final<|message|>" in text:
            self._endings.append(named.HARMONY.end_token)
            # Its models write headers in more ways than the template shows.
            self.thinking, self.wrapping = named.HARMONY_THINKING, named.HARMONY_TEXT
            self.calls = named.HARMONY if self._reads_back(named.HARMONY) else None
            return
        self.thinking, self.wrapping = self._find_blocks(prompt, text, reasoned)
        self.calls = self._find_calls() if self.writes_calls else self._mentioned_calls()

    def _prompt(self, *turns: dict[str, Any], **keywords: Any) -> str:
        try:
            return self._render([_USER, *turns], [_TOOL], **keywords)
        except Exception:
            return ""

    def _reply(self, text: str, calls: Sequence[dict[str, Any]] = (), **more: str) -> str:
        """All that follows the user's words."""
        turn: dict[str, Any] = {"role": "assistant", "content": text, **more}
        if calls:
            turn["tool_calls"] = [
                {"id": id, "type": "function", "function": {"name": FUNCTION, "arguments": each}}
                for id, each in zip(IDS, calls, strict=False)
            ]
        return self._prompt(turn).rpartition(_QUESTION)[2]

    def _find_endings(self, prompt: str, after_text: str, eos: str | None) -> list[str]:
        """What ends a turn. The model stops there, so it is no part of a format."""
        markers = MARKER.findall(after_text)
        if eos and eos in after_text:
            return [eos]
        if MARKER.search(prompt) and after_text.endswith(prompt):  # it always opens another turn
            markers = MARKER.findall(prompt)[:1]
        return list(filter(None, [markers[-1] if markers else after_text.strip(), eos]))

    def _to_ending(self, text: str) -> str:
        for ending in self._endings:
            text = text.partition(ending)[0]
        return text

    def _find_blocks(
        self, prompt: str, text: str, reasoned: str
    ) -> tuple[Thinking | None, Wrapping | None]:
        lead, found, trail = text.removeprefix(self._opening).partition(_TEXT)
        before, why, rest = reasoned.removeprefix(self._opening).partition(_WHY)
        middle, thinking = rest.partition(_TEXT)[0], None
        if why and _TEXT in rest and (closing := CLOSER.match(middle)):
            lead = lead.rpartition(closing[0].strip())[2]
            closer = middle.removesuffix(lead.lstrip()) if lead.strip() else middle
            if opener := self._find_opener(prompt, before, closing[0].strip()):
                thinking = Thinking(opener, closer)
        if thinking is None or not thinking.closer.strip():
            known = *named.REASONING_FORMATS.values(), named.COHERE_THINKING
            thinking = next((each for each in known if self._mentions(each)), None)
        if thinking is not None:
            lead = lead.rpartition(thinking.closer.strip())[2]
            lead = lead.rpartition(thinking.opener.strip())[2]
        if not found or not lead.strip() or len(lead) > 80 or self._to_ending(lead) != lead:
            return thinking, None
        trail = self._to_ending(trail).strip()
        closer = closing[0] if (closing := CLOSER.match(trail)) else ""
        return thinking, Wrapping((lead,), closer, trail.removeprefix(closer))

    def _find_opener(self, prompt: str, before_reasoning: str, closer: str) -> str:
        for opener in (before_reasoning, prompt.removeprefix(self._opening)):
            if opener.strip() and closer not in opener:
                return opener
        # Every reply has it, so it has passed for part of the turn's opening.
        last = "".join(split(self._opening.rstrip())[-len(split(closer)) :])
        return last if MARKER.match(last) else ""

    def _mentions(self, thinking: Thinking) -> bool:
        return thinking.opener in self._source or thinking.closer in self._source

    def calls_in(self, reply: str, name: str = FUNCTION) -> str:
        """Without the empty reasoning and text that come before them, or the turn's end."""
        reply = reply.removeprefix(self._opening).removesuffix(self._trailer)
        start = max(0, reply.find(name))
        lead, rest = reply[:start], reply[start:]
        if self.wrapping is not None and self.wrapping.closer:
            lead = lead.rpartition(self.wrapping.closer)[2]
        if self.thinking is not None:
            lead = lead.rpartition(self.thinking.closer.strip())[2]
        if lead.strip() and self.wrapping is not None and self._opening.endswith(lead):
            self.wrapping, lead = attrs.evolve(self.wrapping, resumer=lead), ""
        calls = self._to_ending(rest)
        last = list(MARKER.finditer(calls))[-1:]
        if calls == rest and last and self._ends_otherwise(last[0][0]):
            calls = calls[: last[0].start()]
        return lead + calls.rstrip()

    def _ends_otherwise(self, marker: str) -> bool:
        """Whether this is the end of a turn that calls, where others end with another marker."""
        ends_text = any(
            ending in self._reply(_TEXT).partition(_TEXT)[2] for ending in self._endings
        )
        return ends_text and not marker.startswith("</")

    def _mentioned_calls(self) -> CallFormat | None:
        """Some templates list tools and name their markers, but cannot write a call."""
        known = set(named.CALL_FORMATS.values()) if self.lists_tools else ()
        found = [each for each in known if each.opener and each.opener in self._source]
        return found[0] if len(found) == 1 else None

    def _find_calls(self) -> CallFormat | None:
        format = format_of(self.calls_in(self._reply("", [ARGUMENTS] * 2)))
        if format is None or self._to_ending(format.before) != format.before:
            return None
        if isinstance(tagged := format.arguments, TaggedArguments):
            sample = self._reply("", [_HARDER | {"keya": "<b>\n"}])
            tagged = attrs.evolve(
                tagged, prints_python="{'in'" in sample, has_cdata=CDATA[0] in sample
            )
            format = attrs.evolve(format, arguments=tagged)
        if format.bare and format.between is None:
            format = attrs.evolve(format, between="; ")  # as Llama 3 does, though not its template
        return format if self._reads_back(format) else None

    def _reads_back(self, format: CallFormat) -> bool:
        schema = json.dumps(_SCHEMA)
        allowed = AllowedCalls(format, (Tool(FUNCTION, schema, False),), False, True, False)
        types = {FUNCTION: parameter_types(schema, is_enforced=False)}
        trials: list[list[dict[str, Any]]] = [[ARGUMENTS], [_HARDER, {}], [{}]]
        for calls in trials:
            sample = self.calls_in(self._reply("", calls))
            parser = ReplyParser(ReplyFormat(None, allowed, types=types), structured=False)
            parser.feed(sample, last=True)
            _, text, read = parser.take()
            try:
                got = [json.loads(call.arguments) for call in read if call.name == FUNCTION]
            except ValueError:
                return False
            # A template may give each call a turn of its own.
            if got not in (calls, calls[:1]) or text.strip() or parser.afterword:
                return False
        return True
