"""OpenAI's /v1/responses, with no state: each request carries the whole conversation."""

import itertools
from collections.abc import Iterator
from typing import Any, ClassVar

import attrs

from triolet.server.api.dialects.base import named_event
from triolet.server.api.dialects.chat import thinking_kwargs
from triolet.server.api.dialects.content_blocks import BlockDialect, ContentBlock
from triolet.server.api.dialects.fields import JsonObject, Refused, read, unsupported
from triolet.server.api.dialects.openai import read_format
from triolet.server.api.dialects.responses_input import conversation, qualified
from triolet.server.api.dialects.sampling_fields import SamplingFields, sampling_of
from triolet.server.api.encoding import LazyText, encode_once, json_pieces
from triolet.server.api.errors import ApiError
from triolet.server.common.errors import invalid
from triolet.server.engine.request import Inputs
from triolet.server.text.chat import Chat
from triolet.server.text.tools import MAX_NAME

NOT_STORED = "this server stores no responses; send the whole conversation in input"

_PREFIXES = {"reasoning": "rs_", "text": "msg_", "call": "fc_"}
_EVENTS = {
    "reasoning": "response.reasoning_text",
    "text": "response.output_text",
    "call": "response.function_call_arguments",
}


@attrs.frozen(kw_only=True)
class _TextConfig:
    format: JsonObject | None = None


@attrs.frozen(kw_only=True)
class _Reasoning:
    effort: str | None = None


@attrs.frozen(kw_only=True)
class _Tool:
    type: str
    name: str = ""
    tools: list[Any] | None = None


@attrs.frozen(kw_only=True)
class ResponsesBody(SamplingFields):
    model: str | None = None
    input: str | list[JsonObject]
    instructions: str | None = None
    max_output_tokens: int | None = None
    stream: bool = False
    tools: list[JsonObject] | None = None
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    text: _TextConfig | None = None
    reasoning: _Reasoning | None = None
    include: list[str] | None = None
    metadata: JsonObject | None = None
    chat_template_kwargs: JsonObject | None = None


def _choice(given: Any) -> Any:
    match given:
        case {"type": "function"}:
            return {"type": "function", "function": given}
        case {"type": "allowed_tools", "tools": [*tools]}:
            own = [t for t in tools if not isinstance(t, dict) or t.get("type") == "function"]
            allowed = {"mode": given.get("mode"), "tools": [{"function": tool} for tool in own]}
            return {"type": "allowed_tools", "allowed_tools": allowed}
    return given


