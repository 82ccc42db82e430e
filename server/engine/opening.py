"""Fetches a model and reads all of it but the weights, which the step thread loads."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import attrs

from triolet.model.checkpoint.generation_config import GenerationDefaults, read_defaults
from triolet.model.parallel.membership import Membership
from triolet.server.engine.bridge import OpenRunner
from triolet.server.engine.options import EngineOptions
from triolet.server.text.prompts import PromptEncoder, load_tokenizer


@attrs.frozen
class ModelParts:
    folder: Path
    open_runner: Callable[[Membership], OpenRunner]
    encoder: PromptEncoder
    defaults: GenerationDefaults


def read_model(name: str, options: EngineOptions) -> ModelParts:
    # Here, so that the seconds which torch takes to import are not spent on the event loop.
    from triolet.model.checkpoint.locate import find_checkpoint
    from triolet.model.runtime.loader import open_runner

    checkpoint = find_checkpoint(name, options)
    tokenizer = None
    if checkpoint.has_tokenizer:
        tokenizer = load_tokenizer(checkpoint.folder, options.chat_template)
    defaults = read_defaults(checkpoint.folder, tokenizer.eos_token_id if tokenizer else None)

    def opener(member: Membership) -> OpenRunner:
        return partial(open_runner, checkpoint, options, member=member)

    return ModelParts(checkpoint.folder, opener, PromptEncoder(tokenizer), defaults)
