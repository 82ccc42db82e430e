"""The input items of the Responses dialect, as chat messages."""

from typing import Any

import attrs

from triolet.server.api.bodies import LARGE_BODY_BYTES, MAX_BODY_BYTES
from triolet.server.api.dialects.base import TurnsOutLarge
from triolet.server.api.dialects.fields import JsonObject, read, unsupported
from triolet.server.api.dialects.responses_stored import StoredResponse, StoredResponses, size_of
from triolet.server.api.dialects.responses_tools import INPUT, SEARCH, Tool, qualified, read_tools
from triolet.server.api.encoding import RawJson, encode_once
from triolet.server.common.errors import RequestError, invalid
from triolet.server.common.json_limits import JsonReader, TooLarge, outweighs
from triolet.server.text.chat import placeholder
from triolet.server.text.prompts import too_long

# What one request may take from the store, unless the context could hold more.
MAX_RECALLED_BYTES, BYTES_PER_TOKEN = 2**22, 32
MAX_ITEMS = 2**16  # in its input, likewise

ROLES = ("system", "developer", "user", "assistant")
TEXT_PARTS = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")


@attrs.frozen(kw_only=True)
class _Item:
    type: str | None = None


@attrs.frozen(kw_only=True)
class Reference:
    id: str


@attrs.frozen(kw_only=True)
class Message:
    role: str
    content: str | list[Any]


@attrs.frozen(kw_only=True)
class _Part:
    type: str


@attrs.frozen(kw_only=True)
class TextPart:
    text: str | None = None
    refusal: str | None = None


@attrs.frozen(kw_only=True)
class Thought:
    content: list[Any] | None = None
    summary: list[Any] | None = None


@attrs.frozen(kw_only=True)
class Call:
    call_id: str
    name: str
    namespace: str = ""
    arguments: str = ""
    input: str | None = None  # of a custom tool


@attrs.frozen(kw_only=True)
class CallOutput:
    call_id: str | None = None
    output: str | list[Any]


@attrs.frozen(kw_only=True)
class Search:
    call_id: str | None = None  # a hosted search has none
    tools: list[Any] | None = None


def encoded(value: Any, param: str) -> RawJson:
    try:
        return encode_once(value)
    except ValueError:
        raise invalid(param, "holds a number that is not finite") from None