class Responses(BlockDialect):
    """Reply to a conversation, in OpenAI's Responses dialect."""

    body_type = ResponsesBody
    id_prefix = "resp_"
    refused: ClassVar = {
        "store": Refused(NOT_STORED),
        "previous_response_id": Refused(NOT_STORED),
        "conversation": Refused(NOT_STORED),
        "background": Refused("a request cannot outlive its caller"),
        "prompt": Refused("this server stores no prompts"),
        "top_logprobs": Refused("use /v1/chat/completions"),
        "moderation": Refused("this server moderates nothing"),
        "image": Refused("this server reads and writes only text"),
    }

    def read(self, body: JsonObject) -> Inputs:
        fields = read(ResponsesBody, body)
        self.spellings |= {
            "messages": "input",
            "max_tokens": "max_output_tokens",
            "structured_outputs": "text.format",
        }
        if "message.output_text.logprobs" in (fields.include or ()):
            raise unsupported("include", "for logprobs, use /v1/chat/completions")
        wanted = fields.text.format if fields.text else None
        sampling = sampling_of(
            fields,
            max_tokens=fields.max_output_tokens,
            structured_outputs=read_format(wanted, "text.format"),
        )
        self._sequence = itertools.count()
        self._namespaced: dict[str, JsonObject] = {}
        kwargs = thinking_kwargs(fields.reasoning.effort if fields.reasoning else None)
        chat = Chat(
            conversation(fields.instructions, fields.input),
            tools=list(self._functions(fields.tools or [], "tools")),
            tool_choice=_choice(fields.tool_choice),
            parallel_tool_calls=fields.parallel_tool_calls,
            chat_template_kwargs=kwargs | (fields.chat_template_kwargs or {}),
        )
        settings = {
            "instructions": fields.instructions,
            "max_output_tokens": fields.max_output_tokens,
            "metadata": fields.metadata or {},
            "parallel_tool_calls": fields.parallel_tool_calls,
            "temperature": sampling.temperature,
            "text": {"format": wanted or {"type": "text"}},
            "tool_choice": fields.tool_choice,
            "tools": fields.tools or [],
            "top_p": sampling.top_p,
        }
        self._settings: JsonObject = {}
        for name, value in settings.items():
            try:
                self._settings[name] = encoded = encode_once(value)  # the reply repeats it
                self.echoed_bytes += sum(map(len, encoded.slices))
            except ValueError:
                raise invalid(name, "holds a number that is not finite") from None
        self.stream = fields.stream
        return Inputs([chat], sampling)

    def _functions(self, tools: list[Any], param: str, namespace: str = "") -> Iterator[JsonObject]:
        """Tools of other types are not offered to the model: agents send them regardless."""
        for index, given in enumerate(tools):
            tool = read(_Tool, given, f"{param}[{index}]")
            if tool.type == "namespace" and len(tool.name) > MAX_NAME:
                raise invalid(f"{param}[{index}].name", f"must have at most {MAX_NAME} characters")
            if tool.type == "namespace" and not namespace:
                yield from self._functions(tool.tools or [], f"{param}[{index}].tools", tool.name)
            elif tool.type == "function":
                name = qualified(namespace, tool.name)
                if namespace:
                    self._namespaced[name] = {"name": tool.name, "namespace": namespace}
                details = {key: given.get(key) for key in ("description", "parameters", "strict")}
                yield {"type": "function", "function": {"name": name, **details}}

    def _event(self, kind: str, **fields: Any) -> str:
        return named_event(kind, sequence_number=next(self._sequence), **fields)

    def _response_event(self, kind: str, response: JsonObject) -> Iterator[str]:
        """It repeats the request's settings, which may be large."""
        data = {"type": kind, "sequence_number": next(self._sequence), "response": response}
        return itertools.chain([f"event: {kind}\ndata: "], json_pieces(data), ["\n\n"])

    def _response(self, status: str, **fields: Any) -> JsonObject:
        head = {"id": self.id, "object": "response", "created_at": self.created, "status": status}
        unset: JsonObject = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return head | {"model": self.core.name, "store": False} | self._settings | unset | fields

    def _item(self, block: ContentBlock, done: bool) -> JsonObject:
        is_cut = block is self.blocks[-1] and self.last.finish_reason == "length"
        status = "in_progress" if not done else "incomplete" if is_cut else "completed"
        item: JsonObject = {"id": _PREFIXES[block.kind] + block.id, "status": status}
        if block.kind == "call":
            item |= {"type": "function_call", "call_id": f"call_{block.id}", "name": block.name}
            item |= self._namespaced.get(block.name, {})
            return item | {"arguments": block.content if done else ""}
        item["content"] = [_part(block, block.content)] if done else []
        if block.kind == "text":
            return item | {"type": "message", "role": "assistant"}
        return item | {"type": "reasoning", "summary": []}

    def opening(self) -> LazyText:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return itertools.chain(*[self._response_event(kind, response) for kind in kinds])

    def _opened(self, block: ContentBlock) -> str:
        item = self._item(block, done=False)
        frames = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            return frames
        part = _part(block, "")
        return frames + self._event("response.content_part.added", **_place(block), part=part)

    def _grew(self, block: ContentBlock, piece: str) -> str:
        extra: JsonObject = {"logprobs": []} if block.kind == "text" else {}
        return self._event(f"{_EVENTS[block.kind]}.delta", **_place(block), delta=piece, **extra)

    def _closed(self, block: ContentBlock) -> str:
        item, place = self._item(block, done=True), _place(block)
        done = f"{_EVENTS[block.kind]}.done"
        if block.kind == "call":
            frames = self._event(done, **place, name=item["name"], arguments=item["arguments"])
        else:
            (part,) = item["content"]
            extra: JsonObject = {"logprobs": []} if block.kind == "text" else {}
            frames = self._event(done, **place, text=part["text"], **extra)
            frames += self._event("response.content_part.done", **place, part=part)
        return frames + self._event(
            "response.output_item.done", output_index=block.index, item=item
        )

    def closing(self) -> LazyText:
        response = self._finished()
        return self._response_event(f"response.{response['status']}", response)

    def error_frames(self, failure: ApiError) -> LazyText:
        # The SDK raises at the first of these; agents wait for a terminal event.
        error = self.error_body(failure)["error"]
        flat = {"code": failure.code, "message": failure.message, "param": failure.param}
        failed = self._response(
            "failed", error={"code": "server_error", "message": failure.message}
        )
        frames = self._event("error", **flat, error=error)
        return itertools.chain([frames], self._response_event("response.failed", failed))

    def _finished(self) -> JsonObject:
        usage, is_cut = self.last.usage, self.last.finish_reason == "length"
        return self._response(
            "incomplete" if is_cut else "completed",
            output=[self._item(block, done=True) for block in self.blocks],
            incomplete_details={"reason": "max_output_tokens"} if is_cut else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        )


def _place(block: ContentBlock) -> JsonObject:
    place: JsonObject = {"item_id": _PREFIXES[block.kind] + block.id, "output_index": block.index}
    return place if block.kind == "call" else place | {"content_index": 0}


def _part(block: ContentBlock, text: str) -> JsonObject:
    if block.kind == "text":
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}
