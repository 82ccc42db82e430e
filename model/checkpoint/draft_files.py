"""Finds the model that drafts for another, and checks that the two have the same tokens."""

from typing import Any

import attrs

from triolet.model.checkpoint.locate import Checkpoint, find_checkpoint
from triolet.model.errors import LoadError
from triolet.model.options import ModelOptions


def draft_options(served: ModelOptions) -> ModelOptions:
    """Those that describe the device carry over, and those that describe a checkpoint do not."""
    names = "dtype", "device", "kernels", "load_format", "deterministic", "enforce_eager"
    shared = {name: getattr(served, name) for name in names}
    return ModelOptions(**shared, speculative="off", language_model_only=True)


def find_draft(served: Checkpoint, options: ModelOptions) -> Checkpoint:
    assert options.speculative_model is not None
    if served.is_encoder:
        raise LoadError("--speculative-model cannot apply: this model does not generate")
    try:
        draft = find_checkpoint(str(options.speculative_model), draft_options(options))
    except LoadError as error:
        raise draft_error(options, str(error)) from error
    if draft.is_encoder:
        raise draft_error(options, "it does not generate")
    return attrs.evolve(draft, pipeline=None)


def draft_error(options: ModelOptions, cause: str) -> LoadError:
    return LoadError(f"the draft model {options.speculative_model}: {cause}")


def _spellings(tokenizer: Any) -> dict[int, str]:
    """Without those that llama.cpp's converter makes up, to fill a padded embedding."""
    return {i: text for text, i in tokenizer.get_vocab().items() if text != f"[PAD{i}]"}


def check_same_tokens(served: Any, draft: Any, options: ModelOptions) -> None:
    """Given two tokenizers. Models of one family may differ in the tokens that they added."""
    ours, theirs = _spellings(served), _spellings(draft)
    added, drafts_added = served.added_tokens_decoder, draft.added_tokens_decoder
    for token in sorted(ours.keys() | theirs.keys()):
        is_ordinary = token in ours and token not in added
        is_ordinary |= token in theirs and token not in drafts_added
        if is_ordinary and ours.get(token) != theirs.get(token):
            both = f"{theirs.get(token)!r:.40} to it, and {ours.get(token)!r:.40} to the served one"
            raise draft_error(options, f"it has another tokenizer: token {token} is {both}")
