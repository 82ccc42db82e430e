"""Turns the texts of an embedder, reranker or classifier into token ids, off the event loop."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat, takewhile
from operator import eq
from typing import Any, Literal, NamedTuple

import attrs

from triolet.model.errors import LoadError, one_line
from triolet.model.networks.pipeline import Pipeline
from triolet.server.common.errors import RequestError, invalid
from triolet.server.common.sampling import check_unicode
from triolet.server.common.threads import check_cancelled
from triolet.server.text.control_tokens import ControlTokens, encode
from triolet.server.text.prompts import PIECE, SPARE_CHARACTERS, check_ids

Text = str | Sequence[int]

MARGIN = 64  # tokens: cutting a text changes only the few beside the cut
CHARACTERS_A_TOKEN = 8  # more than most texts have, so that one try is usually enough
FOREIGN_IDS = (
    "Are they another tokenizer's? LangChain's OpenAIEmbeddings sends OpenAI's, unless it is given "
    "check_embedding_ctx_length=False."
)


@attrs.frozen(kw_only=True)
class Texts:
    """One request's texts. With queries, each is the second of a pair."""

    texts: Sequence[Text]
    param: str  # the field to blame for them
    queries: Sequence[str] = ()  # one for all, or one for each
    query_param: str = "query"
    prompt: str = ""  # goes before each text, or its query
    # None adds them to a text, and expects ids to have them already.
    add_special_tokens: bool | None = None
    truncate: bool = False  # to `keep`, or to what the model reads
    keep: int | None = None
    side: Literal["left", "right"] = "right"  # where tokens are dropped
    keep_of_each: int | None = None  # of a pair's second text, whatever `truncate` says


class Tokenized(NamedTuple):
    tokens: list[int]
    types: bytes = b""
    unpooled: int = 0


class _Piece(NamedTuple):
    """A text's tokens. Of one that is far too long, only those of its start, or of its end."""

    text: str
    tokens: list[int]
    is_whole: bool


class _Frame:
    """The special tokens that a tokenizer puts around one text or a pair, and each part's type."""

    def __init__(self, backend: Any, typed: bool, *samples: str, special: bool) -> None:
        probe = backend.encode(*samples, add_special_tokens=special)
        self._parts: list[tuple[int | None, int, list[int]]] = []
        columns = zip(probe.sequence_ids, probe.type_ids, probe.ids, strict=True)
        for (text, kind), run in groupby(columns, lambda column: column[:2]):
            self._parts.append((text, kind if typed else 0, [token for *_, token in run]))
        self.size = sum(len(tokens) for text, _, tokens in self._parts if text is None)
        self.opening = self._parts[0][2] if self._parts and self._parts[0][0] is None else []
        self.closing = self._parts[-1][2] if self._parts and self._parts[-1][0] is None else []

    def around(self, *texts: list[int]) -> Tokenized:
        tokens, types = list[int](), b""
        for text, kind, special in self._parts:
            tokens += (own := special if text is None else texts[text])
            types += bytes([kind]) * len(own)
        return Tokenized(tokens, types if any(types) else b"")


