"""The one form in which the engine takes work: frozen, and checked against the model."""

import hashlib
import secrets
from collections.abc import Callable, Iterable
from typing import TypeVar

import attrs

from triolet.model.defaults import GenerationDefaults
from triolet.model.step import Capacity, SamplerSettings
from triolet.scheduler.batch import Job
from triolet.server.engine.errors import RequestError
from triolet.server.engine.messages import Constraint, Submission
from triolet.server.engine.prompts import Encoded, too_long
from triolet.server.engine.sampling import Sampling
from triolet.server.engine.template import PLAIN, Layout

GREEDY_BELOW = 1e-5  # dividing logits by less would only overflow
SMALLEST_PENALTY = 1e-6  # likewise

T = TypeVar("T")


@attrs.frozen
class Request:
    """One sequence's work. The choices of `n > 1` differ only in `choice`."""

    prompt: tuple[int, ...]
    sampling: Sampling
    max_tokens: int  # clamped to the context
    settings: SamplerSettings  # all but its key
    layout: Layout = PLAIN
    choice: int = 0
    new_constraint: Callable[[], Constraint] | None = None  # cheap: compiling came earlier

    @property
    def needs_grammar(self) -> bool:
        calls = self.layout.calls
        return self.sampling.structured_outputs is not None or bool(calls and calls.enforced)

    def submission(self, sequence_id: int) -> Submission:
        sampling = self.sampling
        job = Job(
            sequence_id,
            self.prompt,
            self.max_tokens,
            self.settings.stop_ids,
            sampling.priority,
            sampling.cache_salt or "",
            score_prompt=sampling.prompt_logprobs is not None,
        )
        seed = secrets.randbits(63) if sampling.seed is None else sampling.seed
        key = hashlib.blake2b(f"{seed} {self.choice}".encode(), digest_size=8).digest()
        settings = attrs.evolve(self.settings, key=int.from_bytes(key))
        return Submission(job, settings, self.new_constraint() if self.new_constraint else None)


def build_request(
    encoded: Encoded,
    sampling: Sampling,
    defaults: GenerationDefaults,
    capacity: Capacity,
) -> Request:
    prompt = encoded.tokens
    room = capacity.max_model_len - len(prompt)
    if room == 0 and sampling.max_tokens != 0:
        raise too_long(capacity.max_model_len, str(len(prompt)), encoded.param)
    _check_in_vocabulary(sampling.stop_token_ids, "stop_token_ids", capacity.vocab_size)
    _check_in_vocabulary(sampling.logit_bias, "logit_bias", capacity.vocab_size)

    end_tokens = () if sampling.ignore_eos else defaults.end_tokens
    stop_ids = {token for token in end_tokens if token < capacity.vocab_size}
    temperature = _either(sampling.temperature, defaults.temperature)
    top_k = _either(sampling.top_k, defaults.top_k)
    top_p = _either(sampling.top_p, defaults.top_p)
    repetition_penalty = _either(sampling.repetition_penalty, defaults.repetition_penalty)
    greedy = temperature < GREEDY_BELOW or top_k == 1 or top_p == 0
    settings = SamplerSettings(
        prompt_length=len(prompt),
        temperature=0.0 if greedy else temperature,
        top_k=top_k if 0 < top_k < capacity.vocab_size else 0,
        top_p=top_p,
        min_p=_either(sampling.min_p, defaults.min_p),
        presence_penalty=sampling.presence_penalty,
        frequency_penalty=sampling.frequency_penalty,
        repetition_penalty=max(repetition_penalty, SMALLEST_PENALTY),
        logit_bias=tuple(sampling.logit_bias.items()),
        min_tokens=sampling.min_tokens,
        stop_ids=frozenset(stop_ids.union(sampling.stop_token_ids)),
        logprobs=sampling.logprobs,
        prompt_logprobs=sampling.prompt_logprobs,
    )
    max_tokens = min(room, _either(sampling.max_tokens, room))
    request = Request(prompt, sampling, max_tokens, settings, encoded.layout)
    if sampling.min_tokens and request.needs_grammar:
        cause = "min_tokens cannot be combined with a grammar, which decides where the reply ends."
        raise RequestError(cause, "min_tokens")
    return request


def _either(given: T | None, default: T) -> T:
    return default if given is None else given


def _check_in_vocabulary(tokens: Iterable[int], param: str, vocab_size: int) -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        raise RequestError(f"{param} has id {highest}; ids end at {vocab_size - 1}.", param)
