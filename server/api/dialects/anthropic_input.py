"""Turns Anthropic's messages and their blocks into those of a `Chat`."""

from collections.abc import Iterator
from typing import Any

import attrs

from triolet.server.api.dialects.anthropic_tools import Toolbox
from triolet.server.api.dialects.fields import JsonObject, read, unsupported
from triolet.server.common.errors import invalid
from triolet.server.text.chat import placeholder

ROLES = ("user", "assistant", "system")

_BILLING_HEADER = "x-anthropic-billing-header"
_MEDIA = ("image", "image_url", "document", "audio", "video", "container_upload")


@attrs.frozen(kw_only=True)
class Typed:
    type: str


@attrs.frozen(kw_only=True)
class Message:
    role: str
    content: str | list[Any]


@attrs.frozen(kw_only=True)
class TextBlock:
    text: str


@attrs.frozen(kw_only=True)
class ThinkingBlock:
    thinking: str


@attrs.frozen(kw_only=True)
class ToolUseBlock:
    id: str
    name: str
    input: Any = attrs.Factory(dict)  # a stream passes on whatever the model wrote


@attrs.frozen(kw_only=True)
class ToolResultBlock:
    tool_use_id: str
    content: str | list[Any] = ""
    is_error: bool = False
    status: str | None = None


def read_messages(
    system: str | list[JsonObject], given: list[JsonObject], toolbox: Toolbox, reads_images: bool
) -> list[JsonObject]:
    """The toolbox learns of each tool that the history names."""
    if not given:
        raise invalid("messages", "must not be empty")
    reader = _BlockReader(toolbox, reads_images)
    texts = reader.texts(system, "system", is_new=True)
    # The billing header changes on every call, and would keep the prefix cache from ever hitting.
    if texts and texts[0].startswith(_BILLING_HEADER):
        texts[0] = texts[0].partition("\n")[2]
    prompt = "\n".join(filter(None, texts))
    turns: list[JsonObject] = [{"role": "system", "content": prompt}] if prompt else []
    messages = [read(Message, each, f"messages[{index}]") for index, each in enumerate(given)]
    latest = max((at for at, each in enumerate(messages) if each.role != "system"), default=-1)
    for index, message in enumerate(messages):
        turns += reader.turns(message, f"messages[{index}]", is_latest=index == latest)
    return turns


class _BlockReader:
    """Media that `is_new` is refused. Anything else that has no text leaves a placeholder."""

    def __init__(self, toolbox: Toolbox, reads_images: bool) -> None:
        self._toolbox = toolbox
        self._reads_images = reads_images

    def turns(self, message: Message, param: str, is_latest: bool) -> Iterator[JsonObject]:
        """A tool's result is a turn of its own, ahead of the user's words."""
        role, blocks = message.role, message.content
        if role not in ROLES:
            raise invalid(f"{param}.role", "must be user, assistant or system")
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        texts, thoughts, calls, results = list[str | JsonObject](), [], [], 0
        for index, block in enumerate(blocks):
            where = f"{param}.content[{index}]"
            match role, read(Typed, block, where).type:
                case "assistant", "thinking":
                    thoughts.append(read(ThinkingBlock, block, where).thinking)
                case "assistant", "redacted_thinking":
                    pass  # only the server that wrote it can read it
                case "assistant", "tool_use":
                    use = read(ToolUseBlock, block, where)
                    self._toolbox.load(use.name)  # its reference may have been compacted away
                    given = use.input if isinstance(use.input, dict) else {"input": use.input}
                    function = {"name": use.name, "arguments": given}
                    calls.append({"id": use.id, "function": function})
                case "user", "tool_result":
                    yield self._result(read(ToolResultBlock, block, where), where)
                    results += 1
                case _, "tool_use" | "tool_result":
                    raise invalid(where, f"cannot be in a message whose role is {role}")
                case _:
                    # Agents put the files that a tool has read after its result.
                    is_new = is_latest and role == "user" and not results
                    texts.append(self._part(block, where, is_new))
        if texts or not results:
            reasoning = "\n".join(thoughts) or None
            yield {"role": role, "content": texts, "reasoning": reasoning, "tool_calls": calls}

    def _result(self, result: ToolResultBlock, param: str) -> JsonObject:
        blocks = result.content
        blocks = [{"type": "text", "text": blocks}] if isinstance(blocks, str) else blocks
        parts = [self._part(b, f"{param}.content[{at}]", False) for at, b in enumerate(blocks)]
        if result.is_error or result.status == "failed":
            first = parts.pop(0) if parts and isinstance(parts[0], str) else ""
            parts.insert(0, f"Error: {first}")
        return {"role": "tool", "tool_call_id": result.tool_use_id, "content": parts}

    def _part(self, block: Any, param: str, is_new: bool) -> str | JsonObject:
        if not (self._reads_images and read(Typed, block, param).type in ("image", "image_url")):
            return self._text(block, param, is_new)
        match block.get("source"):
            case {"type": "base64", "data": str(data)}:
                url = f"data:;base64,{data}"
            case source:
                url = source or block.get("image_url")
        return {"type": "image_url", "image_url": url, "param": param}

    def texts(self, content: str | list[Any], param: str, is_new: bool) -> list[str]:
        if isinstance(content, str):
            return [content]
        return [self._text(each, f"{param}[{at}]", is_new) for at, each in enumerate(content)]

    def _text(self, block: Any, param: str, is_new: bool) -> str:
        if (kind := read(Typed, block, param).type) == "text":
            return read(TextBlock, block, param).text
        text = self._tool_news(block, param)
        if text is None:
            text = self._quoted(block, param, is_new)
        if text is None and is_new and kind in _MEDIA:
            reason = f"this server reads text, and no images or other blocks of type {kind!r}"
            if self._reads_images:
                reason = f"this server reads no blocks of type {kind!r} here"
            raise unsupported(param, reason)
        return placeholder(kind) if text is None else text

    def _tool_news(self, block: JsonObject, param: str) -> str | None:
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                return self._toolbox.refer(name)
            case {"type": "tool_search_tool_result", "content": {"tool_references": list(found)}}:
                return "\n".join(self.texts(found, f"{param}.content.tool_references", False))
            case {"type": "tool_addition", "tool": {"type": "tool_reference", "name": str(name)}}:
                return self._toolbox.refer(name)
            case {"type": "tool_addition", "tool": {"definition": definition}}:
                return self._toolbox.define(definition, f"{param}.tool.definition")
            case {"type": "tool_removal", "tool": {"type": "tool_reference", "name": str(name)}}:
                return self._toolbox.withdraw(name)
        return None

    def _quoted(self, block: JsonObject, param: str, is_new: bool) -> str | None:
        """Of a block that wraps plain text."""
        match block:
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                texts = [text]
            case {"type": "document", "source": {"content": str() | list() as content}}:
                texts = self.texts(content, f"{param}.source.content", is_new)
            case {"type": "search_result" | "compaction", "content": str() | list() as content}:
                texts = self.texts(content, f"{param}.content", is_new)
            case _:
                return None
        labels = [block.get(name) for name in ("title", "source", "context")]
        return "\n".join([*(label for label in labels if isinstance(label, str)), *texts])
