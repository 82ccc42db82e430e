"""The bodies, for /openapi.json. Their fields, types and defaults come from the request classes.

This adds what those leave to their readers: ranges, choices, and what is inside lists and objects.
It must allow whatever the readers take from a client.
"""

from typing import Any

import attrs

from triolet.model.runtime.interface import MAX_LOGPROBS
from triolet.server.api.dialects import (
    anthropic,
    anthropic_input,
    anthropic_tools,
    chat,
    completions,
    embeddings,
    openai,
    responses,
    responses_input,
    responses_request,
    responses_tools,
    scores,
    text_fields,
    tokenize,
)
from triolet.server.api.dialects.fields import JsonObject
from triolet.server.api.dialects.sampling_fields import SamplingFields
from triolet.server.api.shapes import (
    Also,
    array,
    either,
    enum,
    integer,
    mapping,
    other_than,
    request,
    string,
)
from triolet.server.common import sampling
from triolet.server.engine.request import MAX_CHOICES
from triolet.server.text.chat import IMAGE_PARTS, ROLES
from triolet.server.text.tools import MAX_NAME, MAX_TOOLS


def _as_in_sampling(name: str) -> Also:
    field = attrs.fields_dict(sampling.Sampling)[name]
    default = {} if field.default is None else {"default": field.default}
    return Also(dict(field.metadata.get("bounds", {})) | default)


_TOKEN = integer(0)
_LOGPROBS = integer(0, MAX_LOGPROBS)
_SIDE = enum("left", "right")
_EMPTY = {"type": "object", "maxProperties": 0}
_STOP = string(maxLength=sampling.MAX_STOP_LENGTH)
_STOPS = array(_STOP, maxItems=sampling.MAX_STOP_STRINGS)
_MODEL = {"model": Also({"description": "One of /v1/models. Default: the first that is able."})}
_SAMPLING = {name: _as_in_sampling(name) for name in attrs.fields_dict(SamplingFields)} | {
    "stop": either(_STOP, _STOPS),
    "stop_token_ids": array(_TOKEN, maxItems=sampling.MAX_STOP_TOKEN_IDS),
    "allowed_token_ids": array(_TOKEN, maxItems=sampling.MAX_ALLOWED_TOKEN_IDS),
    "bad_words": array(
        string(minLength=1, maxLength=sampling.MAX_BAD_WORD_LENGTH),
        maxItems=sampling.MAX_BAD_WORDS,
    ),
    "truncation_side": Also(_as_in_sampling("truncation_side").keywords | _SIDE),
    "cache_salt": string(maxLength=sampling.MAX_SALT_LENGTH),
}
_FORMAT = either(
    request(
        "OutputFormat", {"type": enum("text", "json_object", "json_schema")}, openai.OutputFormat
    ),
    _EMPTY,
)

# OpenAI's chat and completions

_STRUCTURED_OUTPUTS = request(
    "StructuredOutputs",
    {
        "json?": JsonObject | str,
        "json_object?": bool,
        "regex?": str,
        "choice?": array(str, minItems=1),
        "grammar?": str,
        "strict?": bool,
    },
)
_SHARED = (_MODEL | _SAMPLING) | {
    "n": integer(1, MAX_CHOICES),
    "logit_bias": mapping(
        {"type": "number", "minimum": -100, "maximum": 100}, propertyNames={"pattern": "^[0-9]+$"}
    ),
    "prompt_logprobs": _LOGPROBS,
    "response_format": _FORMAT,
    "structured_outputs": _STRUCTURED_OUTPUTS,
}
_IMAGE_URL = either(str, request("ImageUrl", {"url": str}))
_CHAT_PART = either(
    str,
    request("ChatTextPart", {"type": enum("text"), "text": str}),
    request("ChatRefusalPart", {"type": enum("refusal"), "refusal": str}),
    request("ChatImagePart", {"type": enum(*IMAGE_PARTS), "image_url?": _IMAGE_URL}),
    request("ChatOtherPart", {"type?": other_than("text", "refusal", *IMAGE_PARTS)}),
)
_CHAT_CALL = request(
    "ChatCallParam",
    {
        "id?": str,
        "type?": str,
        "function": request("ChatFunctionParam", {"name": str, "arguments?": JsonObject | str}),
    },
)
_CHAT_MESSAGES = array(
    request(
        "ChatMessage",
        {
            "role": enum(*ROLES),
            "content?": either(str, array(_CHAT_PART)),
            "name?": str,
            "refusal?": str,
            "reasoning?": str,
            "reasoning_content?": str,
            "tool_calls?": array(_CHAT_CALL),
            "tool_call_id?": str,
        },
    ),
    minItems=1,
)
_FUNCTION = {"description?": str, "parameters?": JsonObject, "strict?": bool}
_TOOL_NAME = string(minLength=1, maxLength=MAX_NAME)
_CHAT_TOOL = request(
    "ChatTool",
    {
        "type?": enum("function"),
        "function": request("ChatFunction", {"name": _TOOL_NAME} | _FUNCTION),
    },
)
_NAMED = request("FunctionName", {"name": str})
_MODE = enum("auto", "required")
_ALLOWED = request(
    "ChatAllowedTools",
    {"mode": _MODE, "tools": array(request("ChatAllowedTool", {"type?": str, "function": _NAMED}))},
)
_CHOICE_WORD = enum("auto", "none", "required")
_TEMPLATE = {
    "messages": _CHAT_MESSAGES,
    "tools": array(_CHAT_TOOL, maxItems=MAX_TOOLS),
    "tool_choice": either(
        _CHOICE_WORD,
        request("ChatNamedChoice", {"type": enum("function"), "function": _NAMED}),
        request("ChatAllowedChoice", {"type": enum("allowed_tools"), "allowed_tools": _ALLOWED}),
    ),
}
_CHAT_LIMITS = {
    "max_tokens": integer(0),
    "max_completion_tokens": integer(0),
    "top_logprobs": _LOGPROBS,
}
_IDS = array(_TOKEN, minItems=1)

