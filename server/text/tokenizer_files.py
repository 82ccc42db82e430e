"""Reads a model's tokenizer and chat template."""

import logging
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tokenizers import Tokenizer

from triolet.model.checkpoint.json_files import read_json
from triolet.model.errors import LoadError, one_line
from triolet.server.text.control_tokens import encode
from triolet.server.text.vocabulary import Vocabulary

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

logger = logging.getLogger("triolet.engine")

_SAMPLES = ("Hello, big world!", "if x:\n    y = [1, 23]\n", "naïve 世界 🙂")


def load_tokenizer(
    folder: Path, chat_template: str | None, decodes: bool = True
) -> "PreTrainedTokenizerFast":
    """One that never `decodes` a reply may lose case, accents and spaces, as BERT's does."""
    try:
        tokenizer = _load_checked(folder, decodes)
    except Exception as error:
        raise LoadError(f"cannot read the tokenizer in {folder}: {one_line(error)}") from error
    if not tokenizer.chat_template and (path := folder / "chat_template.json").exists():
        tokenizer.chat_template = read_json(path).get("chat_template")  # a processor's
    return with_template(tokenizer, chat_template)


def with_template(tokenizer: Any, chat_template: str | None) -> "PreTrainedTokenizerFast":
    """`chat_template`, if given, takes the place of its own."""
    from jinja2 import TemplateSyntaxError

    if chat_template is not None:
        tokenizer.chat_template = _read_template(chat_template)
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except Exception as error:  # anything else may be its opinion of this one message
            if isinstance(error, TemplateSyntaxError):
                cause = f"--chat-template is not valid Jinja: line {error.lineno}: {error.message}"
                raise LoadError(cause) from error
    return tokenizer  # type: ignore[no-any-return]


def _load_checked(folder: Path, decodes: bool) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    tokenizer = _load(AutoTokenizer, folder, mistral_format=False)
    if not decodes:
        return tokenizer
    if (garbled := _garbled(tokenizer)) and (folder / "tokenizer.json").exists():
        # The class that a checkpoint names builds its own pipeline, and some name the wrong one:
        # DeepSeek's Llama distills have a byte-level vocabulary, and name SentencePiece's.
        as_saved = _load(PreTrainedTokenizerFast, folder)
        if len(fewer := _garbled(as_saved)) < len(garbled):
            named = type(tokenizer).__name__
            logger.info("%s garbles this vocabulary, so tokenizer.json is used as it is.", named)
            tokenizer, garbled = as_saved, fewer
    if garbled:
        logger.warning(
            "The tokenizer turns %r into %r, so prompts and replies may be garbled.", *garbled[0]
        )
    return tokenizer


def _load(kind: Any, folder: Path, **options: bool) -> Any:
    load = partial(kind.from_pretrained, folder, trust_remote_code=False, **options)
    tokenizer = load(fix_mistral_regex=False)
    # transformers would give Mistral's pattern to any large vocabulary in a model of that shape.
    if _is_tekken(tokenizer.backend_tokenizer):
        tokenizer = load(fix_mistral_regex=True)
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _is_tekken(backend: Tokenizer) -> bool:
    """Mistral's large vocabulary, whose older files split words by the wrong pattern."""
    has_its_tokens = (
        backend.token_to_id("[INST]") == 3 or backend.token_to_id("<SPECIAL_999>") == 999
    )
    return has_its_tokens and backend.get_vocab_size() > 100_000


def _garbled(tokenizer: Any) -> list[tuple[str, str]]:
    """The samples that do not come back from their tokens as a reply would, and what does."""
    backend = tokenizer.backend_tokenizer
    piece = Vocabulary(backend).piece
    garbled = []
    for text in _SAMPLES:
        try:
            back = b"".join(map(piece, encode(backend, text))).decode(errors="replace")
        except Exception:  # tokenizers raises just this for a character that it has no token for
            back = ""
        if back.removeprefix(" ") != text:  # SentencePiece puts a space in front
            garbled.append((text, back))
    return garbled


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LoadError(f"--chat-template is neither Jinja nor a readable file: {error}") from error
