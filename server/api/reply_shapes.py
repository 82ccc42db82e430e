"""The replies and their events, for /openapi.json. Tests hold real replies against these."""

from types import NoneType
from typing import Any, get_args

from triolet.server.api.dialects import anthropic
from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.shapes import Shape, array, either, enum, mapping, nullable
from triolet.server.common.output import FinishReason
from triolet.server.engine.pooling import Task

_ERROR_FIELDS = {"message": str, "param": str | None, "code": str | None}
_ERROR = Shape(
    "OpenAiErrorDetail", _ERROR_FIELDS | {"type": enum("invalid_request_error", "server_error")}
)
_ANTHROPIC_ERROR = Shape(
    "AnthropicErrorDetail",
    {"type": enum("invalid_request_error", *anthropic.ERROR_TYPES.values()), "message": str},
)
OPENAI_ERROR = Shape("OpenAiError", {"error": _ERROR})
ANTHROPIC_ERROR = Shape("AnthropicError", {"type": enum("error"), "error": _ANTHROPIC_ERROR})


def _head(kind: str) -> JsonObject:
    return {"id": str, "object": enum(kind), "created": int, "model": str}


# OpenAI's chat and completions

_REASONING_TOKENS = Shape("OutputTokensDetails", {"reasoning_tokens": int})
_USAGE = Shape(
    "Usage",
    {
        "prompt_tokens": int,
        "completion_tokens": int,
        "total_tokens": int,
        "prompt_tokens_details": Shape("PromptTokensDetails", {"cached_tokens": int}),
        "completion_tokens_details": _REASONING_TOKENS,
    },
)
_TOKEN = {"token": str, "logprob": float, "bytes": list[int]}
_LOGPROBS = array(
    Shape("TokenLogprob", _TOKEN | {"top_logprobs": array(Shape("TopLogprob", _TOKEN))})
)
_PROMPT_LOGPROB = Shape("PromptLogprob", {"logprob": float, "rank": int, "decoded_token": str})
_OF_PROMPT = {
    "prompt_token_ids?": list[int] | None,
    "prompt_logprobs?": nullable(array(nullable(mapping(_PROMPT_LOGPROB)))),
}
_CHOICE = {
    "index": int,
    "finish_reason": nullable(enum(*get_args(FinishReason))),
    "stop_reason?": str | int | None,
    "token_ids?": list[int] | None,
}
_WHOLE = {
    "usage": _USAGE,
    "service_tier": str | None,
    "system_fingerprint": str | None,
    "kv_transfer_params": JsonObject | None,
}
_CHAT_CHOICE = _CHOICE | {"logprobs": nullable(Shape("ChatLogprobs", {"content": _LOGPROBS}))}
_REASONING = {"reasoning?": str, "reasoning_content?": str}
_CALL = Shape(
    "ToolCall",
    {
        "id": str,
        "type": enum("function"),
        "function": Shape("FunctionCall", {"name": str, "arguments": str}),
    },
)
_CALL_DELTA = Shape(
    "ToolCallDelta",
    {
        "index": int,
        "id?": str,
        "type?": enum("function"),
        "function": Shape("FunctionCallDelta", {"name?": str, "arguments": str}),
    },
)
_MESSAGE = Shape(
    "AssistantMessage",
    {"role": enum("assistant"), "content": str | None, "tool_calls?": array(_CALL)}
    | _REASONING
    | dict.fromkeys(("refusal", "annotations", "audio", "function_call"), NoneType),
)
_DELTA = Shape(
    "AssistantDelta",
    {"role?": enum("assistant"), "content?": str, "tool_calls?": array(_CALL_DELTA)} | _REASONING,
)
_TEXT_LOGPROBS = Shape(
    "CompletionLogprobs",
    {
        "tokens": list[str],
        "token_logprobs": list[float | None],
        "top_logprobs": list[dict[str, float] | None],
        "text_offset": list[int],
    },
)
_TEXT_CHOICE = Shape(
    "CompletionChoice", _CHOICE | _OF_PROMPT | {"text": str, "logprobs": nullable(_TEXT_LOGPROBS)}
)
_TEXTS = _head("text_completion") | {"choices": array(_TEXT_CHOICE)}

CHAT = Shape(
    "ChatCompletion",
    _head("chat.completion")
    | {"choices": array(Shape("ChatChoice", _CHAT_CHOICE | {"message": _MESSAGE}))}
    | (_WHOLE | _OF_PROMPT),
)
CHAT_EVENT = either(
    Shape(
        "ChatCompletionChunk",
        _head("chat.completion.chunk")
        | {"choices": array(Shape("ChatChunkChoice", _CHAT_CHOICE | {"delta": _DELTA}))}
        | {"usage?": nullable(_USAGE), **_OF_PROMPT},
    ),
    OPENAI_ERROR,
)
COMPLETION = Shape("Completion", _TEXTS | _WHOLE)
COMPLETION_EVENT = either(
    Shape("CompletionChunk", _TEXTS | {"usage?": nullable(_USAGE)}), OPENAI_ERROR
)

