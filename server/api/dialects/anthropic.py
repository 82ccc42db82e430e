"""Anthropic's /v1/messages, and its count_tokens."""

from typing import Any, ClassVar

import attrs
import jiter

from triolet.server.api.dialects.anthropic_input import Typed, read_messages
from triolet.server.api.dialects.anthropic_tools import Toolbox
from triolet.server.api.dialects.base import Endpoint, Query, named_event
from triolet.server.api.dialects.content_blocks import BlockDialect, ContentBlock, in_turn
from triolet.server.api.dialects.fields import JsonObject, Refused, read
from triolet.server.api.dialects.openai import read_format
from triolet.server.api.dialects.sampling_fields import SamplingFields, sampling_of
from triolet.server.api.dialects.tokenize import count
from triolet.server.api.encoding import LazyText, to_json
from triolet.server.api.errors import ApiError
from triolet.server.common.errors import invalid
from triolet.server.common.output import Chunk, Usage
from triolet.server.engine.core import EngineCore
from triolet.server.engine.request import Inputs
from triolet.server.text.chat import Chat
from triolet.server.text.prompts import sizes_in

ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


@attrs.frozen(kw_only=True)
class Thinking(Typed):
    budget_tokens: int | None = None


@attrs.frozen(kw_only=True)
class ToolChoice(Typed):
    name: str = ""
    disable_parallel_tool_use: bool = False


@attrs.frozen(kw_only=True)
class OutputConfig:
    format: JsonObject | None = None


@attrs.frozen(kw_only=True, slots=False)
class CountBody:
    model: str | None = None
    messages: list[JsonObject]
    system: str | list[JsonObject] = ""
    tools: list[JsonObject] | None = None
    tool_choice: ToolChoice | None = None
    thinking: Thinking | None = None
    chat_template_kwargs: JsonObject | None = None


@attrs.frozen(kw_only=True)
class MessagesBody(CountBody, SamplingFields):
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    stream: bool = False
    output_config: OutputConfig | None = None
    output_format: JsonObject | None = None


def _chat(fields: CountBody, core: EngineCore) -> Chat:
    toolbox = Toolbox(fields.tools or ())
    messages = read_messages(fields.system, fields.messages, toolbox, core.reads_images)
    choice = fields.tool_choice or ToolChoice(type="auto")
    if choice.type not in (*CHOICES, "tool"):
        raise invalid("tool_choice.type", "must be auto, any, tool or none")
    toolbox.load(choice.name)
    named = {"type": "function", "function": {"name": choice.name}}
    thinks = fields.thinking is not None and fields.thinking.type != "disabled"
    if fields.thinking is None:  # off, as Anthropic has it, unless the operator says otherwise
        thinks = core.encoder.template_defaults.get("enable_thinking", False)
    last = messages[-1]
    return Chat(
        messages,
        tools=toolbox.offered,
        tool_choice=CHOICES.get(choice.type, named),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        continue_final_message=last["role"] == "assistant" and not last["tool_calls"],
        chat_template_kwargs={"enable_thinking": thinks} | (fields.chat_template_kwargs or {}),
    )


def _overflow(message: str) -> str:
    """Agents compact their history on this opening, and by as much as its numbers say."""
    if (sizes := sizes_in(message)) is None:
        return f"prompt is too long: {message}"
    tokens, may_have_more, context = sizes
    size = f"at least {tokens}" if may_have_more else tokens
    most = min(context, tokens - 1)  # a prompt that just fills the context is too long as well
    return f"prompt is too long: {size} tokens > {most} maximum. {message}"


class AnthropicErrors(Endpoint):
    refused: ClassVar = {
        "container": Refused("this server runs no code"),
        "mcp_servers": Refused("this server runs no tools itself"),
    }

    @staticmethod
    def error_body(failure: ApiError) -> JsonObject:
        kind = ERROR_TYPES.get(failure.status, "invalid_request_error")
        message = failure.message
        if failure.code == "context_length_exceeded":
            message = _overflow(message)
        kind = "api_error" if failure.code == "engine_failed" else kind
        return {"type": "error", "error": {"type": kind, "message": message}}


class CountTokens(AnthropicErrors, Query):
    """Count the prompt tokens of a request to /v1/messages."""

    body_type = CountBody
    task = "generate"

    def answer(self, body: JsonObject) -> JsonObject:
        return {"input_tokens": len(count(self.core, _chat(read(CountBody, body), self.core)))}


class Messages(AnthropicErrors, BlockDialect):
    """Reply to a conversation, in Anthropic's dialect."""

    body_type = MessagesBody
    id_prefix = "msg_"
    heartbeat = named_event("ping")
    _first: Usage | None = None  # of a stream's first chunk

    def read(self, body: JsonObject) -> Inputs:
        fields = read(MessagesBody, body)
        wanted, param = fields.output_format, "output_format"
        if fields.output_config and fields.output_config.format:
            wanted, param = fields.output_config.format, "output_config.format"
        self.spellings |= {"stop": "stop_sequences", "structured_outputs": param}
        budget = fields.thinking.budget_tokens if fields.thinking else None
        if budget is not None and budget < 0:  # some clients send -1 for no limit
            budget = None
        if budget is not None:
            self.spellings["thinking_token_budget"] = "thinking.budget_tokens"
        sampling = sampling_of(
            fields,
            max_tokens=fields.max_tokens,
            thinking_token_budget=budget,
            stop=fields.stop_sequences or None,
            structured_outputs=read_format(wanted, param),
        )
        self.stream = fields.stream
        return Inputs([_chat(fields, self.core)], sampling)

    def _message(
        self, content: list[JsonObject], ending: JsonObject, usage: JsonObject
    ) -> JsonObject:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.core.name}
        return head | {"content": content, **ending, "usage": usage}

    def _ending(self) -> JsonObject:
        last, asked = self.last, self.request.sampling.max_tokens
        reason, sequence = STOP_REASONS[last.finish_reason or "stop"], None
        if reason == "end_turn" and isinstance(last.stop_reason, str):
            reason, sequence = "stop_sequence", last.stop_reason
        if reason == "max_tokens" and self.request.jobs[0].max_tokens != asked:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": sequence}

    def frames(self, index: int, chunk: Chunk) -> LazyText:
        """The message starts with the first chunk, which tells how much was cached."""
        start = ""
        if self._first is None:
            self._first = chunk.usage
            ending = {"stop_reason": None, "stop_sequence": None}
            message = self._message([], ending, _usage(chunk.usage, 0))
            start = named_event("message_start", message=message)
        return in_turn([start, super().frames(index, chunk)])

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
        ending = self._ending()
        usage = _usage(self._first or self.last.usage, self.last.usage.completion_tokens)
        return named_event("message_delta", delta=ending, usage=usage) + named_event("message_stop")

    def error_frames(self, failure: ApiError) -> str:
        return named_event("error", error=self.error_body(failure)["error"])

    def _finished(self) -> JsonObject:
        content = [_block(block, block.content) for block in self.blocks]
        usage = _usage(self.last.usage, self.last.usage.completion_tokens)
        return self._message(content, self._ending(), usage)


def _usage(usage: Usage, output_tokens: int) -> JsonObject:
    """Anthropic's input_tokens leaves out those that were read from the cache."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": output_tokens,
    }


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
