"""Turns a prompt into token ids. Its work grows with the input, so it runs off the event loop."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from triolet.model.errors import LoadError
from triolet.server.engine.errors import RequestError
from triolet.server.engine.sampling import check_unicode, is_integer
from triolet.server.engine.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

Message = Mapping[str, Any]
ROLES = ("system", "developer", "user", "assistant", "tool")


@attrs.frozen
class Chat:
    """Messages, and how the template should treat them."""

    messages: Sequence[Message]
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    template_kwargs: Mapping[str, Any] = attrs.field(factory=dict)


Prompt = str | Sequence[int] | Sequence[Message] | Chat


def too_long(max_model_len: int, size: str, param: str) -> RequestError:
    # Clients match on this opening and on the code.
    return RequestError(
        f"This model's maximum context length is {max_model_len} tokens. However, the prompt has "
        f"{size} tokens, which leaves no room for a reply.",
        param,
        "context_length_exceeded",
    )


def load_tokenizer(folder: Path, chat_template: str | None) -> "PreTrainedTokenizerFast":
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:
        cause = " ".join(str(error).split())
        raise LoadError(f"cannot read the tokenizer in {folder}: {cause}") from error
    if chat_template is not None:
        tokenizer.chat_template = _read_template(chat_template)
    return tokenizer  # type: ignore[no-any-return]


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LoadError(f"--chat-template is neither Jinja nor a readable file: {error}") from error


class PromptEncoder:
    def __init__(self, tokenizer: "PreTrainedTokenizerFast | None") -> None:
        self._tokenizer = tokenizer
        self.vocabulary = Vocabulary(None if tokenizer is None else tokenizer.backend_tokenizer)
        self._longest_token = 0 if tokenizer is None else max(map(len, tokenizer.get_vocab()))

    def encode(self, prompt: Prompt, vocab_size: int, max_model_len: int) -> tuple[int, ...]:
        """At least one id and at most `max_model_len`, all inside the vocabulary."""
        if isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            prompt = Chat(prompt)  # type: ignore[arg-type]
        param = "messages" if isinstance(prompt, Chat) else "prompt"
        tokens: Sequence[Any]
        if isinstance(prompt, Chat):
            # The template alone adds special tokens: no second BOS.
            tokens = self._tokenize(self._render(prompt), param, max_model_len, add_special=False)
        elif isinstance(prompt, str):
            tokens = prompt and self._tokenize(prompt, param, max_model_len, add_special=True)
        elif isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
            tokens = prompt
        else:
            raise RequestError("prompt must be text, token ids or chat messages.", param)
        if not tokens:
            raise RequestError(f"{param} must not be empty.", param)
        if len(tokens) > max_model_len:
            raise too_long(max_model_len, str(len(tokens)), param)
        for index, token in enumerate(tokens):
            if not is_integer(token, 0, vocab_size - 1):
                cause = f"Token {index} of {param} is not an id from 0 to {vocab_size - 1}."
                raise RequestError(cause, param)
        return tuple(tokens)

    def _need_tokenizer(self, param: str) -> "PreTrainedTokenizerFast":
        if self._tokenizer is None:
            raise RequestError("This model has no tokenizer; send token ids.", param)
        return self._tokenizer

    def _tokenize(self, text: str, param: str, max_model_len: int, add_special: bool) -> list[int]:
        tokenizer = self._need_tokenizer(param).backend_tokenizer
        # A tokenizer call cannot be interrupted, so text that cannot fit never reaches one.
        if len(text) > max_model_len * self._longest_token:
            raise too_long(max_model_len, f"more than {max_model_len}", param)
        check_unicode(text, param)
        # Only the batch calls release the GIL.
        (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special)
        return list(encoding.ids)

    def _render(self, chat: Chat) -> str:
        tokenizer = self._need_tokenizer("messages")
        if not tokenizer.chat_template:
            raise RequestError(
                "This model has no chat template. Send a plain prompt to /v1/completions, or "
                "start the server with --chat-template.",
                "messages",
            )
        if not chat.messages:
            raise RequestError("messages must not be empty.", "messages")
        messages = [_normalise(message, index) for index, message in enumerate(chat.messages)]
        try:
            text = tokenizer.apply_chat_template(
                messages,
                tokenize=False,
                add_generation_prompt=chat.add_generation_prompt,
                continue_final_message=chat.continue_final_message,
                **chat.template_kwargs,
            )
        except Exception as error:  # a template may raise anything at messages it dislikes
            cause = f"The chat template refused the messages: {error}"
            raise RequestError(cause, "messages") from error
        return str(text)


def _normalise(message: object, index: int) -> dict[str, Any]:
    param = f"messages[{index}]"
    if not isinstance(message, Mapping):
        raise RequestError(f"{param} must be an object.", param)
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise RequestError(f"{param}.role must be one of {', '.join(ROLES)}.", f"{param}.role")
    if isinstance(content, list | tuple):
        content = "\n".join(_text_of(part, f"{param}.content") for part in content)
    elif content is None and role == "assistant":
        content = ""
    elif not isinstance(content, str):
        raise RequestError(f"{param}.content must be text or text parts.", f"{param}.content")
    given = {name: value for name, value in message.items() if value is not None}
    return given | {"role": "system" if role == "developer" else role, "content": content}


def _text_of(part: object, param: str) -> str:
    if isinstance(part, Mapping) and part.get("type") == "text":
        if isinstance(text := part.get("text"), str):
            return text
        raise RequestError(f"A text part in {param} has no text.", param)
    raise RequestError(
        f"{param} may hold only text parts: this server reads no other media.", param
    )