CHAT = request("ChatRequest", _SHARED | _TEMPLATE | _CHAT_LIMITS, chat.ChatBody)
COMPLETION = request(
    "CompletionRequest",
    _SHARED
    | {
        "prompt": either(
            str, _IDS, array(either(str, _IDS), minItems=1, maxItems=completions.MAX_PROMPTS)
        ),
        "max_tokens": integer(0),
        "logprobs": _LOGPROBS,
    },
    completions.CompletionBody,
)
TOKENIZE = request(
    "TokenizeRequest",
    _MODEL | _TEMPLATE,
    tokenize.TokenizeBody,
    description="Give either prompt or messages.",
)
DETOKENIZE = request(
    "DetokenizeRequest", _MODEL | {"tokens": array(_TOKEN)}, tokenize.DetokenizeBody
)

# OpenAI's Responses

_SEARCH = responses_tools.SEARCH
_CUSTOM_FORMAT = request(
    "CustomToolFormat", {"type": enum("text", "grammar")}, responses_tools.CustomFormat
)
_SINGLE_TOOLS = (
    request("FunctionTool", {"type": enum("function"), **_FUNCTION}, responses_tools.Definition),
    request(
        "CustomTool",
        {"type": enum("custom"), "format": _CUSTOM_FORMAT},
        responses_tools.Definition,
        responses_tools.CustomTool,
    ),
    request("SearchTool", {"type": enum(_SEARCH), **_FUNCTION}, responses_tools.Definition),
    request(
        "HostedTool",
        {"type": other_than("function", "custom", _SEARCH, "namespace")},
        responses_tools.Definition,
    ),
)
_NAMESPACE = request(
    "ToolNamespace",
    {"type": enum("namespace"), "tools": array(either(*_SINGLE_TOOLS))},
    responses_tools.Definition,
)
_TOOLS = array(either(*_SINGLE_TOOLS, _NAMESPACE))
_PARTS = array(
    either(
        request(
            "InputTextPart", {"type": enum(*responses_input.TEXT_PARTS)}, responses_input.TextPart
        ),
        request("InputImagePart", {"type": enum("input_image"), "image_url?": _IMAGE_URL}),
        request("InputOtherPart", {"type": other_than("input_image", *responses_input.TEXT_PARTS)}),
    )
)
_CALLS = "function_call", "custom_tool_call"
_OUTPUTS = "function_call_output", "custom_tool_call_output"
_SEARCHES = "tool_search_call", "tool_search_output", "additional_tools"
_NEEDS_INPUT = "Give input, previous_response_id or both."
_ITEM = either(
    request(
        "InputMessage",
        {
            "type?": enum("message", ""),
            "role": enum(*responses_input.ROLES),
            "content": either(str, _PARTS),
        },
        responses_input.Message,
    ),
    request("InputReference", {"type?": enum("item_reference")}, responses_input.Reference),
    request(
        "InputReasoning",
        {"type": enum("reasoning"), "content": _PARTS, "summary": _PARTS},
        responses_input.Thought,
    ),
    request("InputCall", {"type": enum(*_CALLS)}, responses_input.Call),
    request(
        "InputCallOutput",
        {"type": enum(*_OUTPUTS), "output": either(str, _PARTS)},
        responses_input.CallOutput,
    ),
    request(
        "InputToolSearch",
        {"type": enum(*_SEARCHES), "tools": _TOOLS, "arguments?": Any},
        responses_input.Search,
    ),
    request(
        "InputOtherItem",
        {
            "type": other_than(
                "", "message", "item_reference", "reasoning", *_CALLS, *_OUTPUTS, *_SEARCHES
            )
        },
    ),
)
_NAMED_TOOL = {"name?": str, "namespace?": str}
_PROMPT = _MODEL | {
    "input": either(str, array(_ITEM)),
    "tools": _TOOLS,
    "tool_choice": either(
        _CHOICE_WORD,
        request("NamedToolChoice", {"type": enum("function", "custom", _SEARCH), **_NAMED_TOOL}),
        request(
            "AllowedToolsChoice",
            {
                "type": enum("allowed_tools"),
                "mode": _MODE,
                "tools": array(request("AllowedTool", {"type?": str} | _NAMED_TOOL)),
            },
        ),
    ),
}