class Conversation:
    """Gathers a request's messages, and the tools that they load. Runs off the event loop."""

    def __init__(
        self, stored: StoredResponses, max_model_len: int, is_large: bool, reads_images: bool
    ) -> None:
        self.loaded: list[Tool] = []
        self._stored = stored
        self._max_model_len = max_model_len
        self._most_recalled = max(MAX_RECALLED_BYTES, BYTES_PER_TOKEN * max_model_len)
        self._most_recalled += MAX_BODY_BYTES * reads_images  # a history holds them as they came
        self._reads_images = reads_images
        self._is_large = is_large
        self._recalled = 0
        self._messages: list[JsonObject] = []
        self._definitions: list[Any] = []  # of `loaded`
        self._unread: RequestError | None = None  # for media in the latest turn

    def resume(self, previous: StoredResponse) -> None:
        param = "previous_response_id"
        self._recall(size_of(previous.history) + sum(previous.output.sizes), param)
        try:
            self._messages, definitions = JsonReader().parse("".join(previous.history.slices))
        except TooLarge:
            raise self._too_long(param) from None
        self._load(definitions, param)
        for item in previous.output.items:
            self._add(item, param)

    def extend(self, items: str | list[Any]) -> None:
        items = [{"role": "user", "content": items}] if isinstance(items, str) else items
        if len(items) > max(MAX_ITEMS, self._max_model_len):
            raise self._too_long("input")
        for index, item in enumerate(items):
            self._add(item, f"input[{index}]")
        if self._unread is not None:
            raise self._unread

    def messages(self, instructions: str | None) -> list[JsonObject]:
        """Instructions hold for one response, so they are no part of the history."""
        messages = [
            each | {"reasoning": "\n".join(each["reasoning"])} if "reasoning" in each else each
            for each in self._messages
        ]
        if not instructions:
            return messages
        if messages and messages[0]["role"] == "system":
            content, messages = [instructions, *messages[0]["content"]], messages[1:]
            return [{"role": "system", "content": content}, *messages]
        return [{"role": "system", "content": instructions}, *messages]

    def called(self) -> set[str]:
        calls = (call for message in self._messages for call in message.get("tool_calls", ()))
        return {call["function"]["name"] for call in calls}

    def history(self, most: int) -> RawJson | None:
        """For `resume`. None if it is surely over `most` bytes, or over what `resume` takes."""
        most = min(most, self._most_recalled)
        history = [self._messages, self._definitions]
        return None if outweighs(history, most // 2) else encoded(history, "input")

    def _recall(self, size: int, param: str) -> None:
        """A few bytes of a body can name a great many, over and over."""
        self._recalled += size
        if self._recalled > self._most_recalled:
            raise self._too_long(param)
        if self._recalled > LARGE_BODY_BYTES and not self._is_large:
            raise TurnsOutLarge

    def _too_long(self, param: str) -> RequestError:
        return too_long(self._max_model_len, f"more than {self._max_model_len}", param)

    def _turn(self, role: str) -> JsonObject:
        # Reasoning, text and calls are separate items of one turn. So are developer messages,
        # of which many templates take only one.
        if role != "system":
            self._unread = None
        messages = self._messages
        if not messages or messages[-1]["role"] != role or role in ("user", "tool"):
            messages.append({"role": role, "content": []})
        return messages[-1]

    def _add(self, item: Any, param: str) -> None:
        kind = read(_Item, item, param).type
        is_bare = kind is None and item.get("id") and not item.keys() & {"role", "content"}
        match "item_reference" if is_bare else kind or "message":
            case "item_reference":
                found, size = self._stored.item(read(Reference, item, param).id)
                self._recall(size, "input")
                self._add(found, param)
            case "message":
                self._say(read(Message, item, param), param)
            case "reasoning":
                thought = read(Thought, item, param)
                given = thought.content or thought.summary or ""
                if text := "\n".join(_parts(given, f"{param}.content", False)[0]):
                    self._turn("assistant").setdefault("reasoning", []).append(text)
            case "function_call" | "custom_tool_call":
                call = read(Call, item, param)
                arguments = call.arguments if call.input is None else {INPUT: call.input}
                self._call(call.call_id, qualified(call.namespace, call.name), arguments)
            case "function_call_output" | "custom_tool_call_output":
                output = read(CallOutput, item, param)
                parts, _ = _parts(output.output, f"{param}.output", self._reads_images)
                self._result(output.call_id, parts)
            case "tool_search_call":
                written = encoded(item.get("arguments") or {}, f"{param}.arguments")
                self._call(read(Search, item, param).call_id, SEARCH, "".join(written.slices))
            case "tool_search_output":
                search = read(Search, item, param)
                names = ", ".join(self._load(search.tools or [], f"{param}.tools"))
                self._result(search.call_id, f"Tools now available: {names or 'none'}.")
            case "additional_tools":
                self._load(read(Search, item, param).tools or [], f"{param}.tools")
            case other:
                role = "assistant" if other.endswith("_call") else "user"
                self._turn(role)["content"].append(placeholder(other))

    def _say(self, message: Message, param: str) -> None:
        if message.role not in ROLES:
            raise invalid(f"{param}.role", "must be system, developer, user or assistant")
        role = "system" if message.role == "developer" else message.role
        parts, media = _parts(message.content, f"{param}.content", self._reads_images)
        self._turn(role)["content"].extend(parts or [""])
        if media and role == "user":
            kinds = "files or audio" if self._reads_images else "images, files or audio"
            self._unread = unsupported(media, f"this server reads no {kinds}")

    def _call(self, call_id: str | None, name: str, arguments: str | JsonObject) -> None:
        calls = self._turn("assistant").setdefault("tool_calls", [])
        calls.append({"id": call_id, "function": {"name": name, "arguments": arguments}})

    def _result(self, call_id: str | None, content: str | list[Any]) -> None:
        self._turn("tool").update(tool_call_id=call_id, content=content)

    def _load(self, definitions: list[Any], param: str) -> list[str]:
        tools = list(read_tools(definitions, param))
        self._definitions += definitions
        self.loaded += tools
        return [tool.name for tool in tools]


def _parts(
    content: str | list[Any], param: str, reads_images: bool
) -> tuple[list[Any], str | None]:
    """Texts and images, with the place of the first part that the model cannot read."""
    if isinstance(content, str):
        return [content], None
    parts, media = list[Any](), None
    for index, given in enumerate(content):
        kind = read(_Part, given, where := f"{param}[{index}]").type
        if kind == "input_image" and reads_images:
            parts.append({"type": kind, "image_url": given.get("image_url"), "param": where})
        elif kind not in TEXT_PARTS:
            parts.append(placeholder(kind))
            media = media or where
        else:
            part = read(TextPart, given, where)
            if (text := part.refusal if part.text is None else part.text) is None:
                raise invalid(f"{where}.text", "is required")
            parts.append(text)
    return parts, media
