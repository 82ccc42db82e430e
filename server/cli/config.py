"""`--config FILE.yaml`: turns a file's keys into flags, which are then parsed like any others."""

import difflib
import json
import re
import shlex
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import attrs
import click

from triolet.server.cli.flags import JSON
from triolet.server.cli.models import FIRST_ONLY, WithNames, has_flags, one_model, respelled
from triolet.server.cli.spellings import ADVICE
from triolet.server.cli.yaml_file import ConfigError, Value, read_yaml, shown_key

CONFIG, MODEL, MODELS = "--config", "--model", "--models"
_PLACES = "triolet.config"  # in a context: each flag that a file gave, and where
_VARIABLE = re.compile(r"\$\{[^{}]*\}|\A\$[A-Z_][A-Z0-9_]*\Z")
_PROMPT_TEXT = ("--chat-template", "--default-chat-template-kwargs")  # which may mean its ${x}

config_option = click.option(
    CONFIG,
    multiple=True,
    expose_value=False,
    metavar="FILE",
    help="A YAML file of these flags, and of models. The command line wins. May repeat.",
)


@attrs.frozen
class _Setting:
    flag: str  # its first spelling, which is the same for --x and --no-x
    words: list[str] = attrs.field(repr=False)
    where: str


@attrs.frozen
class _Model:
    name: str
    settings: list[_Setting] = attrs.Factory(list)
    typed: str | None = None  # its word of the command line, if that has flags too


class Configurable(WithNames):
    """A command with `config_option`, whose MODEL argument a file may give."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        given = [(flag, value) for flag, value, _ in self.split(args) if flag is not None]
        paths = [value for flag, value in given if flag == CONFIG and value is not None]
        settings, models = _read_files(paths, self)
        options = self.options()
        typed = {options[flag].opts[0] if flag in options else flag for flag, _ in given}
        used = [each for each in settings if each.flag not in typed]
        ctx.meta[_PLACES] = used
        words = [word for each in used for word in each.words]
        # --config comes between, so that the file's last flag cannot take a model as its value.
        words += [f"{CONFIG}={path}" for path in paths[:1]]
        with _naming_the_file(ctx):
            rest = self.parse_words(ctx, words + args, has_a_model=bool(models))
        if named := ctx.params.get("model"):
            models = [_with_its_settings(word, models) for word in named]
        elif not models and not ctx.resilient_parsing:
            raise click.UsageError("Missing argument 'MODEL...'.", ctx)
        quoted = []
        for index, model in enumerate(models):
            own = [each for each in model.settings if not _is_overruled(each, typed, index)]
            used += own
            quoted.append(_quoted(model, own))
        ctx.params["model"] = tuple(quoted)
        return rest

    def invoke(self, ctx: click.Context) -> Any:
        with _naming_the_file(ctx):
            return super().invoke(ctx)


@contextmanager
def _naming_the_file(ctx: click.Context) -> Iterator[None]:
    """An error about a flag that nobody typed says where it came from."""
    try:
        yield
    except click.ClickException as error:
        message = error.format_message()
        named = re.findall(r"--[-\w]+", message)
        places = [
            f"{each.where} sets {each.flag[2:]}."
            for each in ctx.meta.get(_PLACES, ())
            if each.flag in named
        ]
        if not places:
            raise
        raise ConfigError("\n".join([message, *dict.fromkeys(places)])) from error


def _is_overruled(setting: _Setting, typed: set[str], index: int) -> bool:
    """Whether the command line has that flag, and it reaches the model at that index."""
    is_for_the_first = setting.flag[2:].replace("-", "_") in FIRST_ONLY
    return setting.flag in typed and not (index and is_for_the_first)


def _with_its_settings(word: str, listed: Sequence[_Model]) -> _Model:
    """A model of the command line. The flags that are quoted with it replace the file's."""
    by_name = {each.name: each for each in reversed(listed)}
    if word in by_name or not has_flags(word):
        return by_name.get(word, _Model(word))
    try:
        given = list(one_model.split(shlex.split(word)))
    except ValueError:  # reported when the model is parsed
        return _Model(word)
    name = next((value for flag, value, _ in given if flag is None and value), word)
    options = one_model.options()
    typed = {options[flag].opts[0] if flag in options else flag for flag, _, _ in given}
    settings = by_name.get(name, _Model(name)).settings
    return _Model(name, [each for each in settings if each.flag not in typed], word)


def _quoted(model: _Model, settings: list[_Setting]) -> str:
    """As one would quote a model with flags of its own."""
    words = [word.partition("=") for each in settings for word in each.words]
    flags = [flag + (equals and equals + shlex.quote(value)) for flag, equals, value in words]
    if model.typed is not None:
        return " ".join([model.typed, *flags])
    return " ".join([shlex.quote(model.name), *flags]) if flags else model.name


def _read_files(paths: Sequence[str], command: WithNames) -> tuple[list[_Setting], list[_Model]]:
    """A later file's keys replace an earlier one's."""
    settings: dict[str, _Setting] = {}
    models: list[_Model] = []
    for path in paths:
        if (whole := read_yaml(path)) is None:
            continue
        entries = _entries(whole, "the file must have keys with values, such as `port: 8000`")
        if MODEL in entries and MODELS in entries:
            raise entries[MODELS][1].error("give model or models, not both")
        if MODEL in entries:
            models = [_Model(_text(*entries.pop(MODEL)))]
        elif MODELS in entries:
            models = _models(entries.pop(MODELS)[1], command)
        settings |= {each.flag: each for each in _settings(entries, command, command)}
    return list(settings.values()), models


