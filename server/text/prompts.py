"""Turns a prompt into token ids. Its work grows with the input, so it runs off the event loop."""

import re
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import attrs

from triolet.server.common.errors import RequestError, invalid
from triolet.server.common.sampling import check_unicode, is_integer
from triolet.server.common.threads import check_cancelled
from triolet.server.text.chat import Chat, Message
from triolet.server.text.control_tokens import encode
from triolet.server.text.images.placing import ChatImages, ImageFormat, Tiled
from triolet.server.text.template import PLAIN, ChatTemplate, ReplyFormat
from triolet.server.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

    from triolet.model.networks.vision.tiling import Tiler

PIECE = 2**16  # characters
MOST_VALUES = 2**19  # in the messages, or the tools, unless the context could hold more
SPARE_CHARACTERS = 2**21  # and as many tokens, of a prompt that is only counted or will be cut

_SIZES = re.compile(r"length is (\d+) tokens\. However, the prompt has (more than )?(\d+) tokens")


@attrs.frozen
class TextPrompt:
    text: str
    add_special_tokens: bool = True


Prompt = str | Sequence[int] | Sequence[Message] | Chat | TextPrompt


@attrs.frozen
class TokenizedPrompt:
    tokens: tuple[int, ...]
    param: str  # the field to blame for it
    reply_format: ReplyFormat = PLAIN
    is_cut: bool = False
    images: tuple[Tiled, ...] = ()


@attrs.frozen
class Truncation:
    keep: int  # tokens
    side: str  # where the others are dropped: left or right

    def cut(self, prompt: TokenizedPrompt) -> TokenizedPrompt:
        if len(prompt.tokens) <= self.keep:
            return prompt
        if prompt.images:
            raise invalid("truncate_prompt_tokens", "cannot cut a prompt that has images")
        kept = slice(-self.keep, None) if self.side == "left" else slice(self.keep)
        return attrs.evolve(prompt, tokens=prompt.tokens[kept], is_cut=True)


def too_long(max_model_len: int, size: str, param: str) -> RequestError:
    # Clients match on this opening and on the code.
    return RequestError(
        f"This model's maximum context length is {max_model_len} tokens. However, the prompt has "
        f"{size} tokens, which leaves no room for a reply.",
        param,
        "context_length_exceeded",
    )


def sizes_in(message: str) -> tuple[int, bool, int] | None:
    """Of a `too_long`: the prompt's tokens, whether it may have more, and the context's."""
    if (found := _SIZES.search(message)) is None:
        return None
    return int(found[3]) + bool(found[2]), bool(found[2]), int(found[1])


