"""The prompt of a Responses request, and /v1/responses/input_tokens, which only counts it."""

from typing import ClassVar

import attrs

from triolet.server.api.dialects.base import Endpoint, Query
from triolet.server.api.dialects.chat import thinking_kwargs
from triolet.server.api.dialects.fields import JsonObject, Refused, read
from triolet.server.api.dialects.responses_input import Conversation
from triolet.server.api.dialects.responses_stored import StoredResponses
from triolet.server.api.dialects.responses_tools import Callee, offered, read_choice, read_tools
from triolet.server.api.dialects.tokenize import count
from triolet.server.common.errors import invalid
from triolet.server.text.chat import Chat


@attrs.frozen(kw_only=True)
class ReasoningConfig:
    effort: str | None = None


@attrs.frozen(kw_only=True, slots=False)
class PromptFields:
    model: str | None = None
    input: str | list[JsonObject] | None = None
    previous_response_id: str | None = None
    instructions: str | None = None
    tools: list[JsonObject] | None = None
    tool_choice: str | JsonObject = "auto"
    parallel_tool_calls: bool = True
    reasoning: ReasoningConfig | None = None
    chat_template_kwargs: JsonObject | None = None


class ResponsesEndpoint(Endpoint):
    """A route whose prompt may draw on stored responses."""

    refused: ClassVar = {
        "conversation": Refused("this server stores no conversations; use previous_response_id"),
        "background": Refused("a request cannot outlive its caller"),
        "prompt": Refused("this server stores no prompts"),
        "moderation": Refused("this server moderates nothing"),
        "image": Refused("this server writes only text"),
    }
    stored = StoredResponses()  # none, until the application gives it the caller's

    def _prompt(self, fields: PromptFields) -> tuple[Chat, Conversation, dict[str, Callee]]:
        """The callees are by the names that the model has for them."""
        self.spellings["messages"] = "input"
        length = self.core.capacity.max_model_len
        conversation = Conversation(self.stored, length, self.is_large, self.core.reads_images)
        if fields.previous_response_id:
            conversation.resume(self.stored.previous(fields.previous_response_id))
        elif not fields.input:
            raise invalid("input", "is required" if fields.input is None else "must not be empty")
        conversation.extend(fields.input or [])
        choice, chosen = read_choice(fields.tool_choice)
        declared = list(read_tools(fields.tools or [], "tools"))
        tools = offered(declared, conversation.loaded, chosen | conversation.called())
        kwargs = thinking_kwargs(fields.reasoning.effort if fields.reasoning else None)
        chat = Chat(
            conversation.messages(fields.instructions),
            tools=[{"type": "function", "function": {"name": t.name, **t.function}} for t in tools],
            tool_choice=choice,
            parallel_tool_calls=fields.parallel_tool_calls,
            chat_template_kwargs=kwargs | (fields.chat_template_kwargs or {}),
        )
        return chat, conversation, {tool.name: tool.callee for tool in tools}


class InputTokens(ResponsesEndpoint, Query):
    """Count the tokens that a request to /v1/responses would give the model."""

    body_type = PromptFields
    task = "generate"

    def answer(self, body: JsonObject) -> JsonObject:
        chat, _, _ = self._prompt(read(PromptFields, body))
        return {"object": "response.input_tokens", "input_tokens": len(count(self.core, chat))}
