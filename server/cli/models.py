"""Several models on one command line: which flags go to which, and their names."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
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
    "default_chat_template_kwargs",
    "override_generation_config",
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
_NAME_FLAG, _ADAPTER_FLAG, _KEY_FLAG = "--served-model-name", "--lora-modules", "--api-key"
_HOST_FLAG = "--allowed-media-domains"
_KEY_OR_MODEL = (
    f"a word after {_KEY_FLAG} could be a key or a model. Put the models first, and give a key "
    f"that looks like a path its own {_KEY_FLAG}."
)


class WithNames(Forgiving):
    """As in vLLM, all the words after --served-model-name, --api-key or --allowed-media-domains
    are its values, if a model came first. And one --lora-modules may take several adapters."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        return self.parse_words(ctx, args, has_a_model=False)

    def parse_words(self, ctx: click.Context, args: list[str], has_a_model: bool) -> list[str]:
        words: list[str] = []
        last = before = None
        most_models, is_after_a_key = int(not has_a_model), False
        for flag, value, typed in self.split(args):
            if flag is not None:
                # An unset variable leaves a flag to take the next flag as its value.
                last = flag if len(typed) == 2 and not str(value).startswith("--") else None
                has_a_model |= flag == "--model"
            elif last is not None and _continues(last, typed[0], has_a_model):
                typed = [last, *typed]
            else:
                is_after_a_key |= before == _KEY_FLAG
                last, has_a_model = None, True
            words += typed
            before = flag
        rest = super().parse_args(ctx, words)
        # A key that was taken for a model would be sent to the hub, and printed.
        models = ctx.params.get("model")
        if is_after_a_key and isinstance(models, tuple) and len(models) > most_models:
            raise click.UsageError(_KEY_OR_MODEL)
        return rest

    def options(self) -> dict[str, click.Option]:
        options = [each for each in self.params if isinstance(each, click.Option)]
        return {flag: each for each in options for flag in (*each.opts, *each.secondary_opts)}

    def split(self, args: Sequence[str]) -> Iterator[tuple[str | None, str | None, list[str]]]:
        """Each flag in our spelling, its value, and its words. Other words have no flag."""
        options, words = self.options(), iter(args)
        for word in words:
            name, equals, value = word.partition("=")
            if word == "--":
                yield word, None, [word]
                yield from ((None, each, [each]) for each in words)
            elif not word.startswith("-"):
                yield None, word, [word]
            elif equals or (flag := respelled(name)) not in options or options[flag].is_flag:
                yield respelled(name), value if equals else None, [word]
            else:
                following = next(words, None)
                yield flag, following, [word] if following is None else [word, following]


def _continues(flag: str, word: str, has_a_model: bool) -> bool:
    """Whether a word that follows that flag's value is another."""
    if flag == _ADAPTER_FLAG:
        return re.match(r"[^\s]+=|{", word) is not None
    if flag == _KEY_FLAG and has_a_model and (re.search(r"[/\s]", word) or os.path.exists(word)):
        raise click.UsageError(_KEY_OR_MODEL)  # as a key, a model's name would be easy to guess
    if flag == _HOST_FLAG and ("/" in word or os.path.exists(word)):
        return False
    return flag in (_NAME_FLAG, _KEY_FLAG, _HOST_FLAG) and has_a_model


def respelled(word: str) -> str:
    return SPELLINGS.get(word := word.replace("_", "-"), word)


@click.command(cls=WithNames, add_help_option=False)
@click.argument("model")
@flags_of(EngineOptions)
def one_model(**_: Any) -> None:
    """Parses a model that is quoted together with flags of its own."""


def has_flags(model: str) -> bool:
    return " -" in model and not os.path.exists(os.path.expanduser(model))


def models_from(given: Sequence[str], flags: Mapping[str, Any]) -> list[tuple[str, EngineOptions]]:
    models = []
    for index, model in enumerate(given):
        own = {name: flags[name] for name in flags if not index or name not in FIRST_ONLY}
        if has_flags(model):
            try:
                quoted = one_model.make_context("MODEL", shlex.split(model)).params
            except ValueError as error:
                raise click.UsageError(f"{model!r} cannot be split into words: {error}") from error
            own |= {name: value for name, value in quoted.items() if value is not None}
            model = quoted["model"]
        models.append((model, options_from(EngineOptions, own)))
    names = [name for model, options in models for name in options.names_of(model)]
    names += [name for _, options in models for name, _ in options.lora_modules]
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise click.UsageError(f"two models are named {repeated[0]!r}; give one a {_NAME_FLAG}")
    return models
