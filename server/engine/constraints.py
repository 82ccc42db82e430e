"""Compiles grammars with llguidance, and turns one into a sequence's token masks."""

import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from tokenizers import Tokenizer

from triolet.model.step import TokenMask
from triolet.server.engine.errors import GRAMMAR_FAILED, RequestError
from triolet.server.engine.grammar import write_grammar
from triolet.server.engine.template import PLAIN, Layout

MAX_GRAMMAR_CHARACTERS = 2**20
CACHED_GRAMMARS = 32


class Matcher:
    """One sequence's place in a grammar."""

    def __init__(self, compiled: LLMatcher, vocab_size: int) -> None:
        self._matcher = compiled.deep_copy()
        self._words = -(-vocab_size // 32)

    def masks(self, drafts: Sequence[int]) -> Sequence[TokenMask | None]:
        masks = [self._mask()]
        taken = 0
        for draft in drafts:
            # What follows a forbidden draft is never used, since no draw can agree with it.
            if self._matcher.is_stopped() or not int(masks[-1][draft // 32]) >> draft % 32 & 1:
                break
            self.advance(draft)
            taken += 1
            masks.append(self._mask())
        if taken:
            self._matcher.rollback(taken)
        return masks + masks[-1:] * (len(drafts) - taken)

    def advance(self, token: int) -> None:
        self._matcher.consume_token(token)
        self._check()

    def _mask(self) -> TokenMask:
        bits = self._matcher.compute_bitmask()
        self._check()
        return np.frombuffer(bits, np.int32, self._words)

    def _check(self) -> None:
        # A matcher that has failed allows only EOS, which would look like success.
        if self._matcher.is_error():
            raise RuntimeError(GRAMMAR_FAILED + _brief(self._matcher.get_error()))


class GrammarCompiler:
    """Every method may take long, and runs off the event loop."""

    def __init__(
        self, tokenizer: Tokenizer | None, end_tokens: frozenset[int], vocab_size: int
    ) -> None:
        self._tokenizer = tokenizer
        self._end_tokens = sorted(token for token in end_tokens if token < vocab_size)
        self._vocab_size = vocab_size
        self._index: LLTokenizer | None = None
        self._indexing = threading.Lock()
        self._compiled = functools.lru_cache(CACHED_GRAMMARS)(self._compile)

    def compile(self, structure: Mapping[str, Any] | None, layout: Layout) -> Callable[[], Matcher]:
        both = structure is not None and layout.calls is not None
        param = "tools" if structure is None else "structured_outputs"
        try:
            compiled = self._compiled(write_grammar(structure, layout, self._token_of))
        except Exception as error:  # the converter of GBNF raises what it likes
            if both:  # blame the answer only if it fails alone
                self.compile(structure, PLAIN)
                param = "tools"
            cause = f"{param} cannot be enforced: {_brief(str(error))}"
            raise RequestError(cause, param, "invalid_grammar") from None
        return functools.partial(Matcher, compiled, self._vocab_size)

    def _compile(self, source: str) -> LLMatcher:
        if len(source) > MAX_GRAMMAR_CHARACTERS:
            raise ValueError(f"the grammar has more than {MAX_GRAMMAR_CHARACTERS} characters")
        # The library's own limits on fuel and size are what bounds this call, and each mask.
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._indexed(), source, log_level=0, limits=limits)
        matcher.compute_bitmask()  # a grammar that allows nothing shows it only now
        if matcher.is_error():
            raise ValueError(matcher.get_error())
        return matcher

    def _indexed(self) -> LLTokenizer:
        with self._indexing:
            if self._index is None:
                if self._tokenizer is None or not self._end_tokens:
                    raise ValueError("this model has no tokenizer, or no end token")
                size = max(self._vocab_size, self._tokenizer.get_vocab_size())
                self._index = LLTokenizer(self._tokenizer.to_str(), size, self._end_tokens)
            return self._index

    def _token_of(self, marker: str) -> int | None:
        index = self._indexed()
        assert self._tokenizer is not None
        token: int | None = self._tokenizer.token_to_id(marker)
        return token if token is not None and index.is_special_token(token) else None


def _brief(message: str) -> str:
    if message.startswith("NoExtensionBias"):
        return "no text can satisfy it"
    return " ".join(message.split())[:400]
