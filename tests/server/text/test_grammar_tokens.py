"""Added tokens in a grammar, and the syntax of a client's own."""

import json

import pytest
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers

from tests.support.tokenizer import byte_tokenizer
from triolet.server.text.grammar.parts import answer_part
from triolet.server.text.grammar.tokens import GrammarTokens
from triolet.server.text.grammar.worker import _converted

END = "<|im_end|>"
ALIKE = ["<calls_begin>", "<calls_end>"]


def byte_level():
    return Tokenizer.from_str(byte_tokenizer().backend_tokenizer.to_str())


def sentencepiece():
    names = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"yes"]
    tokenizer = Tokenizer(models.BPE({n: i for i, n in enumerate(names)}, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.add_special_tokens([END])
    return tokenizer


@pytest.fixture(params=[byte_level, sentencepiece])
def said(request):
    """The tokens of a reply, from a model that takes the longest allowed start of `text`."""
    tokenizer = request.param()
    tokenizer.add_tokens(
        [AddedToken(each, normalized=False) for each in ("<b>", "</b>", "<é>", *ALIKE)]
    )
    end = tokenizer.token_to_id(END)
    tokens = GrammarTokens(tokenizer, tokenizer.get_vocab_size() + 3, [end])
    index = LLTokenizer(TokenizerWrapper(tokens), eos_token=[end])

    def said(structure, text):
        part = _converted(answer_part(structure), tokens)
        matcher = LLMatcher(index, json.dumps({"grammars": [part]}), log_level=0)
        rest, pieces = text.encode(), []
        while rest:
            bias = matcher.compute_logit_bias()
            assert not matcher.is_error(), matcher.get_error()
            fitting = [t for t, p in enumerate(tokens.tokens) if bias[t] and rest.startswith(p)]
            token = max(fitting, key=lambda t: len(tokens.tokens[t]))
            assert token != end
            assert matcher.consume_token(token)
            pieces.append(tokens.tokens[token])
            rest = rest.removeprefix(pieces[-1])
        assert matcher.is_accepting()
        return pieces

    return said


@pytest.mark.parametrize("structure", [{"choice": ["<b>yes</b>"]}, {"regex": "<b>.+</b>"}])
def test_an_ordinary_added_token_is_text_and_stays_one_token(said, structure):
    assert said(structure, "<b>yes</b>") == [b"<b>", b"y", b"e", b"s", b"</b>"]


@pytest.mark.parametrize("marker", ALIKE)
def test_so_do_added_tokens_that_begin_alike(said, marker):
    assert said({"choice": ALIKE}, marker) == [marker.encode()]
    either = f'root ::= "{ALIKE[0]}" | "{ALIKE[1]}"'
    assert said({"grammar": either}, marker) == [marker.encode()]


@pytest.mark.parametrize("text", [" yes yes", "e\u0301🙂", f"y{END}", "<é>"])
def test_any_text_can_be_forced(said, text):
    assert b"".join(said({"choice": [text]}, text)) == text.encode()


@pytest.mark.parametrize(
    ("grammar", "text"),
    [
        ('?start: "y" | "::="', "y"),
        ('// root ::= "n"\n?start: word\nword: "y"', "y"),
        ('# start: here\nroot ::= word\nword ::= "y"', "y"),
        ('start: <b> /[^!]*/ </b> "<b>!"', "<b>yes</b><b>!"),
    ],
)
def test_lark_and_gbnf_are_told_apart_and_may_name_a_token(said, grammar, text):
    assert b"".join(said({"grammar": grammar}, text)) == text.encode()
