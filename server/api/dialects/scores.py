"""/v1/rerank as Cohere and Jina have it, and /v1/score and /classify as vLLM has them."""

from collections.abc import Sequence
from typing import Any, ClassVar

import attrs
import numpy as np

from triolet.model.runtime.interface import Vectors
from triolet.server.api.dialects.fields import JsonObject, Refused, read
from triolet.server.api.dialects.text_fields import TextFields, TextRoute, one_or_many
from triolet.server.api.encoding import Items
from triolet.server.common.errors import RequestError, invalid
from triolet.server.engine.pooling import PoolingInputs, rank, unit

MAX_INSTRUCTION = 2**13  # characters: it is repeated for every document


@attrs.frozen(kw_only=True)
class ScoreFields(TextFields):
    use_activation: bool = True


@attrs.frozen(kw_only=True)
class RerankBody(ScoreFields):
    query: str
    documents: list[Any]
    top_n: int | None = None
    top_k: int | None = None  # Voyage's name for it
    return_documents: bool = True
    max_tokens_per_doc: int | None = None
    instruction: str | None = None


@attrs.frozen(kw_only=True)
class ScoreBody(ScoreFields):
    text_1: str | list[Any] | None = None
    text_2: str | list[Any] | None = None
    # Newer names for those.
    queries: str | list[Any] | None = None
    documents: str | list[Any] | None = None
    instruction: str | None = None


@attrs.frozen(kw_only=True)
class ClassifyBody(ScoreFields):
    input: str | list[Any]


def _strings(given: str | list[Any], param: str) -> list[str]:
    texts = [given] if isinstance(given, str) else given
    if not texts:
        raise invalid(param, "must not be empty")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise RequestError(f"{param}[{index}] must be a string.", param)
    return texts


class _ScoreRoute(TextRoute):
    def _scored(self, fields: ScoreFields, instruction: str | None, **texts: Any) -> PoolingInputs:
        if instruction is not None and len(instruction) > MAX_INSTRUCTION:
            raise invalid("instruction", f"must have at most {MAX_INSTRUCTION} characters")
        self._activates = fields.use_activation
        return self._inputs(fields, prompt=instruction or self.core.pooler.prompt(None), **texts)

    def _scores(self, logits: Vectors) -> list[float]:
        return self.core.pooler.probabilities(logits) if self._activates else list(logits.tolist())


class Rerank(_ScoreRoute):
    """Documents in order of how well each answers a query."""

    body_type = RerankBody
    id_prefix = "rerank-"
    task = "rerank"
    refused: ClassVar = {
        "rank_fields": Refused("a document is its text", (["text"],)),
        "max_chunks_per_doc": Refused("a document is scored in one piece", (1,)),
    }

    def read(self, body: JsonObject) -> PoolingInputs:
        fields = read(RerankBody, body)
        self._top_n = fields.top_k if fields.top_n is None else fields.top_n
        if (self._top_n or 0) < 0:
            param = "top_k" if fields.top_n is None else "top_n"
            raise invalid(param, "must be 1 or more, or 0 for all")
        if fields.max_tokens_per_doc is not None and fields.max_tokens_per_doc < 1:
            raise invalid("max_tokens_per_doc", "must be 1 or more")
        given = [each.get("text") if isinstance(each, dict) else each for each in fields.documents]
        texts = _strings(given, "documents")
        self._documents = texts if fields.return_documents else None
        self.echoed_bytes = sum(map(str.__sizeof__, self._documents or ()))
        if fields.max_tokens_per_doc and fields.truncate is None and fields.truncation is None:
            fields = attrs.evolve(fields, truncate=True)  # as at Cohere, the pair must then fit
        return self._scored(
            fields,
            fields.instruction,
            texts=texts,
            param="documents",
            queries=[fields.query],
            keep_of_each=fields.max_tokens_per_doc,
        )

    def whole(self, vectors: Sequence[Vectors]) -> JsonObject:
        ranked = rank([self._scores(logits)[0] for logits in vectors], self._top_n or None)
        return self._reply(results=(self._result(*each) for each in ranked))

    def _result(self, index: int, score: float) -> JsonObject:
        echo = {"document": {"text": self._documents[index]}} if self._documents else {}
        return {"index": index, "relevance_score": score} | echo


class Score(_ScoreRoute):
    """A score for each pair of texts: a reranker's, or the cosine of an embedder's vectors."""

    body_type = ScoreBody
    id_prefix = "score-"
    task = "score"

    def read(self, body: JsonObject) -> PoolingInputs:
        fields = read(ScoreBody, body)
        is_old = fields.queries is None and fields.documents is None
        names = ("text_1", "text_2") if is_old else ("queries", "documents")
        if absent := [name for name in names if getattr(fields, name) is None]:
            raise invalid(absent[0], "is required")
        firsts, seconds = (_strings(getattr(fields, name), name) for name in names)
        if len(firsts) not in (1, len(seconds)):
            raise invalid(names[0], f"must have one text, or as many as {names[1]}")
        self._firsts = 0  # how many of the vectors are those of first texts
        if "rerank" in self.core.tasks:
            pairs = {"queries": firsts, "query_param": names[0], "param": names[1]}
            return self._scored(fields, fields.instruction, texts=seconds, **pairs)
        self._firsts = len(firsts)
        inputs = self._scored(fields, fields.instruction, texts=seconds, param=names[1])
        leading = attrs.evolve(inputs.texts, texts=firsts, param=names[0])
        return attrs.evolve(inputs, leading=leading)

    def whole(self, vectors: Sequence[Vectors]) -> JsonObject:
        return self._reply(
            data=(
                {"index": index, "object": "score", "score": self._score(vectors, index)}
                for index in range(len(vectors) - self._firsts)
            )
        )

    def _score(self, vectors: Sequence[Vectors], index: int) -> float:
        if not (firsts := self._firsts):
            return self._scores(vectors[index])[0]
        return float((unit(vectors[index % firsts]) * unit(vectors[firsts + index])).sum())


class Classify(_ScoreRoute):
    """Each text's likeliest label, and the probability of every label."""

    body_type = ClassifyBody
    id_prefix = "classify-"
    task = "classify"
    refused: ClassVar = {"messages": Refused("send the text as input")}

    def read(self, body: JsonObject) -> PoolingInputs:
        fields = read(ClassifyBody, body)
        return self._scored(fields, None, texts=one_or_many(fields.input, "input"), param="input")

    def whole(self, vectors: Sequence[Vectors]) -> JsonObject:
        return self._reply(data=map(self._item, range(len(vectors)), vectors))

    def _item(self, index: int, logits: Vectors) -> JsonObject:
        label, probs = self.core.pooler.pipeline.labels[np.argmax(logits)], self._scores(logits)
        return {"index": index, "label": label, "probs": Items(probs), "num_classes": len(probs)}
