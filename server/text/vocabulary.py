"""The bytes that each token stands for."""

import json
import re

from tokenizers import Tokenizer

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


def _byte_of_character() -> dict[str, int]:
    """Byte-level BPE spells a visible Latin-1 byte as itself, and the others from U+0100 up."""
    visible = {*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)}
    hidden = [byte for byte in range(256) if byte not in visible]
    return {chr(byte): byte for byte in visible} | {
        chr(0x100 + index): byte for index, byte in enumerate(hidden)
    }


_BYTE_OF = _byte_of_character()


class Vocabulary:
    """Decodes token by token, as in the middle of a text: no space is added or stripped."""

    def __init__(self, tokenizer: Tokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[int, bytes] = {}
        self.special: frozenset[int] = frozenset()
        self.special_ids: dict[str, int] = {}
        if tokenizer is None:
            return
        self._added = tokenizer.get_added_tokens_decoder()
        self.special_ids = {e.content: token for token, e in self._added.items() if e.special}
        self.special = frozenset(self.special_ids.values())
        decoder = json.loads(tokenizer.decoder.__getstate__()) if tokenizer.decoder else {}
        self._stages = {stage.get("type") for stage in decoder.get("decoders", [decoder])}

    def piece(self, token: int) -> bytes:
        """May be part of a character. Empty for an id that the tokenizer does not know."""
        if (piece := self._pieces.get(token)) is None:
            piece = self._pieces[token] = self._decode(token)
        return piece

    def _decode(self, token: int) -> bytes:
        if self._tokenizer is None or (name := self._tokenizer.id_to_token(token)) is None:
            return b""
        if "ByteFallback" in self._stages and (byte := _BYTE_TOKEN.fullmatch(name)):
            return bytes.fromhex(byte[1])
        if "ByteLevel" in self._stages:
            spelled = token not in self._added and all(char in _BYTE_OF for char in name)
            return bytes(_BYTE_OF[char] for char in name) if spelled else name.encode()
        # Other decoders treat a text's first token specially, so give this one a predecessor.
        decoder = self._tokenizer.decoder
        text: str = decoder.decode(["a", name])[1:] if decoder else f" {name}"
        return text.encode()
