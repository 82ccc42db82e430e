"""OpenAI's /v1/chat/completions."""

import attrs

from triolet.server.api.dialects.fields import JsonObject, Refused, read
from triolet.server.api.dialects.openai import (
    NULL_PROMPT_FIELDS,
    REFUSED,
    OpenAiDialect,
    SharedFields,
)
from triolet.server.api.encoding import Items, to_json
from triolet.server.common.errors import invalid
from triolet.server.common.logprobs import Logprob
from triolet.server.common.output import Chunk, ToolCall
from triolet.server.engine.request import Inputs
from triolet.server.text.chat import Chat

_TEXT_ONLY = Refused("this server reads and writes only text", (["text"],))
_OLD_TOOLS = Refused("use tools and tool_choice", ("none",))
# Not `reasoning`: it comes and goes with the reply, and clients tell by whether it is there.
_NULL_IN_MESSAGE = dict.fromkeys(("refusal", "annotations", "audio", "function_call"))
TEMPLATE_REFUSED = {
    "chat_template": Refused("the template is the server's; start it with --chat-template"),
    "documents": Refused("put them in the messages"),
}


@attrs.frozen(kw_only=True, slots=False)
class TemplateFields:
    tools: list[JsonObject] | None = None
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    chat_template_kwargs: JsonObject | None = None
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False


@attrs.frozen(kw_only=True)
class ChatBody(TemplateFields, SharedFields):
    messages: list[JsonObject]
    max_completion_tokens: int | None = None
    max_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None


def chat_of(messages: list[JsonObject], fields: TemplateFields) -> Chat:
    kwargs = thinking_kwargs(fields.reasoning_effort) | (fields.chat_template_kwargs or {})
    return Chat(
        messages,
        tools=fields.tools or (),
        tool_choice=fields.tool_choice,
        parallel_tool_calls=fields.parallel_tool_calls,
        add_generation_prompt=fields.add_generation_prompt,
        continue_final_message=fields.continue_final_message,
        chat_template_kwargs=kwargs,
    )


def thinking_kwargs(effort: str | None) -> JsonObject:
    """How chat templates are told of a reasoning effort."""
    return (
        {} if effort is None else {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    )


class ChatCompletions(OpenAiDialect):
    """Reply to a conversation, in OpenAI's chat dialect."""

    body_type = ChatBody
    refused = (REFUSED | TEMPLATE_REFUSED) | {
        "audio": _TEXT_ONLY,
        "modalities": _TEXT_ONLY,
        "functions": _OLD_TOOLS,
        "function_call": _OLD_TOOLS,
        "web_search_options": Refused("this server runs no tools itself"),
        "moderation": Refused("this server moderates nothing"),
        "echo": Refused("use /v1/completions"),
        "add_special_tokens": Refused("only the chat template adds them"),
    }
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    null_in_reply = NULL_PROMPT_FIELDS

    def read(self, body: JsonObject) -> Inputs:
        fields = read(ChatBody, body)
        if fields.top_logprobs and not fields.logprobs:
            raise invalid("top_logprobs", "needs logprobs to be true")
        self._with_logprobs = fields.logprobs
        self.spellings["logprobs"] = "top_logprobs"
        max_tokens = fields.max_tokens
        if fields.max_completion_tokens is not None:
            max_tokens = fields.max_completion_tokens
            self.spellings["max_tokens"] = "max_completion_tokens"
        chat = chat_of(fields.messages, fields)
        logprobs = (fields.top_logprobs or 0) if fields.logprobs else None
        return self._inputs(fields, [chat], max_tokens=max_tokens, logprobs=logprobs)

    def _plain_choice(self, index: int, text: str) -> str:
        return (
            f'{{"index":{index},"delta":{{"content":{to_json(text)}}},'
            '"logprobs":null,"finish_reason":null}'
        )

    def _choice(self, index: int, chunk: Chunk, *, first: bool, whole: bool) -> JsonObject:
        message: JsonObject = {"role": "assistant"} if first else {}
        if chunk.text or (first and not chunk.tool_calls):
            message["content"] = chunk.text
        elif whole:
            message["content"] = None
        if whole:
            message |= _NULL_IN_MESSAGE
        if chunk.reasoning:
            message["reasoning"] = message["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            message["tool_calls"] = [_call(call, whole) for call in chunk.tool_calls]
        logprobs = None
        if self._with_logprobs:
            logprobs = {"content": Items(map(self._with_top, chunk.logprobs))}
        choice = {"index": index, "message" if whole else "delta": message, "logprobs": logprobs}
        return choice | self._shared_fields(chunk)

    def _top_level_fields(self, chunk: Chunk) -> JsonObject:
        return self._prompt_fields(0, chunk)

    def _entry(self, entry: Logprob) -> JsonObject:
        name = self._token_name(entry.token_id)
        return {"token": name, "logprob": entry.logprob, "bytes": list(entry.token_bytes)}

    def _with_top(self, entry: Logprob) -> JsonObject:
        return self._entry(entry) | {"top_logprobs": list(map(self._entry, entry.top))}


def _call(call: ToolCall, whole: bool) -> JsonObject:
    fields: JsonObject = {} if whole else {"index": call.index}
    if not call.id:
        return fields | {"function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return fields | {"id": call.id, "type": "function", "function": function}