INPUT_TOKENS = request(
    "InputTokensRequest", _PROMPT, responses_request.PromptFields, description=_NEEDS_INPUT
)
RESPONSES = request(
    "ResponsesRequest",
    (_PROMPT | _SAMPLING)
    | {
        "max_output_tokens": integer(0),
        "top_logprobs": either(_LOGPROBS, {"type": "boolean", "enum": [False]}),
        "text": request("TextConfig", {"format": _FORMAT}, responses.TextConfig),
    },
    responses.ResponsesBody,
    description=_NEEDS_INPUT,
)

# Anthropic's

_TEXT_BLOCK = request("TextBlockParam", {"type": enum("text")}, anthropic_input.TextBlock)
_SOURCE = request("ImageSource", {"type?": str, "media_type?": str, "data?": str, "url?": str})
_IMAGE_BLOCK = request("ImageBlockParam", {"type": enum("image"), "source?": either(_SOURCE, str)})
_OTHER_BLOCK = request(
    "OtherBlockParam",
    {"type": other_than("text", "image", "thinking", "tool_use", "tool_result")},
    description="A document, a search result or news of a tool. Others leave a placeholder.",
)
_CONTENT = either(str, array(either(_TEXT_BLOCK, _IMAGE_BLOCK, _OTHER_BLOCK)))
_BLOCK = either(
    _TEXT_BLOCK,
    _IMAGE_BLOCK,
    request("ThinkingBlockParam", {"type": enum("thinking")}, anthropic_input.ThinkingBlock),
    request("ToolUseBlockParam", {"type": enum("tool_use")}, anthropic_input.ToolUseBlock),
    request(
        "ToolResultBlockParam",
        {"type": enum("tool_result"), "content": _CONTENT},
        anthropic_input.ToolResultBlock,
    ),
    _OTHER_BLOCK,
)
_ANTHROPIC_MESSAGE = request(
    "AnthropicMessageParam",
    {"role": enum(*anthropic_input.ROLES), "content": either(str, array(_BLOCK))},
    anthropic_input.Message,
)
_ANTHROPIC_TOOL = either(
    request("AnthropicTool", {"type?": enum("custom")}, anthropic_tools.ClientTool),
    request("AnthropicSearchTool", {"type": string(pattern="^tool_search_tool_")}),
)
_COUNTED = _MODEL | {
    "messages": array(_ANTHROPIC_MESSAGE, minItems=1),
    "system": _CONTENT,
    "tools": array(_ANTHROPIC_TOOL, maxItems=anthropic_tools.MAX_KNOWN_TOOLS),
    "tool_choice": request(
        "AnthropicToolChoice", {"type": enum(*anthropic.CHOICES, "tool")}, anthropic.ToolChoice
    ),
}

COUNT_TOKENS = request("CountTokensRequest", _COUNTED, anthropic.CountBody)
MESSAGES = request(
    "MessagesRequest",
    (_COUNTED | _SAMPLING)
    | {
        "max_tokens": integer(0),
        "stop_sequences": _STOPS,
        "output_format": _FORMAT,
        "output_config": request("OutputConfig", {"format": _FORMAT}, anthropic.OutputConfig),
    },
    anthropic.MessagesBody,
)

# Embeddings and scores

_ANY_CASE = "|".join(
    "".join(f"[{letter}{letter.upper()}]" for letter in word)
    for word in ("none", *text_fields.SIDES)
)
_TEXT_FIELDS = _MODEL | {
    "truncate": either(bool, string(pattern=f"^({_ANY_CASE})$", examples=["NONE", "START", "END"])),
    "truncate_prompt_tokens": integer(-1),
    "truncation_side": _SIDE,
}
_INPUT = {"input": either(str, _IDS, array(either(str, _IDS), minItems=1))}
_INSTRUCTION = {"instruction": string(maxLength=scores.MAX_INSTRUCTION)}
_TEXTS = either(str, array(str, minItems=1))

EMBEDDINGS = request(
    "EmbeddingsRequest",
    (_TEXT_FIELDS | _INPUT)
    | {"encoding_format": enum(*embeddings.ENCODINGS), "dimensions": integer(1)},
    embeddings.EmbeddingsBody,
)
RERANK = request(
    "RerankRequest",
    (_TEXT_FIELDS | _INSTRUCTION)
    | {
        "documents": array(either(str, request("Document", {"text": str})), minItems=1),
        "top_n": integer(0),
        "top_k": integer(0),
        "max_tokens_per_doc": integer(1),
    },
    scores.RerankBody,
)
SCORE = request(
    "ScoreRequest",
    _TEXT_FIELDS
    | _INSTRUCTION
    | dict.fromkeys(("text_1", "text_2", "queries", "documents"), _TEXTS),
    scores.ScoreBody,
    description="Give queries and documents, or else text_1 and text_2.",
)
CLASSIFY = request("ClassifyRequest", _TEXT_FIELDS | _INPUT, scores.ClassifyBody)
