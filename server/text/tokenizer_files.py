"""Reads a model's tokenizer and chat template."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from triolet.model.errors import LoadError, one_line

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast


def load_tokenizer(folder: Path, chat_template: str | None) -> "PreTrainedTokenizerFast":
    from jinja2 import TemplateSyntaxError
    from transformers import AutoTokenizer

    try:
        tokenizer: Any = AutoTokenizer.from_pretrained(
            folder, trust_remote_code=False, mistral_format=False
        )
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    except Exception as error:
        raise LoadError(f"cannot read the tokenizer in {folder}: {one_line(error)}") from error
    if chat_template is not None:
        tokenizer.chat_template = _read_template(chat_template)
        try:
            tokenizer.apply_chat_template([{"role": "user", "content": ""}], tokenize=False)
        except Exception as error:  # anything else may be its opinion of this one message
            if isinstance(error, TemplateSyntaxError):
                cause = f"--chat-template is not valid Jinja: line {error.lineno}: {error.message}"
                raise LoadError(cause) from error
    return tokenizer  # type: ignore[no-any-return]


def _read_template(given: str) -> str:
    if "{{" in given or "{%" in given:
        return given
    try:
        return Path(given).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeError) as error:
        raise LoadError(f"--chat-template is neither Jinja nor a readable file: {error}") from error
