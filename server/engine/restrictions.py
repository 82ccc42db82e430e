"""Turns `allowed_token_ids` and `bad_words` into what the sampler reads. Runs off the loop."""

import attrs

from triolet.model.runtime.interface import (
    MAX_BAD_WORD_TOKENS,
    SamplerSettings,
    allowed_tokens,
    bad_words,
)
from triolet.server.common.errors import invalid
from triolet.server.common.sampling import Sampling, shown
from triolet.server.common.threads import check_cancelled
from triolet.server.text.control_tokens import encode
from triolet.server.text.prompts import PromptEncoder


def restrict(
    settings: SamplerSettings,
    sampling: Sampling,
    stop_ids: frozenset[int],
    encoder: PromptEncoder,
    vocab_size: int,
) -> SamplerSettings:
    words = {tokens for word in sampling.bad_words for tokens in _spellings(word, encoder)}
    words = {tokens for tokens in words if max(tokens) < vocab_size}  # no other can be written
    never_first = {tokens[0] for tokens in words if len(tokens) == 1}
    never_first |= stop_ids if sampling.min_tokens else set()
    if (allowed := sampling.allowed_token_ids) and never_first.issuperset(allowed):
        raise invalid("allowed_token_ids", "has only tokens that bad_words or min_tokens forbids")
    return attrs.evolve(
        settings, allowed=allowed_tokens(allowed, vocab_size), bad_words=bad_words(words)
    )


def _spellings(word: str, encoder: PromptEncoder) -> list[tuple[int, ...]]:
    """Its tokens at the start of a text, and after a space."""
    check_cancelled()
    backend, bare = encoder.need_backend("bad_words"), word.lstrip()
    found = [tuple(encode(backend, text)) for text in ((bare, f" {bare}") if bare else (word,))]
    if max(map(len, found)) > MAX_BAD_WORD_TOKENS:
        problem = f"has {shown(word)}, which is more than {MAX_BAD_WORD_TOKENS} tokens"
        raise invalid("bad_words", problem)
    return list(filter(None, found))
