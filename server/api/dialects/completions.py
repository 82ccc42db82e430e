"""OpenAI's /v1/completions."""

import codecs
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any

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
from triolet.server.common.output import Chunk
from triolet.server.engine.request import Inputs
from triolet.server.text.prompts import Prompt, TextPrompt

MAX_PROMPTS = 2048

DEFAULT_MAX_TOKENS = 16  # OpenAI's


@attrs.frozen(kw_only=True)
class CompletionBody(SharedFields):
    prompt: str | list[Any]
    max_tokens: int | None = None
    echo: bool = False
    logprobs: int | None = None
    add_special_tokens: bool = True


class _Offsets:
    """Where each token of one choice starts in its text, in characters."""

    def __init__(self) -> None:
        self.length = 0
        self.decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode

    def advance(self, piece: bytes) -> int:
        start = self.length
        self.length += len(self.decode(piece))
        return start


class Completions(OpenAiDialect):
    """Continue a text, a list of token ids, or several of either."""

    body_type = CompletionBody
    refused = REFUSED | {
        "suffix": Refused("put the model's own infill tokens in the prompt"),
        "prompt_embeds": Refused("send text or token ids"),
    }
    id_prefix = "cmpl-"
    whole_object = chunk_object = "text_completion"
    null_in_choice = NULL_PROMPT_FIELDS | {"token_ids": None}

    def read(self, body: JsonObject) -> Inputs:
        fields = read(CompletionBody, body)
        prompts = _prompts(fields.prompt, fields.add_special_tokens)
        self._echoed: list[str | None] | None = None
        if fields.echo:
            self._echoed = [
                prompt.text if isinstance(prompt, TextPrompt) else None for prompt in prompts
            ]
            self.echoed_bytes = sum([len(text or "") for text in self._echoed])
        self._top = fields.logprobs
        self._offsets: dict[int, _Offsets] = {}
        scored = [fields.prompt_logprobs, fields.logprobs if fields.echo else None]
        default = self.core.overrides.max_tokens or DEFAULT_MAX_TOKENS
        return self._inputs(
            fields,
            prompts,
            max_tokens=default if fields.max_tokens is None else fields.max_tokens,
            logprobs=fields.logprobs,
            prompt_logprobs=max((count for count in scored if count is not None), default=None),
        )

    def _plain_choice(self, index: int, text: str) -> str:
        return f'{{"index":{index},"text":{to_json(text)},"logprobs":null,"finish_reason":null}}'

    def _choice(self, index: int, chunk: Chunk, *, first: bool, whole: bool) -> JsonObject:
        echo = self._echo(index) if first else ""
        logprobs = None if self._top is None else self._logprobs(index, chunk, first, echo)
        choice = {"index": index, "text": echo + chunk.text, "logprobs": logprobs}
        choice |= self._shared_fields(chunk)
        return choice | self._prompt_fields(index, chunk) if first else choice

    def _echo(self, index: int) -> str:
        if self._echoed is None:
            return ""
        prompt = index // self.request.n
        if (text := self._echoed[prompt]) is not None and prompt not in self.request.truncated:
            return text
        return self.core.encoder.decode(self.request.jobs[index].prompt)

    def _logprobs(self, index: int, chunk: Chunk, first: bool, echo: str) -> JsonObject:
        prompt = self.request.jobs[index].prompt if first and self._echoed is not None else ()

        def entries() -> Iterator[Logprob | None]:
            # Nothing predicts the first token.
            return (
                chain([None], chunk.prompt_logprobs, chunk.logprobs)
                if prompt
                else iter(chunk.logprobs)
            )

        return {
            "tokens": Items(map(self._token_name, chain(prompt, chunk.token_ids))),
            "token_logprobs": Items(entry and entry.logprob for entry in entries()),
            "top_logprobs": Items(entry and self._by_text(entry) for entry in entries()),
            "text_offset": Items(self._starts(index, prompt, echo, chunk.token_ids)),
        }

    def _starts(
        self, index: int, prompt: Sequence[int], echo: str, tokens: Sequence[int]
    ) -> Iterator[int]:
        vocabulary = self.core.encoder.vocabulary
        offsets = self._offsets.setdefault(index, _Offsets())
        if prompt:
            # What the tokenizer put in front, such as BOS or a space, is not in the text.
            whole = b"".join(map(vocabulary.piece, prompt))
            added = max(0, len(_Offsets().decode(whole)) - len(echo))
            yield from (max(0, offsets.advance(vocabulary.piece(t)) - added) for t in prompt)
            offsets.length = len(echo)
        skips = self.request.sampling.skip_special_tokens
        for token in tokens:
            hidden = skips and token in vocabulary.special
            yield offsets.advance(b"" if hidden else vocabulary.piece(token))

    def _by_text(self, entry: Logprob) -> dict[str, float]:
        top: dict[str, float] = {}
        for each in (*entry.top[: self._top], entry):
            # Best first, so that a token which decodes alike cannot replace a likelier one.
            top.setdefault(self._token_name(each.token_id), each.logprob)
        return top


def _prompts(given: str | list[Any], add_special_tokens: bool) -> Sequence[Prompt]:
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    prompts = given if several else [given]
    if len(prompts) > MAX_PROMPTS:
        raise invalid("prompt", f"may hold at most {MAX_PROMPTS} prompts")
    for prompt in prompts:
        # The engine would take a list of objects for chat messages.
        if not isinstance(prompt, str | list) or (prompt and isinstance(prompt[0], dict)):
            raise invalid("prompt", "must be text, token ids, or a list of either")
    return [TextPrompt(p, add_special_tokens) if isinstance(p, str) else p for p in prompts]
