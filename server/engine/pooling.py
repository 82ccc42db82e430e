"""Requests whose output is a vector for each text, and what becomes of those vectors."""

import math
from array import array
from collections.abc import Mapping, Sequence
from itertools import chain
from typing import Literal, NamedTuple

import attrs
import numpy as np

from triolet.model.networks.pipeline import Pipeline
from triolet.model.runtime.interface import Capacity, SamplerSettings, Vectors
from triolet.scheduler.batch import Job
from triolet.scheduler.hashing import block_digests, root_digest
from triolet.server.common.errors import invalid
from triolet.server.common.sampling import Sampling, is_integer
from triolet.server.engine.request import MAX_PROMPT_TOKENS, Request
from triolet.server.text.pooled_texts import Texts, TextTokenizer
from triolet.server.text.template import PLAIN

Task = Literal["generate", "embed", "rerank", "score", "classify"]

_NO_SAMPLING = SamplerSettings()


@attrs.frozen
class PoolingInputs:
    """Before anything has been checked against the model."""

    texts: Texts
    priority: int = 0
    cache_salt: str | None = None
    leading: Texts | None = None  # of another field, whose vectors come first

    @property
    def fields(self) -> list[Texts]:
        return [self.leading, self.texts] if self.leading else [self.texts]


class Ranked(NamedTuple):
    """A document's place in the list that was given, and its score."""

    index: int  # type: ignore[assignment]
    score: float


def tasks_of(pipeline: Pipeline | None, capacity: Capacity) -> Mapping[Task, bool]:
    """What a model can do, its own job first, and for each whether the model was made for it."""
    tasks: dict[Task, bool] = {}
    if pipeline is not None and pipeline.task == "embed":
        tasks = {"embed": True, "score": False}
    elif pipeline is not None:
        is_reranker = len(pipeline.labels) == 1
        tasks = {"rerank": True, "score": True} if is_reranker else {}
        if not (is_reranker and pipeline.messages):  # a template for pairs may drop a lone text
            tasks["classify"] = not is_reranker
    if capacity.generates:
        tasks["generate"] = pipeline is None
    return tasks


@attrs.frozen
class Pooler:
    """One model's texts on their way in, and its vectors on their way out."""

    tokenizer: TextTokenizer
    capacity: Capacity
    auto_truncate: bool

    @property
    def pipeline(self) -> Pipeline:
        return self.tokenizer.pipeline

    @property
    def max_length(self) -> int:
        return min(self.capacity.max_model_len, self.pipeline.max_length or 2**30)

    def prompt(self, name: str | None) -> str:
        """The model's prompt of this name, or its default one."""
        prompts = self.pipeline.prompts
        if name is not None and (not isinstance(name, str) or name not in prompts):
            problem = f"must be one of {', '.join(prompts)}" if prompts else "names no prompt"
            raise invalid("prompt_name", problem + ": this model has none" * (not prompts))
        return self.pipeline.default_prompt if name is None else prompts[name]

    def truncates(self, asked: bool | None) -> bool:
        return self.auto_truncate if asked is None else asked

    def check_dimensions(self, dimensions: int | None) -> None:
        if dimensions is not None and not is_integer(dimensions, 1, self.capacity.vector_size):
            raise invalid("dimensions", f"must be from 1 to {self.capacity.vector_size}")

    def build_request(self, inputs: PoolingInputs) -> Request:
        """Runs off the event loop."""
        sampling = Sampling(max_tokens=0, priority=inputs.priority, cache_salt=inputs.cache_salt)
        limits, salt, jobs, total = self.capacity.limits, inputs.cache_salt or "", list[Job](), 0
        length, vocab_size = self.max_length, self.capacity.vocab_size
        found = (self.tokenizer.tokenize(texts, length, vocab_size) for texts in inputs.fields)
        for tokens, types, unpooled in chain.from_iterable(found):
            if (total := total + len(tokens)) > MAX_PROMPT_TOKENS and jobs:
                raise invalid(
                    inputs.texts.param, f"has more than {MAX_PROMPT_TOKENS} tokens in all"
                )
            cached = () if limits.encoder_passes else tokens
            job = Job(
                array("i", tokens),
                max_tokens=0,
                cache_salt=salt,
                digests=tuple(block_digests(root_digest(salt), cached, limits.block_size)),
                pooled=True,
                token_types=types,
                unpooled=unpooled,
            )
            jobs.append(job)
        return Request(tuple(jobs), (_NO_SAMPLING,) * len(jobs), sampling, 1, PLAIN)

    def embedding(self, vector: Vectors, dimensions: int | None = None) -> Vectors:
        """The vector is of one text, so that no other can change how its sum is rounded."""
        vector = vector[:dimensions]
        return unit(vector) if self.pipeline.normalizes else vector

    def probabilities(self, logits: Vectors) -> list[float]:
        values: list[float] = self.embedding(logits).tolist()
        if self.pipeline.activation == "sigmoid":
            return [1 / (1 + math.exp(min(-value, 700))) for value in values]
        if self.pipeline.activation == "softmax":
            peak = max(values)
            total = sum(shares := [math.exp(value - peak) for value in values])
            return [share / total for share in shares]
        return values


def unit(vector: Vectors) -> Vectors:
    wide = vector.astype(np.float64)
    scaled: Vectors = (wide / max(np.sqrt(np.square(wide).sum()), 1e-12)).astype(np.float32)
    return scaled


def rank(scores: Sequence[float], top_n: int | None) -> list[Ranked]:
    """The best first; of equals, the earlier."""
    return sorted(map(Ranked._make, enumerate(scores)), key=lambda each: -each.score)[:top_n]
