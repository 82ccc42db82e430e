"""Reads a reply as the engine would, and asks llguidance whether its grammar allows it."""

import json

from llguidance import LLMatcher, LLTokenizer

import triolet
from triolet.server.common.output import Chunk, Usage, join
from triolet.server.text.detokenizer import Detokenizer
from triolet.server.text.grammar.writing import write_grammar
from triolet.server.text.reply_parser import ReplyParser
from triolet.server.text.template import ChatTemplate
from triolet.server.text.vocabulary import Vocabulary

QUESTION = {"role": "user", "content": "Hello"}


class Model:
    def __init__(self, tokenizer, *parsers):
        self.template = ChatTemplate(tokenizer, *parsers)
        self._backend = tokenizer.backend_tokenizer
        self._index = LLTokenizer(self._backend.to_str(), eos_token=tokenizer.eos_token_id)

    def ask(self, **chat):
        """The prompt, and the format of its reply."""
        return self.template.render(triolet.Chat([QUESTION], **chat), 2**19, lambda _: None)

    def _tokens(self, text):
        return self._backend.encode(text, add_special_tokens=False).ids

    def read(self, reply_format, text):
        """Its reasoning, text and calls: the same whole, by token and by character."""
        vocabulary = Vocabulary(self._backend)
        detokenizer = Detokenizer(vocabulary, triolet.Sampling(), reply_format.markers)
        pieces = list(map(detokenizer.push, self._tokens(text)))
        whole = "".join(pieces)
        first, *others = (_read(reply_format, each) for each in (pieces, [whole], list(whole)))
        assert others == [first, first]
        return first

    def _matcher(self, reply_format, structure=None):
        def token_of(marker):
            token = self._backend.token_to_id(marker)
            return token if token is not None and self._index.is_special_token(token) else None

        parts = json.loads(write_grammar(structure, reply_format, token_of))
        matcher = LLMatcher(self._index, json.dumps({"grammars": parts}), log_level=0)
        assert not matcher.is_error(), matcher.get_error()
        return matcher

    def ramble(self, reply_format, random):
        """A reply that the grammar allows, in ASCII."""
        matcher, tokens = self._matcher(reply_format), []
        while not matcher.is_accepting():
            mask = matcher.compute_bitmask()
            allowed = [t for t in range(128) if mask[t // 8] >> t % 8 & 1]
            tokens.append(random.choice(allowed))
            assert matcher.consume_token(tokens[-1]), matcher.get_error()
        return bytes(tokens).decode()

    def allows(self, reply_format, text, structure=None):
        matcher = self._matcher(reply_format, structure)
        for token in self._tokens(text):
            if not matcher.compute_bitmask()[token // 8] >> token % 8 & 1:
                return False
            assert matcher.consume_token(token), matcher.get_error()
        return matcher.is_accepting()


def _read(reply_format, pieces):
    parser, chunks = ReplyParser(reply_format, structured=False), []
    for index, piece in enumerate([*pieces, ""]):
        parser.feed(piece, last=index == len(pieces))
        reasoning, text, calls = parser.take()
        parts = {"text": text, "reasoning": reasoning, "tool_calls": calls}
        chunks.append(Chunk(token_ids=(), usage=Usage(0, 0, 0), **parts))
    whole = join(chunks)
    assert parser.called == bool(whole.tool_calls)
    calls = [(call.name, json.loads(call.arguments)) for call in whole.tool_calls]
    return whole.reasoning, whole.text + parser.afterword, calls
