"""`Chat`: a conversation as a prompt, and the one place where its messages are normalised."""

import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from triolet.server.common.errors import invalid
from triolet.server.common.json_limits import JsonReader, TooLarge
from triolet.server.common.sampling import check_unicode
from triolet.server.common.threads import check_cancelled

Message = Mapping[str, Any]
AddImage = Callable[[Mapping[str, Any], str], str]  # is given the part, and where it is
IMAGE_PARTS = ("image_url", "image", "input_image")
ROLES = ("system", "developer", "user", "assistant", "tool")


@attrs.frozen
class Chat:
    """Messages, with the tools that the model may call. Names and shapes are the HTTP API's.

    An image is a part `{"type": "image", "image": x}`: a `Path`, bytes, or an image of Pillow's.
    """

    messages: Sequence[Message]
    tools: Sequence[Mapping[str, Any]] = attrs.field(default=(), kw_only=True)
    tool_choice: str | Mapping[str, Any] = attrs.field(default="auto", kw_only=True)
    parallel_tool_calls: bool = attrs.field(default=True, kw_only=True)
    # None: unless the final message is continued.
    add_generation_prompt: bool | None = attrs.field(default=None, kw_only=True)
    continue_final_message: bool = attrs.field(default=False, kw_only=True)
    chat_template_kwargs: Mapping[str, Any] = attrs.field(factory=dict, kw_only=True)


def placeholder(kind: object) -> str:
    """For a part that a text model cannot take, anywhere but in the user's latest message.

    A client sends its history again with every request, so refusing it would end the conversation.
    """
    name = kind if isinstance(kind, str) and re.fullmatch(r"\w{1,40}", kind) else "attachment"
    return f"[{name} omitted: this model reads only text]"


def normalise(
    messages: Sequence[object], add_image: AddImage | None = None
) -> list[dict[str, Any]]:
    """The form that templates expect: text content, no nulls, and arguments as objects.

    For a model that reads images, `add_image` gives the text that stands for each.
    """
    roles = [each.get("role") if isinstance(each, Mapping) else None for each in messages]
    turns = (at for at, role in enumerate(roles) if role in ("user", "assistant", "tool"))
    latest, reader = max(turns, default=-1), JsonReader()
    return [
        _message(each, f"messages[{at}]", reader, at == latest and roles[at] == "user", add_image)
        for at, each in enumerate(messages)
    ]


def _message(
    message: object, param: str, reader: JsonReader, is_new: bool, add_image: AddImage | None
) -> dict[str, Any]:
    check_cancelled()
    if not isinstance(message, Mapping):
        raise invalid(param, "must be an object")
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise invalid(f"{param}.role", f"must be one of {', '.join(ROLES)}")
    if isinstance(content, list | tuple):
        content = _joined(content, f"{param}.content", is_new, add_image)
    elif content is None and role == "assistant":
        content = message.get("refusal") or ""
    if not isinstance(content, str):
        raise invalid(f"{param}.content", "must be text or text parts")
    if is_new:
        check_unicode(content, "messages")
    for name in ("name", "tool_call_id", "reasoning", "reasoning_content"):
        if not isinstance(message.get(name), str | None):
            raise invalid(f"{param}.{name}", "must be a string")
    if message.get("function_call"):
        raise invalid(f"{param}.function_call", "is not supported: use tool_calls")
    normal = {name: value for name, value in message.items() if value is not None}
    normal |= {"role": "system" if role == "developer" else role, "content": content}
    if "reasoning" in normal:
        normal.setdefault("reasoning_content", normal["reasoning"])
    # Some templates take even an empty list for a call.
    if calls := normal.pop("tool_calls", None):
        if role != "assistant" or not isinstance(calls, list | tuple):
            raise invalid(f"{param}.tool_calls", "must be a list, in an assistant's message")
        normal["tool_calls"] = [
            _call(call, f"{param}.tool_calls[{index}]", reader) for index, call in enumerate(calls)
        ]
    return normal


def _joined(parts: Sequence[Any], param: str, is_new: bool, add_image: AddImage | None) -> str:
    """A line break goes between two texts, and nothing beside an image."""
    pieces, separator = [], ""
    for index, part in enumerate(parts):
        if add_image and isinstance(part, Mapping) and part.get("type") in IMAGE_PARTS:
            pieces.append(add_image(part, f"{param}[{index}]"))
            separator = ""
        else:
            pieces += separator, _text_of(part, param, is_new, add_image is not None)
            separator = "\n"
    return "".join(pieces)


def _text_of(part: object, param: str, is_new: bool, reads_images: bool) -> str:
    if isinstance(part, str):
        return part
    if isinstance(part, Mapping) and (kind := part.get("type")) in ("text", "refusal"):
        if isinstance(text := part.get(kind), str):
            return text
        raise invalid(param, "has a text part with no text")
    if isinstance(part, Mapping) and not is_new:
        return placeholder(part.get("type"))
    if reads_images:
        raise invalid(param, "may hold only text and images: this server reads no other media")
    raise invalid(param, "may hold only text parts: this server reads no images or other media")


def _call(call: Any, param: str, reader: JsonReader) -> dict[str, Any]:
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise invalid(f"{param}.function", "must be an object with a name")
    if not isinstance(call.get("id"), str | None):
        raise invalid(f"{param}.id", "must be a string")
    arguments = function.get("arguments") or {}
    if not isinstance(arguments, str | Mapping):
        raise invalid(f"{param}.function.arguments", "must be a string of JSON")
    if isinstance(arguments, str):
        try:
            arguments = reader.parse(arguments)
        except TooLarge as error:
            raise invalid(f"{param}.function.arguments", f"with the others {error}") from None
        except ValueError:
            # The model wrote it, perhaps cut short. Refusing it would end the conversation.
            arguments = function["arguments"]
    normal = {"type": "function", "function": {"name": function["name"], "arguments": arguments}}
    return {"id": call["id"], **normal} if call.get("id") else normal
