"""OpenAI's /v1/responses: its settings, its output items and their events."""

import itertools
from collections.abc import Iterator
from typing import Any

import attrs

from triolet.server.api.dialects.base import named_event
from triolet.server.api.dialects.content_blocks import BlockDialect, ContentBlock, in_turn
from triolet.server.api.dialects.fields import JsonObject, read, unsupported
from triolet.server.api.dialects.openai import read_format
from triolet.server.api.dialects.responses_custom import CustomInput, custom_input
from triolet.server.api.dialects.responses_input import Conversation, encoded
from triolet.server.api.dialects.responses_logprobs import MessageLogprobs
from triolet.server.api.dialects.responses_request import PromptFields, ResponsesEndpoint
from triolet.server.api.dialects.responses_stored import (
    ID_PREFIX,
    Output,
    StoredResponse,
    item_id,
    size_of,
)
from triolet.server.api.dialects.responses_tools import SEARCH, Callee
from triolet.server.api.dialects.sampling_fields import SamplingFields, sampling_of
from triolet.server.api.encoding import Items, LazyText, RawJson, json_pieces, to_json
from triolet.server.api.errors import ApiError
from triolet.server.common.json_limits import JsonReader
from triolet.server.common.output import Chunk
from triolet.server.engine.request import Inputs

_BODY_BYTES = 4096  # what a stored response holds besides its text

# By a block's kind or its tool's type: the item's type, the start of its id, and of its events.
_KINDS = {
    "reasoning": ("reasoning", "rs", "response.reasoning_text"),
    "text": ("message", "msg", "response.output_text"),
    "function": ("function_call", "fc", "response.function_call_arguments"),
    "custom": ("custom_tool_call", "ctc", "response.custom_tool_call_input"),
    SEARCH: ("tool_search_call", "tsc", ""),
}


@attrs.frozen(kw_only=True)
class TextConfig:
    format: JsonObject | None = None


@attrs.frozen(kw_only=True)
class ResponsesBody(PromptFields, SamplingFields):
    max_output_tokens: int | None = None
    stream: bool = False
    store: bool | int | None = None
    text: TextConfig | None = None
    include: list[str] | None = None
    top_logprobs: int | bool | None = None  # false asks for none
    metadata: JsonObject | None = None


