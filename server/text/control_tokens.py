"""Keeps a control token that is spelled in a message from acting as one."""

import re
import secrets
from collections.abc import Callable, Collection, Mapping
from itertools import groupby, takewhile
from typing import Any

from tokenizers import AddedToken, Tokenizer

from triolet.server.common.errors import RequestError
from triolet.server.common.threads import check_cancelled

_SLICE = 2**16  # characters that one search may read: it holds the GIL


def encode(tokenizer: Tokenizer, text: str, add_special_tokens: bool = False) -> list[int]:
    # Only the batch calls release the GIL.
    (encoding,) = tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
    ids: list[int] = encoding.ids
    return ids


class ControlTokens:
    """Tokenizes a rendered chat so that only the template's own control tokens act as such.

    A spelling travels through the template as a placeholder, so any that comes out is its own.

    Those are then given secret names, and the text goes in one piece to a twin of the tokenizer
    that knows the control tokens by these names alone. Whitespace and word boundaries are thus
    treated as they always are, and to the twin the plain spellings are ordinary characters.
    """

    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        added = tokenizer.get_added_tokens_decoder()
        controls = {
            token: entry
            for token, entry in added.items()
            if entry.special or (entry.content in template and not entry.content.isspace())
        }
        self._tokenizer = tokenizer
        self._ids = {entry.content: token for token, entry in controls.items()}
        self._spellings = {str(token): spelling for spelling, token in self._ids.items()}
        self._spelled = re.compile(_any_of(self._ids) if self._ids else "(?!)")
        self._longest = max(map(len, self._ids), default=0)
        # Letters and digits pass any filter of a template, and any normalizer, unchanged.
        self._mark, self._secret = (f"x{secrets.token_hex(16)}x" for _ in range(2))
        self._placeholder = re.compile(f"{self._mark}([0-9]+)x")
        # A normalizer can turn other characters into a spelling. <unk> is what it gives up on.
        unknown = getattr(tokenizer.model, "unk_token", None) or "<unk>"
        self._guarded = frozenset(self._ids.values()) - {self._ids.get(unknown)}

        self._twin = Tokenizer(tokenizer.model)  # shared, not copied
        self._twin.normalizer = tokenizer.normalizer
        self._twin.pre_tokenizer = tokenizer.pre_tokenizer
        names = {t: self._name(t) if t in controls else entry.content for t, entry in added.items()}
        self._twin.add_tokens([_renamed(added[token], name) for token, name in names.items()])
        self._from_twin = {self._twin.token_to_id(name): token for token, name in names.items()}

    def _name(self, token: int) -> str:
        return f"{self._secret}{token}x"

    def hide(self, value: Any) -> Any:
        """The value with placeholders in all of its strings."""
        if isinstance(value, str):
            return self._replace(value, lambda token: f"{self._mark}{token}x")[0]
        if isinstance(value, Mapping):
            return {self.hide(key): self.hide(item) for key, item in value.items()}
        return list(map(self.hide, value)) if isinstance(value, list | tuple) else value

    def _replace(self, text: str, name: Callable[[int], str]) -> tuple[str, int]:
        """The text with each spelling replaced, and how many there were."""
        pieces, copied = [], 0
        for start in range(0, len(text), _SLICE):
            check_cancelled()
            end = start + _SLICE
            for found in self._spelled.finditer(text, max(start, copied), end + self._longest):
                if found.start() < end:  # a later one may be cut short here
                    pieces += [text[copied : found.start()], name(self._ids[found[0]])]
                    copied = found.end()
        return "".join([*pieces, text[copied:]]), len(pieces) // 2

    def reveal(self, text: str) -> str:
        return self._placeholder.sub(lambda found: self._spellings.get(found[1], found[0]), text)

    def encode(self, rendered: str) -> list[int]:
        named, written = self._replace(rendered, self._name)
        if self._mark not in rendered:
            tokens = encode(self._tokenizer, rendered)
            if sum(map(self._guarded.__contains__, tokens)) <= written:
                return tokens
        tokens = encode(self._twin, self.reveal(named))
        if any(token in self._guarded and token not in self._from_twin for token in set(tokens)):
            cause = "A message spells a control token, and this tokenizer cannot keep it as text."
            raise RequestError(cause, "messages")
        return [self._from_twin.get(token, token) for token in tokens]


def _any_of(words: Collection[str]) -> str:
    """A pattern for the longest of them. It is a trie, so more words cost a search no more."""
    pairs = zip(min(words), max(words), strict=False)
    shared = "".join(first for first, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
    rests = sorted(word[len(shared) :] for word in words if word != shared)
    branches = [_any_of(list(group)) for _, group in groupby(rests, lambda rest: rest[0])]
    optional = "?" if shared in words else ""
    return re.escape(shared) + (f"(?:{'|'.join(branches)}){optional}" if branches else "")


def _renamed(entry: AddedToken, name: str) -> AddedToken:
    # A secret name is a word, so it must not ask for a boundary that the spelling made itself.
    return AddedToken(
        name,
        single_word=entry.single_word and name == entry.content,
        lstrip=entry.lstrip,
        rstrip=entry.rstrip,
        normalized=entry.normalized,
    )
