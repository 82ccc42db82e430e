"""Fetches a model and reads all of it but the weights, which the step thread loads."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import attrs

from triolet.model.checkpoint.generation_config import GenerationDefaults, read_defaults
from triolet.model.errors import LoadError
from triolet.model.parallel.membership import Membership, from_torchrun
from triolet.model.runtime.interface import Runner
from triolet.server.common.errors import RequestError
from triolet.server.common.sampling import Sampling
from triolet.server.engine.options import EngineOptions
from triolet.server.text.prompts import PromptEncoder
from triolet.server.text.tokenizer_files import load_tokenizer


def read_model(
    name: str, options: EngineOptions
) -> tuple[Path, Callable[..., AbstractContextManager[Runner]], PromptEncoder, GenerationDefaults]:
    """Its folder, the function that loads its weights, its tokenizer and its defaults."""
    # Here, so that the seconds which torch takes to import are not spent on the event loop.
    from triolet.model.checkpoint.locate import find_checkpoint
    from triolet.model.runtime.loader import fetch_weights, open_runner

    checkpoint = find_checkpoint(name, options)
    folder, tokenizer = checkpoint.folder, None
    if checkpoint.has_tokenizer:
        tokenizer = load_tokenizer(folder, options.chat_template)
    defaults = read_defaults(folder, tokenizer.eos_token_id if tokenizer else None)
    try:
        Sampling(**defaults.sampling)
    except RequestError as error:
        raise LoadError(f"in the generation config of {folder}, {error}") from None
    encoder = PromptEncoder(tokenizer, options.tool_call_parser, options.reasoning_parser)
    encoder.log_formats()
    defaults = attrs.evolve(defaults, end_tokens=defaults.end_tokens | encoder.end_tokens)
    # Last, so that nobody downloads a model only to have it refused.
    size = options.tensor_parallel_size
    member = from_torchrun(size) or Membership(size=size, local_size=size)
    fetch_weights(checkpoint, options, member)
    return folder, partial(open_runner, checkpoint, options), encoder, defaults
