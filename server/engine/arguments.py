"""Checks what a Python caller passes to `Engine`, and says what to write in place of a mistake."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from typing import Any

import attrs
import numpy as np

from triolet.server.common.errors import invalid
from triolet.server.common.sampling import Sampling, shown
from triolet.server.common.schema_classes import as_schema
from triolet.server.text.chat import Chat
from triolet.server.text.prompts import Prompt, TextPrompt

_DEFAULT = Sampling()
_A_PROMPT = str, list, tuple, Chat


def one_prompt(prompt: Prompt, for_several: str = "call complete_many(prompts)") -> Prompt:
    given: object = prompt
    if isinstance(given, Mapping):
        raise invalid("prompt", "is a mapping. For a chat, write a list of messages: [message]")
    if isinstance(given, list | tuple) and given and isinstance(given[0], _A_PROMPT):
        chat = 'For a chat, write [{"role": "user", "content": "..."}]'
        raise invalid("prompt", f"is a list of prompts. For several, {for_several}. {chat}")
    if isinstance(prompt, Chat) and isinstance(prompt.tools, list | tuple):
        return attrs.evolve(prompt, tools=[_with_schema(tool) for tool in prompt.tools])
    return prompt


def _with_schema(tool: Any) -> Any:
    function = tool.get("function") if isinstance(tool, Mapping) else None
    if not isinstance(function, Mapping) or "parameters" not in function:
        return tool
    return {**tool, "function": {**function, "parameters": as_schema(function["parameters"])}}


def many_prompts(prompts: Iterable[Prompt]) -> list[Prompt]:
    if isinstance(prompts, Iterable) and not isinstance(prompts, str | bytes | Mapping):
        listed = list(prompts)
        if not listed or not isinstance(listed[0], Mapping | int):  # a message, or a token id
            return listed
    raise invalid("prompts", "must be a list of prompts. For one, write [prompt]")


def one_sampling(sampling: object) -> Sampling:
    if isinstance(sampling, Sampling):
        return sampling
    if not sampling:
        return _DEFAULT
    fields = sampling if isinstance(sampling, Mapping) else {"max_tokens": 100}
    words = ", ".join(f"{name!s:.40}={shown(value)}" for name, value in islice(fields.items(), 8))
    kind = type(sampling).__name__
    raise invalid("sampling", f"must be a Sampling, not {kind}. Write triolet.Sampling({words})")


def each_sampling(sampling: object, prompts: int) -> list[Sampling]:
    if isinstance(sampling, str) or not isinstance(sampling, Sequence):
        return [one_sampling(sampling)] * prompts
    if len(sampling) != prompts:
        problem = f"has {len(sampling)} entries for {prompts} prompts. Give one, or one for each"
        raise invalid("sampling", problem)
    return list(map(one_sampling, sampling))


def without_special_tokens(prompt: Prompt) -> Prompt:
    if not isinstance(prompt, str):
        raise invalid("add_special_tokens", "applies only to text: a chat's template adds its own")
    return TextPrompt(prompt, add_special_tokens=False)


def listed_ids(token_ids: Any) -> list[Any]:
    """An array, a tensor or a list of numpy's integers gives Python's own."""
    ids = token_ids.tolist() if hasattr(token_ids, "tolist") else token_ids
    if isinstance(ids, str | bytes) or not isinstance(ids, Iterable):
        raise invalid("token_ids", f"must be a list of token ids, not {shown(ids)}")
    return [int(each) if isinstance(each, np.integer) else each for each in ids]
