"""Several models on one command line: which flags go to which, and their names."""

import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import click

from triolet.server.cli.flags import flags_of, options_from
from triolet.server.cli.spellings import SPELLINGS, Forgiving
from triolet.server.engine.options import EngineOptions

# These describe one checkpoint, so they go to the first model alone.
FIRST_ONLY = (
    "served_model_name",
    "revision",
    "model_impl",
    "chat_template",
    "tool_call_parser",
    "reasoning_parser",
    "quantization",
    "tensor_parallel_size",
    "max_model_len",
    "kv_cache_tokens",
    "kv_cache_dtype",
    "mm_processor_kwargs",
    "lora_modules",
    "speculative_model",
)
_NAME_FLAG, _ADAPTER_FLAG = "--served-model-name", "--lora-modules"


class WithNames(Forgiving):
    """As in vLLM, all the words after --served-model-name are names, if a model came first.
    And one --lora-modules may be followed by several adapters."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        args = list(_with_a_flag_for_each_adapter(args))
        flags = [at for at, word in enumerate(args) if _respelled(word) == _NAME_FLAG]
        more: list[str] = []
        if flags and self._has_a_model(args[: flags[-1]]):
            first = flags[-1] + 2
            more = list(takewhile(lambda word: not word.startswith("-"), args[first:]))
            args = args[:first] + args[first + len(more) :]
        rest = super().parse_args(ctx, args)
        if more:
            ctx.params["served_model_name"] = (ctx.params["served_model_name"], *more)
        return rest

    def _has_a_model(self, words: list[str]) -> bool:
        options = [each for each in self.params if isinstance(each, click.Option)]
        with_value = {flag for each in options if not each.is_flag for flag in each.opts}
        return any(
            not word.startswith("-") and _respelled(before) not in with_value
            for before, word in pairwise(["", *words])
        )


def _with_a_flag_for_each_adapter(words: Sequence[str]) -> Iterator[str]:
    follows_adapter = False
    for before, word in pairwise(["", *words]):
        is_another = follows_adapter and re.match(r"[^-\s][^\s]*=|{", word) is not None
        yield from (_ADAPTER_FLAG, word) if is_another else (word,)
        follows_adapter = is_another or _respelled(before) == _ADAPTER_FLAG


def _respelled(word: str) -> str:
    return SPELLINGS.get(word := word.replace("_", "-"), word)


@click.command(cls=WithNames, add_help_option=False)
@click.argument("model")
@flags_of(EngineOptions)
def _one_model(**_: Any) -> None:
    """Parses a model that is quoted together with flags of its own."""


def models_from(given: Sequence[str], flags: Mapping[str, Any]) -> list[tuple[str, EngineOptions]]:
    models = []
    for index, model in enumerate(given):
        own = {name: flags[name] for name in flags if not index or name not in FIRST_ONLY}
        if " -" in model and not Path(model).expanduser().exists():
            try:
                quoted = _one_model.make_context("MODEL", shlex.split(model)).params
            except ValueError as error:
                raise click.UsageError(f"{model!r} cannot be split into words: {error}") from error
            own |= {name: value for name, value in quoted.items() if value is not None}
            model = quoted["model"]
        models.append((model, options_from(EngineOptions, own)))
    names = [name for model, options in models for name in options.names_of(model)]
    names += [name for _, options in models for name, _ in options.lora_modules]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise click.UsageError(f"two models are named {repeated[0]!r}; give one a {_NAME_FLAG}")
    return models