def _flag_of(key: str) -> str:
    return respelled(f"--{key.removeprefix('--')}")


def _entries(mapping: Value, otherwise: str) -> dict[str, tuple[str, Value]]:
    """By its flag, each key as it was written, and its value."""
    if not isinstance(mapping.content, dict):
        raise mapping.error(otherwise)
    entries: dict[str, tuple[str, Value]] = {}
    for key, value in mapping.content.items():
        if (flag := _flag_of(key)) in entries:
            raise value.error(f"{shown_key(key)} repeats {shown_key(entries[flag][0])}")
        entries[flag] = key, value
    return entries


def _models(listed: Value, command: WithNames) -> list[_Model]:
    wanted = "models must be a list, in which each item starts as `- model: NAME`"
    if not isinstance(listed.content, list) or not listed.content:
        raise listed.error(wanted)
    models = []
    for item in listed.content:
        if isinstance(item.content, str):
            models.append(_Model(_text("model", item)))
        elif MODEL in (entries := _entries(item, wanted)):
            name = _text(*entries.pop(MODEL))
            models.append(_Model(name, _settings(entries, one_model, command)))
        else:
            raise item.error(wanted)
    return models


def _settings(
    entries: Mapping[str, tuple[str, Value]], command: WithNames, whole: WithNames
) -> list[_Setting]:
    options, settings = command.options(), dict[str, _Setting]()
    for flag, (key, value) in entries.items():
        if flag == CONFIG:
            raise value.error("a file cannot name another; repeat --config")
        if (option := options.get(flag)) is not None:
            flag, words = option.opts[0], _words(option, flag, key, value)
        elif flag in whole.options():
            raise value.error(f"{key} applies to the whole server; move it out of models")
        elif flag in ADVICE:
            words = _foreign_words(flag, value)
        else:
            close = difflib.get_close_matches(flag, [*options, MODEL, MODELS], 1, 0.8)
            advice = f"; did you mean {close[0][2:]}?" if close else ""
            raise value.error(f"there is no setting named {shown_key(key)}{advice}")
        if flag in settings:
            raise value.error(f"{key} repeats {flag[2:]}")
        settings[flag] = _Setting(flag, words, value.where)
    return list(settings.values())


def _words(option: click.Option, flag: str, key: str, value: Value) -> list[str]:
    # Only a key may not be null: a template that failed to fill it in must not open the server.
    if value.kind == "null" and value.content and flag != "--api-key":
        return []
    if option.is_flag:
        if value.truth is None:
            raise value.error(f"{key} must be true or false")
        is_on = value.truth == (flag in option.opts)
        return option.opts[:1] if is_on else option.secondary_opts[:1]
    if option.metavar == JSON and not isinstance(value.content, str):
        texts = [json.dumps(value.as_json())]
    elif flag == "--lora-modules":
        texts = _adapters(key, value)
    elif option.multiple and isinstance(value.content, list):
        texts = [_text(key, each) for each in value.content]
    else:
        texts = [_text(key, value)]
    if not texts and flag == "--api-key":
        raise value.error(f"{key} has no keys; leave it out for a server that anyone may call")
    return [f"{flag}={text}" for text in texts]


def _adapters(key: str, value: Value) -> list[str]:
    """Each is NAME=PATH, `NAME: PATH`, or vLLM's object with a name and a path."""
    if isinstance(value.content, list):
        return [text for each in value.content for text in _adapters(key, each)]
    if isinstance(value.content, str):
        return [_text(key, value)]
    if {"name", "path"} <= value.content.keys():
        return [json.dumps({part: _text(key, value.content[part]) for part in ("name", "path")})]
    return [f"{name}={_text(key, path)}" for name, path in value.content.items()]


def _foreign_words(flag: str, value: Value) -> list[str]:
    """Another server's flag, for `Forgiving` to warn of or to refuse."""
    if value.kind == "null":
        return []
    if value.kind == "bool":
        opposite = f"--no-{flag[2:]}"
        return [flag] if value.truth else [opposite] if opposite in ADVICE else []
    text = value.content if isinstance(value.content, str) else json.dumps(value.as_json())
    return [f"{flag}={text}"]


def _text(key: str, value: Value) -> str:
    if not isinstance(value.content, str):
        kind = "list" if isinstance(value.content, list) else "mapping"
        raise value.error(f"{key} takes a single value here, not a {kind}")
    if value.kind == "null":
        raise value.error(f"{key} has no value")
    find = _VARIABLE.fullmatch if _flag_of(key) in _PROMPT_TEXT else _VARIABLE.search
    if find(value.content):
        raise value.error(f"{key} names a variable, and those are not expanded; use its flag")
    # A block, written with | or >, ends with a line break that a name or a key must not have.
    text = value.content
    return text if "\n" in text.rstrip("\n") else text.rstrip("\n")
