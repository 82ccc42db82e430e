"""Takes the command lines of vLLM, LMDeploy and llama-server, as far as they mean the same here."""

import difflib
import re
import shlex
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from os.path import exists, expanduser
from typing import Any

import attrs
import click

from triolet.server.cli.other_flags import NOT_NEEDED, UNSUPPORTED

SPELLINGS = {
    "-tp": "--tensor-parallel-size",
    "-pp": "--pipeline-parallel-size",
    "-dp": "--data-parallel-size",
    "-q": "--quantization",
    # LMDeploy
    "--tp": "--tensor-parallel-size",
    "--server-name": "--host",
    "--server-port": "--port",
    "--model-name": "--served-model-name",
    "--session-len": "--max-model-len",
    "--max-batch-size": "--max-num-seqs",
    "--max-prefill-token-num": "--max-num-batched-tokens",
    "--eager-mode": "--enforce-eager",
    "--adapters": "--lora-modules",
    "--api-keys": "--api-key",
    "--allow-origins": "--allowed-origins",
    # llama-server
    **dict.fromkeys(["-a", "--alias"], "--served-model-name"),
    **dict.fromkeys(["-np", "--parallel"], "--max-num-seqs"),
    **dict.fromkeys(["-md", "--model-draft", "--spec-draft-model"], "--speculative-model"),
    **dict.fromkeys(["--draft-max", "--spec-draft-n-max"], "--num-speculative-tokens"),
    **dict.fromkeys(["-n", "--predict", "--n-predict"], "--max-tokens"),
    **dict.fromkeys(["-ngl", "--gpu-layers"], "--n-gpu-layers"),
    "--chat-template-file": "--chat-template",
    "--ssl-cert-file": "--ssl-certfile",
    "--ssl-key-file": "--ssl-keyfile",
    "--cors-origins": "--allowed-origins",
    "--temp": "--temperature",
    "--repeat-penalty": "--repetition-penalty",
    "-s": "--seed",
    "-c": "--ctx-size",
    "-t": "--threads",
    "-fa": "--flash-attn",
}
_VALUE_SPELLINGS = {
    ("--dtype", "half"): "float16",
    ("--dtype", "float"): "float32",
    ("--kv-cache-dtype", "fp8_e4m3"): "fp8",
}
_HUB_FLAGS = "-hf", "-hfr", "--hf-repo"
MODEL_FLAGS = "--model", "-m", *_HUB_FLAGS
_SWITCH_VALUES = "on", "off", "auto", "true", "false", "1", "0"


@attrs.frozen
class _Rule:
    flag: str
    takes_value: bool
    values: str  # a pattern; empty for any value
    advice: str
    is_harmless: bool


_RULES = [
    _Rule(flag, bool(equals), values, f"is {verdict}: {reason}", table is NOT_NEEDED)
    for verdict, table in (("not needed", NOT_NEEDED), ("not supported", UNSUPPORTED))
    for reason, entries in table.items()
    for flag, equals, values in (entry.partition("=") for entry in entries.split())
]
ADVICE = {rule.flag: rule.advice for rule in _RULES if not rule.values}
_WITH_VALUE = {*MODEL_FLAGS, *(rule.flag for rule in _RULES if rule.takes_value)}


@attrs.frozen
class _Given:
    """A flag with its value, or an argument, which is a value with no flag."""

    words: tuple[str, ...]  # as they were typed
    flag: str = ""  # in our spelling
    value: str | None = None

    @property
    def typed(self) -> str:
        return self.words[0].partition("=")[0]


class Forgiving(click.Command):
    """A command that knows the other servers' flags, and their underscores."""

    def make_context(
        self, info_name: str | None, args: list[str], *rest: Any, **extra: Any
    ) -> click.Context:
        # A subclass that reads the words first must not take the 4 of --swap-space 4 for a model.
        ours, words = _flags_in(self.params), list[str]()
        for each in _split(args, ours):
            is_foreign = each.flag not in ours and each.flag not in MODEL_FLAGS
            words += ["=".join(each.words)] if is_foreign else each.words
        return super().make_context(info_name, words, *rest, **extra)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        ours = _flags_in(self.get_params(ctx))
        given = list(_split(args, ours))
        if problems := self._problems_in(given, ours):
            raise click.UsageError("\n".join(problems), ctx)
        words: list[str] = []
        for each in given:
            if (rule := _rule_for(each, ours)) is not None:
                click.echo(f"Warning: {_shown(each, rule)} {rule.advice}.", err=True)
            else:
                words += _in_our_words(each, ours)
        return super().parse_args(ctx, words)

    def _problems_in(self, given: list[_Given], ours: Mapping[str, bool]) -> list[str]:
        models = [each for each in given if each.flag in ("", *MODEL_FLAGS) and each.value]
        if any(parameter.nargs == -1 for parameter in self.params):  # so they may be quoted
            given = given + [each for model in models for each in _quoted_with(model, ours)]
        problems = [problem for each in given if (problem := _problem(each, ours))]
        if not problems and len(models) > 1:
            cause = "cannot stand beside another model; give each model as an argument."
            problems = [f"{each.typed} {cause}" for each in models if each.flag]
        return list(dict.fromkeys(problems))


