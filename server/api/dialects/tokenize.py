"""/tokenize and /detokenize, as vLLM has them."""

import attrs

from triolet.server.api.dialects.base import Query
from triolet.server.api.dialects.chat import TEMPLATE_REFUSED, TemplateFields, chat_of
from triolet.server.api.dialects.fields import JsonObject, read
from triolet.server.api.encoding import Items
from triolet.server.common.errors import invalid
from triolet.server.engine.core import EngineCore
from triolet.server.text.prompts import SPARE_CHARACTERS, Prompt, TextPrompt, check_ids

MAX_TEXT_BYTES = 2**23


@attrs.frozen(kw_only=True)
class TokenizeBody(TemplateFields):
    model: str | None = None
    prompt: str | None = None
    messages: list[JsonObject] | None = None
    add_special_tokens: bool = True
    return_token_strs: bool = False


@attrs.frozen(kw_only=True)
class DetokenizeBody:
    model: str | None = None
    tokens: list[int]


def count(core: EngineCore, prompt: Prompt) -> tuple[int, ...]:
    """The ids of a prompt that may be longer than the context: callers ask in order to find out."""
    return core.encoder.tokenize(prompt, core.capacity.max_model_len, SPARE_CHARACTERS).tokens


class Tokenize(Query):
    """The token ids of a text, or of messages as the model would get them."""

    body_type = TokenizeBody
    refused = TEMPLATE_REFUSED

    def answer(self, body: JsonObject) -> JsonObject:
        fields = read(TokenizeBody, body)
        if fields.messages is not None and fields.prompt is None:
            tokens = count(self.core, chat_of(fields.messages, fields))
        elif fields.prompt is not None and fields.messages is None:
            tokens = count(self.core, TextPrompt(fields.prompt, fields.add_special_tokens))
        else:
            raise invalid("prompt", "or messages is required, but not both")
        backend = self.core.encoder.need_backend("prompt")
        return {
            "count": len(tokens),
            "max_model_len": self.core.capacity.max_model_len,
            "tokens": Items(tokens),
            "token_strs": Items(map(backend.id_to_token, tokens))
            if fields.return_token_strs
            else None,
        }


class Detokenize(Query):
    """The text of token ids, special tokens included."""

    body_type = DetokenizeBody

    def answer(self, body: JsonObject) -> JsonObject:
        tokens = read(DetokenizeBody, body).tokens
        self.core.encoder.need_backend("tokens")
        check_ids(tokens, self.core.capacity.vocab_size, "tokens")
        if sum(len(self.core.encoder.vocabulary.piece(token)) for token in tokens) > MAX_TEXT_BYTES:
            raise invalid("tokens", f"stand for more than {MAX_TEXT_BYTES} bytes of text")
        return {"prompt": self.core.encoder.decode(tokens)}
