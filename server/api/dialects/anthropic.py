"""Anthropic's /v1/messages, and its count_tokens."""

from collections.abc import Iterator
from typing import Any, ClassVar

import attrs
import jiter

from triolet.server.api.dialects.base import Endpoint, Query, named_event
from triolet.server.api.dialects.content_blocks import BlockDialect, ContentBlock
from triolet.server.api.dialects.fields import JsonObject, Refused, read, unsupported
from triolet.server.api.dialects.openai import read_format
from triolet.server.api.dialects.sampling_fields import SamplingFields, sampling_of
from triolet.server.api.dialects.tokenize import count
from triolet.server.api.encoding import to_json
from triolet.server.api.errors import ApiError
from triolet.server.common.errors import invalid
from triolet.server.engine.request import Inputs
from triolet.server.text.chat import Chat

_BILLING_HEADER = "x-anthropic-billing-header"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@attrs.frozen(kw_only=True)
class _Typed:
    type: str


@attrs.frozen(kw_only=True)
class _ToolChoice(_Typed):
    name: str = ""
    disable_parallel_tool_use: bool = False


@attrs.frozen(kw_only=True)
class _OutputConfig:
    format: JsonObject | None = None


@attrs.frozen(kw_only=True)
class _Tool:
    name: str
    input_schema: JsonObject
    description: str | None = None
    strict: bool | None = None


@attrs.frozen(kw_only=True)
class _Message:
    role: str
    content: str | list[Any]


@attrs.frozen(kw_only=True)
class _Text:
    text: str


@attrs.frozen(kw_only=True)
class _Thought:
    thinking: str


@attrs.frozen(kw_only=True)
class _ToolUse:
    id: str
    name: str
    input: JsonObject = attrs.Factory(dict)


@attrs.frozen(kw_only=True)
class _ToolResult:
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False


@attrs.frozen(kw_only=True, slots=False)
class CountBody:
    model: str | None = None
    messages: list[JsonObject]
    system: str | list[JsonObject] = ""
    tools: list[JsonObject] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Typed | None = None
    chat_template_kwargs: JsonObject | None = None


@attrs.frozen(kw_only=True)
class MessagesBody(CountBody, SamplingFields):
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    output_config: _OutputConfig | None = None
    output_format: JsonObject | None = None


def _chat(fields: CountBody) -> Chat:
    if not fields.messages:
        raise invalid("messages", "must not be empty")
    # The billing header changes on every call, and would keep the prefix cache from ever hitting.
    texts = _texts(fields.system, "system")
    if texts and texts[0].startswith(_BILLING_HEADER):
        texts[0] = texts[0].partition("\n")[2]
    system = "\n".join(filter(None, texts))
    messages: list[JsonObject] = [{"role": "system", "content": system}] if system else []
    for index, message in enumerate(fields.messages):
        messages += _turns(read(_Message, message, f"messages[{index}]"), f"messages[{index}]")
    choice = fields.tool_choice or _ToolChoice(type="auto")
    if choice.type not in (*_CHOICES, "tool"):
        raise invalid("tool_choice.type", "must be auto, any, tool or none")
    named = {"type": "function", "function": {"name": choice.name}}
    thinks = fields.thinking is not None and fields.thinking.type != "disabled"
    last = messages[-1]
    return Chat(
        messages,
        tools=[_tool(tool, f"tools[{index}]") for index, tool in enumerate(fields.tools or ())],
        tool_choice=_CHOICES.get(choice.type, named),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
        chat_template_kwargs={"enable_thinking": thinks} | (fields.chat_template_kwargs or {}),
    )