class PromptEncoder:
    """The model's tokenizer and chat template, behind checks on a prompt's size."""

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerFast | None",
        tool_call_parser: str = "auto",
        reasoning_parser: str = "auto",
        chats: bool = True,
    ) -> None:
        self.tokenizer = tokenizer
        self.backend = None if tokenizer is None else tokenizer.backend_tokenizer
        self.vocabulary = Vocabulary(self.backend)
        self._longest_token = 0 if tokenizer is None else max(map(len, tokenizer.get_vocab()))
        self.images: ImageFormat | None = None
        self.template_defaults: Mapping[str, Any] = {}
        self._template = None
        if chats and tokenizer is not None and tokenizer.chat_template:
            self._template = ChatTemplate(tokenizer, tool_call_parser, reasoning_parser)

    def accept_images(self, tiler: "Tiler", hosts: Collection[str]) -> None:
        """Unless the tokenizer cannot spell them."""
        if self._template is None:
            return
        spell, arch = self.need_backend("messages").id_to_token, tiler.arch
        if all(map(spell, (arch.image_token, *arch.frame_tokens))):
            self.images = self._template.fit(ImageFormat(tiler, spell, hosts))

    def set_template_defaults(self, kwargs: Mapping[str, Any]) -> None:
        """Raises `RequestError` if they would fail every chat."""
        if kwargs and self._template is None:
            raise RequestError("It has no chat template.", "chat_template_kwargs")
        if kwargs and self._template is not None:
            self._template.check_arguments(kwargs)
        self.template_defaults = kwargs

    def log_formats(self) -> None:
        if self._template is not None:
            self._template.format.log()

    def encode(
        self,
        prompt: Prompt,
        vocab_size: int,
        max_model_len: int,
        truncation: Truncation | None = None,
    ) -> TokenizedPrompt:
        """At least one id and at most `max_model_len`, all inside the vocabulary."""
        if truncation is None:
            encoded = self.tokenize(prompt, max_model_len)
        else:
            encoded = truncation.cut(self.tokenize(prompt, max_model_len, SPARE_CHARACTERS))
        if (
            not encoded.tokens
            or prompt == ""
            or (isinstance(prompt, TextPrompt) and not prompt.text)
        ):
            raise invalid(encoded.param, "must not be empty")
        if len(encoded.tokens) > max_model_len:
            raise too_long(max_model_len, str(len(encoded.tokens)), encoded.param)
        check_ids(encoded.tokens, vocab_size, encoded.param)
        return encoded

    def tokenize(
        self, prompt: Prompt, max_model_len: int, spare_characters: int = 0
    ) -> TokenizedPrompt:
        """A tokenizer call cannot be interrupted, so text that could not fit never reaches one."""
        most = max(max_model_len * self._longest_token, spare_characters)
        # A count by pieces is off by a few tokens at each cut, far less than this margin.
        most_tokens = max(2 * max_model_len + 1024, spare_characters)

        def check_length(characters: int, param: str = "messages") -> None:
            if characters > most:
                fewest = max(max_model_len, (characters - 1) // max(self._longest_token, 1))
                raise too_long(max_model_len, f"more than {fewest}", param)

        def checked(text: str, param: str) -> str:
            check_length(len(text), param)
            check_unicode(text, param)
            if len(text) > PIECE and self._exceeds(text, most_tokens):
                raise too_long(max_model_len, f"more than {most_tokens - 1024}", param)
            return text

        if isinstance(prompt, str):
            prompt = TextPrompt(prompt)
        elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
            prompt = Chat(prompt)  # type: ignore[arg-type]
        if isinstance(prompt, TextPrompt):
            backend = self.need_backend("prompt")
            tokens = encode(backend, checked(prompt.text, "prompt"), prompt.add_special_tokens)
            return TokenizedPrompt(tuple(tokens), "prompt")
        if isinstance(prompt, Chat):
            template = self._need_template()
            if not isinstance(prompt.messages, list | tuple) or not prompt.messages:
                raise invalid("messages", "must be a list that is not empty")
            if len(prompt.messages) > max(max_model_len, spare_characters // 32):
                raise too_long(max_model_len, f"more than {max_model_len}", "messages")
            images = None if self.images is None else ChatImages(self.images)
            most_values = max(MOST_VALUES, 8 * max_model_len)
            text, reply_format = template.render(
                prompt, most_values, check_length, images, self.template_defaults
            )
            if images and (count := images.count_tokens()) > most_tokens:
                raise too_long(max_model_len, f"more than {count}", "messages")
            # Half a character, as in a tool's result that was cut, must not end a conversation.
            text = text.encode(errors="replace").decode()
            checked(template.control_tokens.reveal(text), "messages")
            # The template alone adds special tokens: no second BOS.
            tokens = template.control_tokens.encode(images.expand(text) if images else text)
            placed = tuple(images.placed if images else ())
            return TokenizedPrompt(tuple(tokens), "messages", reply_format, images=placed)
        if isinstance(prompt, Sequence) and not isinstance(prompt, bytes):
            return TokenizedPrompt(tuple(prompt), "prompt")  # type: ignore[arg-type]
        raise invalid("prompt", "must be text, token ids or chat messages")

    def _exceeds(self, text: str, tokens: int) -> bool:
        """Counts a piece at a time, which needs little memory and stops early."""
        if len(text.encode()) <= tokens:
            return False
        count = 0
        for start in range(0, len(text), PIECE):
            check_cancelled()
            count += len(encode(self.need_backend("prompt"), text[start : start + PIECE]))
            if count > tokens:
                return True
        return False

    def decode(self, tokens: Sequence[int]) -> str:
        """A whole text, special tokens included."""
        if self.backend is None:
            return ""
        return str(self.backend.decode_batch([list(tokens)], skip_special_tokens=False)[0])

    @property
    def end_tokens(self) -> frozenset[int]:
        """Those that end a call, which a checkpoint may not list."""
        return frozenset() if self._template is None else self._template.format.end_tokens

    def need_backend(self, param: str) -> Any:
        if self.backend is None:
            raise RequestError("This model has no tokenizer; send token ids.", param)
        return self.backend

    def _need_template(self) -> ChatTemplate:
        self.need_backend("messages")
        if self._template is None:
            raise RequestError(
                "This model has no chat template. Send a plain prompt to /v1/completions, or "
                "start the server with --chat-template.",
                "messages",
            )
        return self._template


def check_ids(tokens: Sequence[Any], vocab_size: int, param: str) -> None:
    if set(map(type, tokens)) == {int} and min(tokens) >= 0 and max(tokens) < vocab_size:
        return  # the usual case, with no Python for each token
    for index, token in enumerate(tokens):
        if not is_integer(token, 0, vocab_size - 1):
            cause = f"Token {index} of {param} is not an id from 0 to {vocab_size - 1}."
            raise RequestError(cause, param)