class TextTokenizer:
    """Gives the ids that sentence-transformers would, but cuts a text only if it is asked to."""

    def __init__(self, tokenizer: Any, pipeline: Pipeline) -> None:
        self.pipeline = pipeline
        self._tokenizer = tokenizer
        if tokenizer is None:
            return
        backend, typed = (
            tokenizer.backend_tokenizer,
            "token_type_ids" in tokenizer.model_input_names,
        )
        self._frames = {
            (count, special): _Frame(backend, typed, *"ab"[:count], special=special)
            for count in (1, 2)
            for special in (False, True)
        }
        if pipeline.messages is not None:
            try:
                self._controls = ControlTokens(backend, tokenizer.get_chat_template())
                roles = 2 if len(pipeline.labels) == 1 else 1
                one, other = (self._render([text] * roles, "") for text in ("a", "1"))
            except Exception as error:
                raise LoadError(f"its chat template cannot be used: {one_line(error)}") from error
            if one == other:
                raise LoadError("its chat template leaves out the texts")
            ends = zip(reversed(one), reversed(other), strict=False)
            self._template_end = [a for a, _ in takewhile(lambda pair: eq(*pair), ends)][::-1]

    def tokenize(self, given: Texts, limit: int, vocab_size: int) -> Iterator[Tokenized]:
        """Each has from 1 to `limit` ids, all inside the vocabulary."""
        if given.keep is not None and given.keep > limit:
            raise invalid("truncate_prompt_tokens", f"must be at most {limit}, or -1")
        limit = given.keep or limit
        if all(isinstance(text, str) for text in given.texts):
            found = self._from_texts(given, limit)
        elif given.queries or any(isinstance(text, str) for text in given.texts):
            raise invalid(
                given.param, "must hold only texts" + ", or only ids" * (not given.queries)
            )
        else:
            found = (self._from_ids(given, at, limit, vocab_size) for at in range(len(given.texts)))
        for index, each in enumerate(found):
            if len(each.tokens) > limit:
                raise _too_long(given, index, str(len(each.tokens)), limit)
            if len(each.tokens) <= each.unpooled:
                raise RequestError(f"{given.param}[{index}] must not be empty.", given.param)
            if max(each.tokens) >= vocab_size:
                cause = f"{given.param}[{index}] has a token that the model lacks."
                raise RequestError(cause, given.param)
            yield each

    def _from_ids(self, given: Texts, index: int, limit: int, vocab_size: int) -> Tokenized:
        check_cancelled()
        tokens, name = given.texts[index], f"{given.param}[{index}]"
        if not isinstance(tokens, Sequence) or isinstance(tokens, bytes) or not tokens:
            raise RequestError(f"{name} must be a text, or ids.", given.param)
        try:
            check_ids(tokens, vocab_size, name)
        except RequestError as error:
            raise RequestError(f"{error} {FOREIGN_IDS}", given.param) from None
        ids: list[int] = list(tokens)  # type: ignore[arg-type]
        if self._tokenizer is None or given.add_special_tokens is False or self.pipeline.messages:
            return Tokenized(_cut(ids, limit, given.side) if given.truncate else ids)
        frame = self._frames[1, True]
        if not given.add_special_tokens:
            start, end = len(frame.opening), len(ids) - len(frame.closing)
            if start > end or ids[:start] != frame.opening or ids[end:] != frame.closing:
                raise RequestError(
                    f"{name} lacks this model's special tokens around its ids. {FOREIGN_IDS} "
                    "For this model's own ids, send add_special_tokens: true, or false.",
                    given.param,
                )
            ids = ids[start:end]
        room = _room(limit, frame.size)
        return frame.around(_cut(ids, room, given.side) if given.truncate else ids)

    def _from_texts(self, given: Texts, limit: int) -> Iterator[Tokenized]:
        if self._tokenizer is None:
            raise RequestError("This model has no tokenizer; send token ids.", given.param)
        texts: Sequence[str] = given.texts  # type: ignore[assignment]
        prompt = "" if self.pipeline.messages else given.prompt
        columns = [self._pieces(texts, "" if given.queries else prompt, given.param, given, limit)]
        if given.queries:
            queries = self._pieces(given.queries, prompt, given.query_param, given, limit)
            columns.insert(0, repeat(next(queries)) if len(given.queries) == 1 else queries)
        frame, unpooled = self._frames[len(columns), given.add_special_tokens is not False], 0
        if prompt and not self.pipeline.pools_prompt:
            unpooled = len(frame.opening + encode(self._tokenizer.backend_tokenizer, prompt))
        for index, pieces in enumerate(zip(*columns, strict=False)):
            *first, last = pieces
            if given.keep_of_each is not None and len(last.tokens) > given.keep_of_each:
                kept = _cut(last.tokens, given.keep_of_each, given.side)
                text = self._tokenizer.decode(kept) if self.pipeline.messages else ""
                last = _Piece(text, kept, last.is_whole or given.keep_of_each <= limit)
            if not given.truncate and not all(piece.is_whole for piece in (*first, last)):
                raise _too_long(given, index, f"more than {limit}", limit)
            if self.pipeline.messages:
                yield self._through_template([*first, last], given, limit)
                continue
            parts = [piece.tokens for piece in (*first, last)]
            if given.truncate:
                parts = _longest_first(parts, _room(limit, frame.size), given.side)
            yield frame.around(*parts)._replace(unpooled=unpooled)

    def _pieces(
        self, texts: Iterable[str], prompt: str, param: str, given: Texts, limit: int
    ) -> Iterator[_Piece]:
        """A tokenizer call cannot be interrupted, so each gets a bounded number of characters."""
        batch, size, usual = list[str](), 0, CHARACTERS_A_TOKEN * (limit + MARGIN)
        for index, text in enumerate(texts):
            text = prompt + text
            if batch and (size + len(text) > PIECE or len(text) > usual):
                yield from self._whole(batch, param)
                batch, size = [], 0
            if len(text) > usual:
                yield self._long(text, f"{param}[{index}]", param, given.side, limit)
            else:
                batch.append(text)
                size += len(text) + 16
        yield from self._whole(batch, param)

    def _whole(self, texts: list[str], param: str) -> list[_Piece]:
        check_cancelled()
        for text in texts:
            check_unicode(text, param)
        texts = [text.lower() for text in texts] if self.pipeline.lower_case else texts
        found = self._tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [_Piece(text, each.ids, True) for text, each in zip(texts, found, strict=True)]

    def _long(self, text: str, name: str, param: str, side: str, limit: int) -> _Piece:
        """Tries ever more of it, until that is all of it or has more tokens than could be kept."""
        size = CHARACTERS_A_TOKEN * (limit + MARGIN)
        while True:
            (piece,) = self._whole([text[-size:] if side == "left" else text[:size]], param)
            if size >= len(text) or len(piece.tokens) > limit + MARGIN:
                return piece._replace(is_whole=size >= len(text))
            if size >= SPARE_CHARACTERS:
                raise RequestError(f"{name} has more than {size} characters.", param)
            size = min(4 * size, SPARE_CHARACTERS)

    def _through_template(self, pieces: list[_Piece], given: Texts, limit: int) -> Tokenized:
        check_cancelled()
        texts = [piece.text for piece in pieces]
        tokens = self._render(texts, given.prompt)
        if not given.truncate or len(tokens) <= limit:
            return Tokenized(tokens)
        if given.side == "left":
            raise invalid("truncation_side", "must be right for this model, which has a template")
        if len(pieces) == 2:
            # Or a long query would push out every document, and all would get one score.
            parts = [piece.tokens for piece in pieces]
            if (room := limit - len(self._render(["", ""], given.prompt))) < len(parts):
                cause = f"The template and its instruction take {limit - room} of {limit} tokens"
                param = "truncate_prompt_tokens" if given.keep else "instruction"
                raise RequestError(f"{cause}, which leaves no room for the texts.", param)
            if len(query := _longest_first(parts, room, "right")[0]) < len(parts[0]):
                tokens = self._render([self._tokenizer.decode(query), texts[1]], given.prompt)
        if len(tokens) <= limit:
            return Tokenized(tokens)
        # The model answers at the template's end, so that must stay.
        return Tokenized(tokens[: _room(limit, len(self._template_end))] + self._template_end)

    def _render(self, texts: list[str], prompt: str) -> list[int]:
        roles = ("user",) if len(texts) == 1 else ("query", "document")
        turns = [("system", prompt)] * bool(prompt) + list(zip(roles, texts, strict=True))
        is_flat, messages = self.pipeline.messages == "flat", []
        for role, text in turns:
            text = self._controls.hide(text)
            content = text if is_flat else [{"type": "text", "text": text}]
            messages.append({"role": role, "content": content})
        options = {**self.pipeline.template_options, "tokenize": False}
        return self._controls.encode(self._tokenizer.apply_chat_template(messages, **options))


def _cut(tokens: list[int], keep: int, side: str) -> list[int]:
    return tokens[max(0, len(tokens) - keep) :] if side == "left" else tokens[:keep]


def _longest_first(parts: list[list[int]], room: int, side: str) -> list[list[int]]:
    """Of a pair, the shorter keeps up to half of the room, and the longer gets the rest."""
    shorter = min(min(map(len, parts)), room // 2) if len(parts) > 1 else 0
    longer = int(len(parts) > 1 and len(parts[1]) >= len(parts[0]))
    return [
        _cut(p, room - shorter if at == longer else shorter, side) for at, p in enumerate(parts)
    ]


def _room(limit: int, special: int) -> int:
    if limit <= special:
        raise invalid("truncate_prompt_tokens", f"must be more than the {special} special tokens")
    return limit - special


def _too_long(given: Texts, index: int, size: str, limit: int) -> RequestError:
    pair = f" with {given.query_param}" if given.queries else ""
    return RequestError(
        f"This model's maximum context length is {limit} tokens. However, {given.param}[{index}]"
        f"{pair} has {size} tokens. Shorten it, ask for truncate: true, or start the server with "
        "--auto-truncate.",
        given.param,
        "context_length_exceeded",
    )