def _tool(given: Any, param: str) -> JsonObject:
    if isinstance(given, dict) and given.get("type") not in (None, "custom"):
        raise unsupported(f"{param}.type", "a tool must be the client's own, with an input_schema")
    tool = read(_Tool, given, param)
    function = {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
    return {"type": "function", "function": function | {"strict": tool.strict}}


def _texts(content: str | list[Any], param: str) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [_text(block, f"{param}[{index}]") for index, block in enumerate(content)]


def _text(block: Any, param: str) -> str:
    if (kind := read(_Typed, block, param).type) != "text":
        reason = f"this server reads text, and no images or other blocks of type {kind[:40]!r}"
        raise unsupported(param, reason)
    return read(_Text, block, param).text


def _turns(message: _Message, param: str) -> Iterator[JsonObject]:
    """A tool's result is a turn of its own, ahead of the user's words."""
    if message.role not in ("user", "assistant", "system"):
        raise invalid(f"{param}.role", "must be user or assistant")
    blocks = message.content
    blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
    texts, thoughts, calls, results = [], [], [], 0
    for index, block in enumerate(blocks):
        where = f"{param}.content[{index}]"
        match message.role, read(_Typed, block, where).type:
            case "assistant", "thinking":
                thoughts.append(read(_Thought, block, where).thinking)
            case "assistant", "redacted_thinking":
                pass  # only the server that wrote it can read it
            case "assistant", "tool_use":
                use = read(_ToolUse, block, where)
                calls.append({"id": use.id, "function": {"name": use.name, "arguments": use.input}})
            case "user", "tool_result":
                result = read(_ToolResult, block, where)
                text = "\n".join(_texts(result.content, f"{where}.content"))
                text = f"Error: {text}" if result.is_error else text
                yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
                results += 1
            case _:
                texts.append(_text(block, where))
    if texts or not results:
        reasoning = "\n".join(thoughts) or None
        yield {"role": message.role, "content": texts, "reasoning": reasoning, "tool_calls": calls}


class _AnthropicErrors(Endpoint):
    refused: ClassVar = {
        "container": Refused("this server runs no code"),
        "mcp_servers": Refused("this server runs no tools itself"),
    }

    @staticmethod
    def error_body(failure: ApiError) -> JsonObject:
        kind = _ERROR_TYPES.get(failure.status, "invalid_request_error")
        message = failure.message
        if failure.code == "context_length_exceeded":
            message = f"prompt is too long: {message}"  # agents compact their history on this
        kind = "api_error" if failure.code == "engine_failed" else kind
        return {"type": "error", "error": {"type": kind, "message": message}}


class CountTokens(_AnthropicErrors, Query):
    """Count the prompt tokens of a request to /v1/messages."""

    body_type = CountBody

    def answer(self, body: JsonObject) -> JsonObject:
        return {"input_tokens": len(count(self.core, _chat(read(CountBody, body))))}


class Messages(_AnthropicErrors, BlockDialect):
    """Reply to a conversation, in Anthropic's dialect."""

    body_type = MessagesBody
    id_prefix = "msg_"
    heartbeat = named_event("ping")

    def read(self, body: JsonObject) -> Inputs:
        fields = read(MessagesBody, body)
        wanted, param = fields.output_format, "output_format"
        if fields.output_config and fields.output_config.format:
            wanted, param = fields.output_config.format, "output_config.format"
        self.spellings |= {"stop": "stop_sequences", "structured_outputs": param}
        sampling = sampling_of(
            fields,
            max_tokens=fields.max_tokens,
            stop=fields.stop_sequences or None,
            structured_outputs=read_format(wanted, param),
        )
        self.stream = fields.stream
        return Inputs([_chat(fields)], sampling)

    def _message(
        self, content: list[JsonObject], ending: JsonObject, usage: JsonObject
    ) -> JsonObject:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.core.name}
        return head | {"content": content, **ending, "usage": usage}

    def _ending(self) -> tuple[JsonObject, JsonObject]:
        last = self.last
        reason, sequence = _STOP_REASONS[last.finish_reason or "stop"], None
        if reason == "end_turn" and isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        # Anthropic's input_tokens leaves out those that were read from the cache.
        usage = {
            "input_tokens": last.usage.prompt_tokens - last.usage.cached_tokens,
            "cache_read_input_tokens": last.usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": last.usage.completion_tokens,
        }
        return {"stop_reason": reason, "stop_sequence": sequence}, usage

    def opening(self) -> str:
        usage = {"input_tokens": len(self.request.jobs[0].prompt), "output_tokens": 0}
        message = self._message([], {"stop_reason": None, "stop_sequence": None}, usage)
        return named_event("message_start", message=message)

    def _opened(self, block: ContentBlock) -> str:
        return named_event(
            "content_block_start", index=block.index, content_block=_block(block, "")
        )

    def _grew(self, block: ContentBlock, piece: str) -> str:
        kind, key = _DELTAS[block.kind]
        return (
            f'event: content_block_delta\ndata: {{"type":"content_block_delta",'
            f'"index":{block.index},"delta":{{"type":"{kind}","{key}":{to_json(piece)}}}}}\n\n'
        )

    def _closed(self, block: ContentBlock) -> str:
        return named_event("content_block_stop", index=block.index)

    def closing(self) -> str:
        ending, usage = self._ending()
        return named_event("message_delta", delta=ending, usage=usage) + named_event("message_stop")

    def error_frames(self, failure: ApiError) -> str:
        return named_event("error", error=self.error_body(failure)["error"])

    def _finished(self) -> JsonObject:
        content = [_block(block, block.content) for block in self.blocks]
        return self._message(content, *self._ending())


def _block(block: ContentBlock, content: str) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "thinking", "thinking": content, "signature": ""}
    if block.kind == "text":
        return {"type": "text", "text": content}
    call = {"type": "tool_use", "id": f"toolu_{block.id}", "name": block.name}
    return call | {"input": _input(content or "{}")}


def _input(arguments: str) -> Any:
    """Of a call that was cut off, as much as the SDK makes of its stream."""
    try:
        parsed = jiter.from_json(arguments.encode(), partial_mode=True, allow_inf_nan=False)
        to_json(parsed)  # 1e999 parses
    except ValueError:
        parsed = None
    return parsed if isinstance(parsed, dict) else {"INVALID_JSON": arguments}
