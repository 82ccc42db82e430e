"""What a caller asks for, and the one form in which the engine takes it."""

import hashlib
import secrets
from array import array
from collections.abc import Iterable, Sequence

import attrs

from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.model.runtime.interface import Capacity, SamplerSettings, logit_bias
from triolet.scheduler.batch import Adapter, Job, Tile
from triolet.scheduler.hashing import block_digests, root_digest
from triolet.server.common.errors import RequestError, invalid
from triolet.server.common.sampling import Sampling
from triolet.server.common.threads import check_cancelled
from triolet.server.engine.restrictions import restrict
from triolet.server.text.images.placing import Tiled
from triolet.server.text.prompts import Prompt, PromptEncoder, TokenizedPrompt, Truncation, too_long
from triolet.server.text.template import PLAIN, ReplyFormat

MAX_CHOICES = 128
MAX_PROMPT_TOKENS = 2**24  # over all the sequences of a request that has several
MAX_PROMPT_LOGPROBS = 2**21  # likewise, alternatives included
GREEDY_BELOW = 1e-5  # dividing logits by less would only overflow
SMALLEST_PENALTY = 1e-6  # likewise

_PASSED_ON = (attrs.fields_dict(Sampling).keys() & attrs.fields_dict(SamplerSettings)) - {
    "logit_bias",
    "bad_words",
}


@attrs.frozen
class Inputs:
    """`n` choices for each prompt, before anything has been checked against the model."""

    prompts: Sequence[Prompt]
    sampling: Sampling
    n: int = attrs.field(default=1)

    @n.validator
    def _check_n(self, _: object, n: int) -> None:
        if not 1 <= n <= MAX_CHOICES:
            raise invalid("n", f"must be from 1 to {MAX_CHOICES}")


@attrs.frozen
class Request:
    """Tokenized and checked. Sequence `i` is choice `i % n` of prompt `i // n`."""

    jobs: tuple[Job, ...]  # for the scheduler, one for each sequence
    settings: tuple[SamplerSettings, ...]  # for the sampler, likewise
    sampling: Sampling
    n: int
    reply_format: ReplyFormat
    grammar: str | None = None  # known to compile
    relaxed: tuple[str, ...] = ()  # the keywords of its schemas that the grammar does not enforce
    truncated: frozenset[int] = frozenset()  # the prompts that were cut
    images: tuple[Tiled, ...] = ()  # the jobs' tiles get their pixels when it is admitted

    @property
    def image_bytes(self) -> int:
        """Of the images as they were given."""
        return sum(image.picture.stored_bytes for image in self.images)

    @property
    def needs_grammar(self) -> bool:
        return self.sampling.structured_outputs is not None or self.reply_format.is_enforced


def build_request(
    inputs: Inputs,
    encoder: PromptEncoder,
    defaults: GenerationDefaults,
    capacity: Capacity,
    adapter: Adapter | None = None,
) -> Request:
    """All but the grammar. Runs off the event loop."""
    sampling, n, reply_format = inputs.sampling, inputs.n, PLAIN
    _check_in_vocabulary(sampling.stop_token_ids, "stop_token_ids", capacity.vocab_size)
    _check_in_vocabulary(sampling.logit_bias, "logit_bias", capacity.vocab_size)
    _check_in_vocabulary(sampling.allowed_token_ids, "allowed_token_ids", capacity.vocab_size)
    end_tokens = () if sampling.ignore_eos else defaults.end_tokens
    stop_ids = frozenset(
        t for t in (*end_tokens, *sampling.stop_token_ids) if t < capacity.vocab_size
    )
    shared = _shared_settings(sampling, stop_ids, defaults, capacity.vocab_size)
    shared = restrict(shared, sampling, stop_ids, encoder, capacity.vocab_size)
    truncation, truncated = _truncation(sampling, capacity.max_model_len), set()
    top = sampling.prompt_logprobs
    most = MAX_PROMPT_TOKENS if top is None else MAX_PROMPT_LOGPROBS // (top + 1)
    jobs: list[Job] = []
    settings: list[SamplerSettings] = []
    tokens, images = 0, list[Tiled]()
    for index, prompt in enumerate(inputs.prompts):
        check_cancelled()
        encoded = encoder.encode(prompt, capacity.vocab_size, capacity.max_model_len, truncation)
        if encoded.is_cut:
            truncated.add(index)
        reply_format, tokens = encoded.reply_format, tokens + n * len(encoded.tokens)
        if tokens > most and n * len(inputs.prompts) > 1:
            param = "n" if n > 1 else "prompt" if top is None else "prompt_logprobs"
            raise invalid(param, f"asks for more than {most} prompt tokens in one request")
        images += encoded.images
        tiles = _tiles(encoded, sampling, encoder, capacity)
        jobs += [job := _job(encoded, sampling, stop_ids, tiles, capacity, adapter)] * n
        own = attrs.evolve(shared, prompt_length=len(job.prompt))
        settings += [attrs.evolve(own, key=_key(sampling.seed, choice)) for choice in range(n)]
    if sampling.logit_bias or sampling.allowed_token_ids:  # the settings hold them in less memory
        sampling = attrs.evolve(sampling, logit_bias=None, allowed_token_ids=None)
    if _may_close(inputs.sampling, reply_format):
        reply_format = reply_format.with_budget(sampling.thinking_token_budget)
    request = Request(
        tuple(jobs),
        tuple(settings),
        sampling,
        n,
        reply_format,
        truncated=frozenset(truncated),
        images=tuple(images),
    )
    if sampling.min_tokens and request.needs_grammar:
        cause = "min_tokens cannot be combined with a grammar, which decides where the reply ends."
        raise RequestError(cause, "min_tokens")
    return request