# OpenAI's Responses

_OUTPUT_TEXT = Shape(
    "OutputText",
    {"type": enum("output_text"), "text": str, "annotations": list[Any], "logprobs": _LOGPROBS},
)
_REASONING_TEXT = Shape("ReasoningText", {"type": enum("reasoning_text"), "text": str})


def _item(name: str, kind: str, fields: JsonObject) -> Shape:
    status = enum("in_progress", "completed", "incomplete")
    return Shape(name, {"id": str, "type": enum(kind), "status": status} | fields)


_CALLEE = {"call_id": str, "name": str, "namespace?": str}
_ITEM = either(
    _item("OutputMessage", "message", {"role": enum("assistant"), "content": array(_OUTPUT_TEXT)}),
    _item(
        "OutputReasoning", "reasoning", {"summary": list[Any], "content": array(_REASONING_TEXT)}
    ),
    _item("OutputFunctionCall", "function_call", _CALLEE | {"arguments": str}),
    _item("OutputCustomCall", "custom_tool_call", _CALLEE | {"input": str}),
    _item(
        "OutputToolSearch",
        "tool_search_call",
        {"call_id": str, "execution": enum("client"), "arguments": Any},
    ),
)
_RESPONSE_USAGE = Shape(
    "ResponseUsage",
    {
        "input_tokens": int,
        "input_tokens_details": Shape(
            "InputTokensDetails", {"cached_tokens": int, "cache_write_tokens": int}
        ),
        "output_tokens": int,
        "output_tokens_details": _REASONING_TOKENS,
        "total_tokens": int,
    },
)
_STATUSES = "in_progress", "completed", "incomplete", "failed"

RESPONSE = Shape(
    "ModelResponse",
    {
        "id": str,
        "object": enum("response"),
        "created_at": int,
        "status": enum(*_STATUSES),
        "model": str,
        "output": array(_ITEM),
        "usage": nullable(_RESPONSE_USAGE),
        "error": nullable(Shape("ResponseError", {"code": str, "message": str})),
        "incomplete_details": nullable(
            Shape("IncompleteDetails", {"reason": enum("max_output_tokens")})
        ),
        "store": bool,
        # The request's own:
        "instructions": str | None,
        "max_output_tokens": int | None,
        "metadata": JsonObject,
        "parallel_tool_calls": bool,
        "previous_response_id": str | None,
        "temperature": float | None,
        "text": Shape("ResponseText", {"format": JsonObject}),
        "tool_choice": str | JsonObject,
        "tools": list[JsonObject],
        "top_logprobs": int,
        "top_p": float | None,
    },
)


def _event(name: str, kinds: list[str], fields: JsonObject) -> Shape:
    kind = enum(*(f"response.{kind}" for kind in kinds))
    return Shape(f"Response{name}Event", {"type": kind, "sequence_number": int} | fields)


_OF_ITEM = {"item_id": str, "output_index": int}
_OF_PART = _OF_ITEM | {"content_index": int}

RESPONSE_EVENT = either(
    _event("Status", ["created", *_STATUSES], {"response": RESPONSE}),
    _event("Item", ["output_item.added", "output_item.done"], {"output_index": int, "item": _ITEM}),
    _event(
        "Part",
        ["content_part.added", "content_part.done"],
        _OF_PART | {"part": either(_OUTPUT_TEXT, _REASONING_TEXT)},
    ),
    _event("TextDelta", ["output_text.delta"], _OF_PART | {"delta": str, "logprobs": _LOGPROBS}),
    _event("TextDone", ["output_text.done"], _OF_PART | {"text": str, "logprobs": _LOGPROBS}),
    _event("ReasoningDelta", ["reasoning_text.delta"], _OF_PART | {"delta": str}),
    _event("ReasoningDone", ["reasoning_text.done"], _OF_PART | {"text": str}),
    _event(
        "CallDelta",
        ["function_call_arguments.delta", "custom_tool_call_input.delta"],
        _OF_ITEM | {"delta": str},
    ),
    _event(
        "FunctionDone", ["function_call_arguments.done"], _OF_ITEM | {"name": str, "arguments": str}
    ),
    _event("CustomDone", ["custom_tool_call_input.done"], _OF_ITEM | {"input": str}),
    Shape(
        "ResponseErrorEvent",
        {"type": enum("error"), "sequence_number": int, "error": _ERROR} | _ERROR_FIELDS,
    ),
)
DELETED = Shape("DeletedResponse", {"id": str, "object": enum("response.deleted"), "deleted": bool})
INPUT_TOKENS = Shape("InputTokens", {"object": enum("response.input_tokens"), "input_tokens": int})

# Anthropic's


