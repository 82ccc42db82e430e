"""A vocabulary as llguidance's `TokenizerWrapper` takes it.

Given a tokenizer's JSON instead, llguidance takes every added token in angle brackets for a special
one, which no text can match. Gemma's `<b>` is such a token.
"""

from itertools import pairwise
from os.path import commonprefix

from tokenizers import Tokenizer

from triolet.server.text.vocabulary import Vocabulary

_LEAD = "\x02"  # takes the space that some tokenizers put first, and merges with nothing
_LOOKBACK = 4  # forced tokens that llguidance will give back, for a longer one that they begin


class GrammarTokens:
    """Each token stands for the bytes that it adds to a reply."""

    bos_token_id = None

    def __init__(self, tokenizer: Tokenizer, size: int, end_tokens: list[int]) -> None:
        vocabulary, added = Vocabulary(tokenizer), tokenizer.get_added_tokens_decoder()
        special = vocabulary.special | (added.keys() & end_tokens)
        self.eos_token_id = end_tokens[0]
        self.special_token_ids = sorted(special)
        self.tokens = [vocabulary.piece(token) for token in range(size)]
        self.ordinary_added = {e.content: t for t, e in added.items() if t not in special}
        self._ids = {piece: t for t, piece in enumerate(self.tokens) if piece and t not in special}
        self._longest = max(map(len, self._ids))
        self._special = special
        self._tokenizer = tokenizer
        tokenizer.encode_special_tokens = True  # text that spells one is still text
        tokenizer.no_padding()
        tokenizer.no_truncation()

    def __call__(self, text: bytes) -> list[int]:
        """Where a grammar leaves only one text, these are the only tokens allowed for it."""
        for lead in ("", _LEAD):
            whole = lead + text.decode(errors="replace")
            tokens = self._tokenizer.encode(whole, add_special_tokens=False).ids
            start, length = len(tokens), 0
            while start and length < len(text):
                start -= 1
                length += len(self.tokens[tokens[start]])
            rest: list[int] = tokens[start:]
            if b"".join([self.tokens[t] for t in rest]) == text and self._special.isdisjoint(rest):
                return rest
        return self._greedy(text)  # the tokenizer would change it, as by normalizing

    def may_force(self, lark: str) -> bool:
        """Not if the grammar has added tokens that begin alike, as DeepSeek's call markers do.

        llguidance would force the start that they share in pieces, and so rule out both.
        """
        named = sorted(name.encode() for name in self.ordinary_added if name in lark)
        starts = map(commonprefix, pairwise(named))
        return all(len(self(start)) <= _LOOKBACK for start in starts if start)

    def _greedy(self, text: bytes) -> list[int]:
        tokens, start = [], 0
        while start < len(text):
            ends = range(min(len(text), start + self._longest), start, -1)
            if (end := next((e for e in ends if text[start:e] in self._ids), None)) is None:
                break
            tokens.append(self._ids[text[start:end]])
            start = end
        return tokens
