"""What /tokenizer_info says: the tokenizer's settings, under tokenizer_config.json's names."""

from typing import Any

from triolet.server.api.encoding import RawJson, encode_once

# Named one by one, since the others include paths on the server and whole vocabularies.
_SETTINGS = (
    "add_bos_token",
    "add_eos_token",
    "add_prefix_space",
    "chat_template",
    "clean_up_tokenization_spaces",
    "padding_side",
    "truncation_side",
)
_TOKENS = (
    "bos_token",
    "eos_token",
    "unk_token",
    "pad_token",
    "sep_token",
    "cls_token",
    "mask_token",
)
_FLAGS = ("content", "lstrip", "normalized", "rstrip", "single_word", "special")


def tokenizer_info(tokenizer: Any) -> RawJson:
    info = {"tokenizer_class": type(tokenizer).__name__}
    info |= {
        name: value for name in _SETTINGS if (value := getattr(tokenizer, name, None)) is not None
    }
    tokens = {name: tokenizer.special_tokens_map.get(name) for name in _TOKENS}
    added = {
        str(token): {flag: getattr(entry, flag) for flag in _FLAGS}
        for token, entry in tokenizer.added_tokens_decoder.items()
    }
    sizes = {"model_max_length": int(tokenizer.model_max_length)}
    return encode_once(info | tokens | sizes | {"added_tokens_decoder": added})