class Responses(ResponsesEndpoint, BlockDialect):
    """Reply to a conversation, in OpenAI's Responses dialect."""

    body_type = ResponsesBody
    id_prefix = ID_PREFIX
    _history: RawJson | None = None  # if the response is to be stored
    _final: JsonObject | None = None

    def read(self, body: JsonObject) -> Inputs:
        fields = read(ResponsesBody, body)
        self.spellings |= {
            "max_tokens": "max_output_tokens",
            "structured_outputs": "text.format",
            "logprobs": "top_logprobs",
        }
        wanted = fields.text.format if fields.text else None
        scored = fields.top_logprobs or "message.output_text.logprobs" in (fields.include or ())
        sampling = sampling_of(
            fields,
            max_tokens=fields.max_output_tokens,
            structured_outputs=read_format(wanted, "text.format"),
            logprobs=(fields.top_logprobs or 0) if scored else None,
        )
        self._sequence = itertools.count()
        self._logprobs = MessageLogprobs(self.core.encoder.vocabulary) if scored else None
        self._scored_block: ContentBlock | None = None
        chat, conversation, self._callees = self._prompt(fields)
        settings = {
            "instructions": fields.instructions,
            "max_output_tokens": fields.max_output_tokens,
            "metadata": fields.metadata or {},
            "parallel_tool_calls": fields.parallel_tool_calls,
            "previous_response_id": fields.previous_response_id,
            "temperature": sampling.temperature,
            "text": {"format": wanted or {"type": "text"}},
            "tool_choice": fields.tool_choice,
            "tools": fields.tools or [],
            "top_logprobs": fields.top_logprobs or 0,
            "top_p": sampling.top_p,
        }
        self._settings = {name: encoded(value, name) for name, value in settings.items()}
        self.echoed_bytes = sum(map(size_of, self._settings.values()))
        if fields.store is None or fields.store:
            self._plan_to_store(conversation, insist=bool(fields.store))
        self.stream = fields.stream
        return Inputs([chat], sampling)

    def _plan_to_store(self, conversation: Conversation, insist: bool) -> None:
        """A client that did not ask is told by `store: false` in the reply."""
        history = conversation.history(self.stored.largest)
        if history and self.stored.has_room(_BODY_BYTES + self.echoed_bytes + size_of(history)):
            self._history = history
            self.echoed_bytes += size_of(history)
        elif insist:
            reason = "responses as large as this" if self.stored.largest else "responses"
            raise unsupported("store", f"this server stores no {reason}")

    def _event(self, kind: str, **fields: Any) -> LazyText:
        if self._logprobs is None:
            return named_event(kind, sequence_number=next(self._sequence), **fields)
        return self._large_event(kind, **fields)

    def _large_event(self, kind: str, **fields: Any) -> Iterator[str]:
        data = {"type": kind, "sequence_number": next(self._sequence), **fields}
        return itertools.chain([f"event: {kind}\ndata: "], json_pieces(data), ["\n\n"])

    def _response(self, status: str, **fields: Any) -> JsonObject:
        head: JsonObject = {"id": self.id, "object": "response", "created_at": self.created}
        head |= {"status": status, "model": self.core.name, "store": self._history is not None}
        unset: JsonObject = {"output": [], "error": None, "incomplete_details": None, "usage": None}
        return head | self._settings | unset | fields

    def _callee(self, block: ContentBlock) -> Callee:
        return self._callees.get(block.name) or Callee("function", block.name)

    def _kind(self, block: ContentBlock) -> str:
        return self._callee(block).type if block.kind == "call" else block.kind

    def _id(self, block: ContentBlock) -> str:
        return item_id(_KINDS[self._kind(block)][1], self.id, block.index)

    def _place(self, block: ContentBlock) -> JsonObject:
        place: JsonObject = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _item(self, block: ContentBlock, done: bool) -> JsonObject:
        is_cut = block is self.blocks[-1] and self.last.finish_reason == "length"
        status = "in_progress" if not done else "incomplete" if is_cut else "completed"
        kind, content = self._kind(block), block.content if done else ""
        item: JsonObject = {"id": self._id(block), "type": _KINDS[kind][0], "status": status}
        if block.kind != "call":
            item["content"] = [_part(block, content)] if done else []
            rest: JsonObject = {"role": "assistant"} if kind == "text" else {"summary": []}
            return item | rest
        item["call_id"] = f"call_{block.id}"
        if kind == SEARCH:
            return item | {"execution": "client", "arguments": _search_arguments(content)}
        callee = self._callee(block)
        item |= {"name": callee.name} | (
            {"namespace": callee.namespace} if callee.namespace else {}
        )
        return item | (
            {"input": custom_input(content)} if kind == "custom" else {"arguments": content}
        )

    def _scored(self, block: ContentBlock, item: JsonObject) -> JsonObject:
        if self._logprobs is None or block is not self._scored_block:
            return item
        logprobs = Items(self._logprobs.covered())
        return item | {"content": [item["content"][0] | {"logprobs": logprobs}]}

    def _absorb(self, chunk: Chunk) -> Iterator[tuple[ContentBlock, str, bool]]:
        if self._logprobs is not None:
            self._logprobs.add(chunk)
        for block, piece, is_new in super()._absorb(chunk):
            if (
                is_new
                and block.kind == "text"
                and all(b.kind == "reasoning" for b in self.blocks[:-1])
            ):
                self._scored_block = block
            self._new_logprobs: Items | list[Any] = []
            if self._logprobs is not None and block is self._scored_block:
                self._new_logprobs = Items(self._logprobs.cover(piece))
            yield block, piece, is_new
        if chunk.finish_reason:
            self._finished()  # now, before the event that closes the last item can be sent

    def opening(self) -> LazyText:
        response = self._response("in_progress")
        kinds = ("response.created", "response.in_progress")
        return in_turn([self._large_event(kind, response=response) for kind in kinds])

    def _opened(self, block: ContentBlock) -> LazyText:
        item = self._item(block, done=False)
        added = self._event("response.output_item.added", output_index=block.index, item=item)
        if block.kind == "call":
            self._custom = CustomInput()
            return added
        place, part = self._place(block), _part(block, "")
        return in_turn([added, self._event("response.content_part.added", **place, part=part)])

    def _grew(self, block: ContentBlock, piece: str) -> LazyText:
        is_custom = self._kind(block) == "custom"
        return self._delta(block, self._custom.feed(piece) if is_custom else piece)

    def _delta(self, block: ContentBlock, piece: str) -> LazyText:
        if not piece or not (events := _KINDS[self._kind(block)][2]):
            return ""
        extra = {"logprobs": self._new_logprobs} if block.kind == "text" else {}
        return self._event(f"{events}.delta", **self._place(block), delta=piece, **extra)

    def _closed(self, block: ContentBlock) -> LazyText:
        item, place = self._scored(block, self._item(block, done=True)), self._place(block)
        kind, frames = self._kind(block), []
        done = f"{_KINDS[kind][2]}.done"
        if kind == "function":
            frames = [self._event(done, **place, name=item["name"], arguments=item["arguments"])]
        elif kind == "custom":
            frames = [self._delta(block, self._custom.finish())]
            frames.append(self._event(done, **place, input=item["input"]))
        elif kind != SEARCH:
            (part,) = item["content"]
            extra = {"logprobs": part["logprobs"]} if kind == "text" else {}
            frames = [self._event(done, **place, text=part["text"], **extra)]
            frames.append(self._event("response.content_part.done", **place, part=part))
        frames.append(self._event("response.output_item.done", output_index=block.index, item=item))
        return in_turn(frames)

    def closing(self) -> LazyText:
        response = self._finished()
        return self._large_event(f"response.{response['status']}", response=response)

    def error_frames(self, failure: ApiError) -> LazyText:
        self.abandon()
        # The SDK raises at the first of these; agents wait for a terminal event.
        error = self.error_body(failure)["error"]
        flat = {"code": failure.code, "message": failure.message, "param": failure.param}
        failed = self._response(
            "failed", error={"code": "server_error", "message": failure.message}
        )
        first = self._event("error", **flat, error=error)
        return in_turn([first, self._large_event("response.failed", response=failed)])

    def abandon(self) -> None:
        """Keep the items of a stream that was cut off: its client may refer to those it saw."""
        if self._history is not None and self._final is None and self.blocks:
            items = [self._item(block, done=True) for block in self.blocks]
            self.stored.keep_output(self.id, Output.of(items))
        self._history = None

    def _finished(self) -> JsonObject:
        if self._final is not None:
            return self._final
        usage, is_cut = self.last.usage, self.last.finish_reason == "length"
        items = [self._item(block, done=True) for block in self.blocks]
        self._final = body = self._response(
            "incomplete" if is_cut else "completed",
            output=list(map(self._scored, self.blocks, items)),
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
        if self._history is not None:
            output = Output.of(items)
            size = _BODY_BYTES + self.echoed_bytes + sum(output.sizes)
            size += self._logprobs.size if self._logprobs else 0
            body["store"] = self.stored.has_room(size)
            if body["store"]:
                self.stored.keep(self.id, StoredResponse(body, self._history, output, size))
            self.stored.keep_output(self.id, output)
        return body


def _part(block: ContentBlock, text: str) -> JsonObject:
    if block.kind == "text":
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}


def _search_arguments(text: str) -> Any:
    """A value, where other calls have its JSON. What is not JSON goes as the model wrote it."""
    try:
        to_json(value := JsonReader().parse(text or "{}"))
    except ValueError:
        return text
    return value