def _may_close(sampling: Sampling, reply_format: ReplyFormat) -> bool:
    """A budget must not force tokens that the request forbids."""
    if (thinking := reply_format.thinking) is None:
        return False
    if any(word.strip() == thinking.closer.strip() for word in sampling.bad_words):
        return False
    return not sampling.allowed_token_ids or set(sampling.allowed_token_ids) >= {*thinking.closing}


def _truncation(sampling: Sampling, max_model_len: int) -> Truncation | None:
    if not (keep := sampling.truncate_prompt_tokens):
        return None
    if keep == -1:
        keep = max_model_len - (1 if sampling.max_tokens is None else sampling.max_tokens)
    if keep < 1:
        problem = f"of -1 keeps nothing: the reply may fill the context of {max_model_len} tokens"
        raise invalid("truncate_prompt_tokens", problem)
    return Truncation(keep, sampling.truncation_side)


def _tiles(
    encoded: TokenizedPrompt, sampling: Sampling, encoder: PromptEncoder, capacity: Capacity
) -> tuple[Tile, ...]:
    if not encoded.images or encoder.images is None:
        return ()
    if capacity.limits.whole_rows and sampling.prompt_logprobs is not None:
        raise invalid("prompt_logprobs", "cannot score an image whose tokens see each other")
    return encoder.images.tiles(encoded.images, encoded.tokens, sampling.cache_salt or "")


def _job(
    encoded: TokenizedPrompt,
    sampling: Sampling,
    stop_ids: frozenset[int],
    tiles: tuple[Tile, ...],
    capacity: Capacity,
    adapter: Adapter | None,
) -> Job:
    prompt, salt = array("i", encoded.tokens), sampling.cache_salt or ""
    room = capacity.max_model_len - len(prompt)
    if room == 0 and sampling.max_tokens != 0:
        raise too_long(capacity.max_model_len, str(len(prompt)), encoded.param)
    root = root_digest(salt, adapter)
    return Job(
        prompt,
        max_tokens=room if sampling.max_tokens is None else min(room, sampling.max_tokens),
        stop_ids=stop_ids,
        cache_salt=salt,
        score_prompt=sampling.prompt_logprobs is not None,
        digests=tuple(block_digests(root, encoded.tokens, capacity.limits.block_size, tiles)),
        tiles=tiles,
        adapter=adapter,
    )


def _shared_settings(
    sampling: Sampling, stop_ids: frozenset[int], defaults: GenerationDefaults, vocab_size: int
) -> SamplerSettings:
    given = {name: value for name in _PASSED_ON if (value := getattr(sampling, name)) is not None}
    asked = SamplerSettings(**{"temperature": 1.0, **defaults.sampling, **given})
    greedy = asked.temperature < GREEDY_BELOW or asked.top_k == 1 or asked.top_p == 0
    return attrs.evolve(
        asked,
        temperature=0.0 if greedy else asked.temperature,
        top_k=asked.top_k if 0 < asked.top_k < vocab_size else 0,
        repetition_penalty=max(asked.repetition_penalty, SMALLEST_PENALTY),
        logit_bias=logit_bias(sampling.logit_bias),
        early_bias=logit_bias(sampling.logit_bias, stop_ids) if sampling.min_tokens else None,
    )


def _key(seed: int | None, choice: int) -> int:
    seed = secrets.randbits(63) if seed is None else seed
    return int.from_bytes(hashlib.blake2b(f"{seed} {choice}".encode(), digest_size=8).digest())


def _check_in_vocabulary(tokens: Iterable[int], param: str, vocab_size: int) -> None:
    if (highest := max(tokens, default=0)) >= vocab_size:
        raise RequestError(f"{param} has id {highest}; ids end at {vocab_size - 1}.", param)
