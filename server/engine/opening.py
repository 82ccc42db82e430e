"""Fetches a model and reads all of it but the weights, which the step thread loads."""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import attrs

from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.model.errors import LoadError
from triolet.model.networks.vision.tiling import Tiler
from triolet.model.parallel.membership import Membership, from_torchrun
from triolet.model.runtime.interface import Runner
from triolet.scheduler.batch import Adapter
from triolet.server.common.errors import RequestError
from triolet.server.common.sampling import Sampling
from triolet.server.engine.options import EngineOptions
from triolet.server.text.pooled_texts import TextTokenizer
from triolet.server.text.prompts import PromptEncoder
from triolet.server.text.tokenizer_files import load_tokenizer, with_template

if TYPE_CHECKING:
    from triolet.model.checkpoint.locate import Checkpoint

logger = logging.getLogger("triolet.engine")


@attrs.frozen
class ModelFiles:
    path: Path
    open_runner: Callable[..., AbstractContextManager[Runner]]  # loads the weights
    encoder: PromptEncoder
    defaults: GenerationDefaults
    texts: TextTokenizer | None = None  # of a model that gives vectors
    is_encoder: bool = False
    weight_bytes: int = 0  # as they are stored
    tiler: Tiler | None = None  # of a model that reads images
    name: str = attrs.field(kw_only=True)  # of the base, if an adapter was asked for
    options: EngineOptions = attrs.field(kw_only=True)  # likewise
    adapters: Mapping[tuple[str, ...], Adapter] = attrs.field(kw_only=True)  # by their names

    @property
    def names(self) -> list[str]:
        return [*chain(self.options.names_of(self.name), *self.adapters)]


def read_model(name: str, options: EngineOptions) -> ModelFiles:
    # Here, so that the seconds which torch takes to import are not spent on the event loop.
    from triolet.model.checkpoint.adapted_model import find_model, warn_of_other_bases
    from triolet.model.checkpoint.draft_files import check_same_tokens, draft_options, find_draft
    from triolet.model.runtime.loader import fetch_weights, open_runner

    checkpoint, found = find_model(name, options)
    names: list[tuple[str, ...]] = [(adapter.name,) for adapter in checkpoint.adapters]
    if found is not options:  # the names that were given are the adapter's
        names[-1], name = options.names_of(name), checkpoint.adapters[-1].base
        options = attrs.evolve(found, served_model_name=None)
    warn_of_other_bases(checkpoint, name)
    for each, count in Counter(chain(options.names_of(name), *names)).items():
        if count > 1:
            raise LoadError(f"an adapter is named {each!r}, as is another model; rename it")
    path, decodes = checkpoint.path, not checkpoint.is_encoder
    tokenizer = _tokenizer_of(checkpoint, options.chat_template)
    if options.speculative_model:
        checkpoint = attrs.evolve(checkpoint, draft=(draft := find_draft(checkpoint, options)))
        if tokenizer is not None and (drafts_own := _tokenizer_of(draft, None)) is not None:
            check_same_tokens(tokenizer, drafts_own, options)
    defaults = checkpoint.defaults(tokenizer.eos_token_id if tokenizer else None)
    try:
        Sampling(**options.generation_overrides.over(defaults).sampling)
    except RequestError as error:
        raise LoadError(f"in the generation config of {path}, {error}") from None
    encoder = PromptEncoder(tokenizer, options.tool_call_parser, options.reasoning_parser, decodes)
    try:
        encoder.set_template_defaults(options.template_defaults)
    except RequestError as error:
        raise LoadError(f"--default-chat-template-kwargs does not suit {name}: {error}") from None
    texts = None
    if (pipeline := checkpoint.pipeline) is None:
        encoder.log_formats()
    else:
        stated = tokenizer and tokenizer.model_max_length  # a huge number if it states none
        length = options.max_model_len or pipeline.max_length or int(stated or 0) or None
        checkpoint = attrs.evolve(
            checkpoint, pipeline=(pipeline := attrs.evolve(pipeline, max_length=length))
        )
        texts = TextTokenizer(tokenizer, pipeline)
    defaults = attrs.evolve(defaults, end_tokens=defaults.end_tokens | encoder.end_tokens)
    # Last, so that nobody downloads a model only to have it refused.
    size = options.tensor_parallel_size
    member = from_torchrun(size) or Membership(size=size, local_size=size)
    fetch_weights(checkpoint, options, member)
    if checkpoint.draft is not None:
        fetch_weights(checkpoint.draft, draft_options(options))
    stored = 0
    with suppress(OSError):  # loading will say what is wrong
        stored = 0 if options.load_format == "dummy" else checkpoint.weight_bytes()
    load = partial(open_runner, checkpoint, options)
    for adapter in checkpoint.adapters:
        _warn_of_own_template(adapter.name, adapter.folder, tokenizer and tokenizer.chat_template)
    adapters = map(Adapter._make, enumerate(adapter.digest() for adapter in checkpoint.adapters))
    return ModelFiles(
        *(path, load, encoder, defaults, texts, checkpoint.is_encoder, stored, checkpoint.tiler),
        name=name,
        options=options,
        adapters=dict(zip(names, adapters, strict=True)),
    )


def _tokenizer_of(checkpoint: "Checkpoint", template: str | None) -> Any:
    if not checkpoint.has_tokenizer:
        return None
    if checkpoint.gguf is not None:
        return with_template(checkpoint.gguf.tokenizer(), template)
    return load_tokenizer(checkpoint.path, template, not checkpoint.is_encoder)


def _warn_of_own_template(name: str, folder: Path, served: object) -> None:
    path = folder / "chat_template.jinja"
    with suppress(OSError, ValueError):
        if path.read_text(encoding="utf-8").strip() != str(served).strip():
            advice = "The adapter %s has a chat template of its own; --chat-template %s uses it."
            logger.warning(advice, name, path)