def _typed(name: str, kind: str, /, **fields: Any) -> Shape:
    return Shape(name, {"type": enum(kind), **fields})


_BLOCK = either(
    _typed("TextBlock", "text", text=str),
    _typed("ThinkingBlock", "thinking", thinking=str, signature=str),
    _typed("ToolUseBlock", "tool_use", id=str, name=str, input=JsonObject),
)
_BLOCK_DELTA = either(
    _typed("TextDelta", "text_delta", text=str),
    _typed("ThinkingDelta", "thinking_delta", thinking=str),
    _typed("InputJsonDelta", "input_json_delta", partial_json=str),
)
_STOP_REASONS = *anthropic.STOP_REASONS.values(), "stop_sequence", "model_context_window_exceeded"
_ENDING = {"stop_reason": nullable(enum(*_STOP_REASONS)), "stop_sequence": str | None}
_MESSAGE_USAGE = Shape(
    "MessageUsage",
    {
        "input_tokens": int,
        "cache_read_input_tokens": int,
        "cache_creation_input_tokens": int,
        "output_tokens": int,
    },
)

MESSAGE = _typed(
    "AnthropicMessage",
    "message",
    id=str,
    role=enum("assistant"),
    model=str,
    content=array(_BLOCK),
    usage=_MESSAGE_USAGE,
    **_ENDING,
)
MESSAGE_EVENT = either(
    _typed("MessageStartEvent", "message_start", message=MESSAGE),
    _typed("BlockStartEvent", "content_block_start", index=int, content_block=_BLOCK),
    _typed("BlockDeltaEvent", "content_block_delta", index=int, delta=_BLOCK_DELTA),
    _typed("BlockStopEvent", "content_block_stop", index=int),
    _typed(
        "MessageDeltaEvent",
        "message_delta",
        delta=Shape("MessageEnding", _ENDING),
        usage=_MESSAGE_USAGE,
    ),
    _typed("MessageStopEvent", "message_stop"),
    _typed("PingEvent", "ping"),
    ANTHROPIC_ERROR,
)
TOKEN_COUNT = Shape("TokenCount", {"input_tokens": int})

# Embeddings and scores

_POOLED = _head("list") | {
    "usage": Shape("PromptUsage", {"prompt_tokens": int, "total_tokens": int})
}
_EMBEDDING = Shape(
    "Embedding", {"object": enum("embedding"), "index": int, "embedding": list[float] | str}
)
_RANKED = Shape(
    "RerankResult",
    {"index": int, "relevance_score": float, "document?": Shape("RankedDocument", {"text": str})},
)
_SCORE = Shape("Score", {"index": int, "object": enum("score"), "score": float})
_LABEL = Shape(
    "Classification", {"index": int, "label": str, "probs": list[float], "num_classes": int}
)

EMBEDDINGS = Shape("EmbeddingList", _POOLED | {"data": array(_EMBEDDING)})
RANKING = Shape("Ranking", _POOLED | {"results": array(_RANKED)})
SCORES = Shape("ScoreList", _POOLED | {"data": array(_SCORE)})
CLASSIFICATIONS = Shape("ClassificationList", _POOLED | {"data": array(_LABEL)})

# Tokens, models and the server

TOKENS = Shape(
    "Tokens",
    {"count": int, "max_model_len": int, "tokens": list[int], "token_strs": list[str] | None},
)
TEXT = Shape("Detokenized", {"prompt": str})
TOKENIZER_INFO = Shape(
    "TokenizerInfo",
    {
        "tokenizer_class": str,
        "chat_template?": str | dict[str, str],
        "model_max_length": float,  # transformers' value for no limit is past 64 bits
        "added_tokens_decoder": dict[str, JsonObject],
        **{f"{name}_token": str | None for name in ("bos", "eos", "unk", "pad")},
        **{f"{name}_token": str | None for name in ("sep", "cls", "mask")},
        "add_bos_token?": bool,
        "add_eos_token?": bool,
        "add_prefix_space?": bool,
        "clean_up_tokenization_spaces?": bool,
        "padding_side?": str,
        "truncation_side?": str,
    },
)
MODEL = Shape(
    "Model",
    {
        "id": str,
        "object": enum("model"),
        "created": int,
        "owned_by": str,
        "max_model_len": int,
        "parent": str | None,
        "tasks": array(enum(*get_args(Task))),
        # For Anthropic's clients:
        "type": enum("model"),
        "display_name": str,
        "created_at": {"type": "string", "format": "date-time"},
        "lifecycle": str,
        "max_input_tokens": int,
        "max_tokens": int,
    },
)
MODELS = Shape(
    "ModelList",
    {
        "object": enum("list"),
        "data": array(MODEL),
        "has_more": bool,
        "first_id": str,
        "last_id": str,
    },
)
HEALTH = Shape("Health", {"status": enum("ok")})
VERSION = Shape("Version", {"version": str})