def _flags_in(parameters: Sequence[click.Parameter]) -> dict[str, bool]:
    """Whether each takes a value."""
    options = [each for each in parameters if isinstance(each, click.Option)]
    return {flag: not each.is_flag for each in options for flag in each.opts + each.secondary_opts}


def _split(args: Sequence[str], ours: Mapping[str, bool]) -> Iterator[_Given]:
    words = deque(args)
    while words:
        word = words.popleft()
        typed, equals, value = word.partition("=")
        if (flag := typed.replace("_", "-")) not in ours:
            flag = SPELLINGS.get(flag, flag)
        if word == "--":
            yield _Given((word,))
            yield from (_Given((each,), value=each) for each in words)
            return
        if not _is_flag(word):
            yield _Given((word,), value=word)
        elif len(word) > 2 and ours.get(word[:2]):  # -oFILE
            yield _Given((word,), word[:2], word[2:])
        elif not equals and words and _takes(flag, words[0], ours):
            yield _Given((word, words[0]), flag, words.popleft())
        else:
            yield _Given((word,), flag, value if equals else None)


def _is_flag(word: str) -> bool:
    return re.match(r"-[^\d.]", word) is not None


def _takes(flag: str, word: str, ours: Mapping[str, bool]) -> bool:
    if flag in ours:
        return ours[flag]
    if flag == "--flash-attn":  # it once took no value, and is still written so
        return word in _SWITCH_VALUES
    return flag in _WITH_VALUE and not _is_flag(word)


def _quoted_with(model: _Given, ours: Mapping[str, bool]) -> list[_Given]:
    if model.value and " -" in model.value and not exists(expanduser(model.value)):
        with suppress(ValueError):  # reported when the model is parsed
            return list(_split(shlex.split(model.value), ours))
    return []


def _rule_for(given: _Given, ours: Mapping[str, bool]) -> _Rule | None:
    value = "on" if given.flag == "--flash-attn" and given.value is None else given.value
    for flag in (given.flag, given.flag.partition(".")[0]):  # vLLM has --config-name.key
        for rule in _RULES:
            # A flag of the command's own wins, unless the rule is about some of its values.
            if rule.flag == flag and (
                re.fullmatch(rule.values, value or "") if rule.values else flag not in ours
            ):
                return rule
    return None


def _shown(given: _Given, rule: _Rule) -> str:
    """With its value if that matters. Another may be a secret."""
    matters = given.value and any(each.values for each in _RULES if each.flag == rule.flag)
    return f"{given.typed} {given.value}" if matters else given.typed


def _problem(given: _Given, ours: Mapping[str, bool]) -> str | None:
    rule = _rule_for(given, ours)
    if rule is not None and not rule.is_harmless:
        return f"{_shown(given, rule)} {rule.advice}."
    if rule is not None and not rule.takes_value and given.value is not None:
        return f"{given.typed} takes no value."
    if given.flag in MODEL_FLAGS or (rule is not None and rule.takes_value and not rule.values):
        return None if given.value else f"{given.typed} requires a value."
    if given.typed in ("-a", "--alias") and "," in (given.value or ""):
        return f"{given.typed} takes one name; give several as --served-model-name A B."
    if rule is not None or not given.flag or given.flag in ours:
        return None
    alike = difflib.get_close_matches(given.flag, ours, n=1, cutoff=0.8)
    return f"No such option: {given.typed}." + "".join(f" Did you mean {each}?" for each in alike)


def _in_our_words(given: _Given, ours: Mapping[str, bool]) -> Sequence[str]:
    if given.value is None or not given.flag:
        return [given.flag] if given.flag else given.words
    if given.flag in _HUB_FLAGS and ":" not in given.value:
        return [f"{given.value}:Q4_K_M"]  # llama-server's default
    if given.flag in MODEL_FLAGS:
        return [given.value]
    value = _VALUE_SPELLINGS.get((given.flag, given.value), given.value)
    return [given.flag, value] if ours[given.flag] else [f"{given.flag}={value}"]
