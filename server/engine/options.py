"""The engine's options. Each is a keyword of `open_engine` and a flag of the command line."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from triolet.model.options import ModelOptions
from triolet.model.validators import Validator, integer, must_be, option, positive
from triolet.server.engine.defaults import GenerationOverrides, json_object
from triolet.server.text.formats.named import CALL_PARSERS, REASONING_PARSERS


def _among(names: tuple[str, ...]) -> Validator:
    return must_be(f"one of {', '.join(names)}", attrs.validators.in_(names))


def _readable_by(read: Callable[[Any, str], object]) -> Validator:
    def validate(_: object, field: "attrs.Attribute[Any]", given: object) -> None:
        read(given, field.name)

    return validate


def _names(_: object, __: object, given: Sequence[str]) -> None:
    if not isinstance(given, Sequence) or not all(isinstance(name, str) for name in given):
        raise TypeError


@attrs.frozen(kw_only=True)
class EngineOptions(ModelOptions):
    served_model_name: str | Sequence[str] | None = option(
        None,
        "The model's names in the API; replies have the first. Default: MODEL.",
        must_be("a name, or a list of names", _names),
    )
    chat_template: str | None = option(
        None, "A Jinja chat template, or a file that holds one, in place of the model's."
    )
    default_chat_template_kwargs: str | Mapping[str, Any] | None = option(
        None,
        "Arguments of the chat template, as JSON, for requests that do not give them.",
        _readable_by(json_object),
    )
    override_generation_config: str | Mapping[str, Any] | None = option(
        None,
        'Default sampling in place of the checkpoint\'s, as JSON: {"temperature": 0.2}.',
        _readable_by(GenerationOverrides.read),
    )
    tool_call_parser: str = option(
        "auto",
        "How the model writes tool calls. Default: as its template does.",
        _among(CALL_PARSERS),
    )
    reasoning_parser: str = option(
        "auto",
        "How the model marks reasoning. Default: as its template does.",
        _among(REASONING_PARSERS),
    )
    auto_truncate: bool = option(
        False, "Cut a text that is too long to embed, rerank or classify, and do not refuse it."
    )
    allowed_media_domains: str | Sequence[str] | None = option(
        None,
        "Hosts from which the server fetches images, comma-separated. Default: none.",
        must_be("a host, or a list of hosts", _names),
    )
    max_queued_requests: int = option(
        4096, "Sequences that may wait beyond --max-num-seqs before more are refused.", integer(0)
    )
    step_timeout: float = option(
        60.0,
        "Seconds after which a step counts as frozen and the engine is given up. "
        "The engine is unhealthy after a quarter of this.",
        positive(),
    )

    @property
    def media_hosts(self) -> frozenset[str]:
        given = self.allowed_media_domains or ()
        hosts = (given if isinstance(given, str) else ",".join(given)).split(",")
        return frozenset(host.strip().lower() for host in hosts) - {""}

    @property
    def template_defaults(self) -> dict[str, Any]:
        return json_object(self.default_chat_template_kwargs, "default_chat_template_kwargs")

    @property
    def generation_overrides(self) -> GenerationOverrides:
        given = self.override_generation_config
        return GenerationOverrides.read(given, "override_generation_config")

    def names_of(self, model: str) -> tuple[str, ...]:
        given = self.served_model_name or model
        return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))
