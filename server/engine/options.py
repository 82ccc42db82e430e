"""The engine's options. Each is a keyword of `open_engine` and a flag of the command line."""

from collections.abc import Sequence

import attrs

from triolet.model.options import ModelOptions
from triolet.model.validators import Validator, integer, must_be, option, positive
from triolet.server.text.formats.named import CALL_PARSERS, REASONING_PARSERS


def _among(names: tuple[str, ...]) -> Validator:
    return must_be(f"one of {', '.join(names)}", attrs.validators.in_(names))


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
        hosts = given.split(",") if isinstance(given, str) else given
        return frozenset(host.strip().lower() for host in hosts)

    def names_of(self, model: str) -> tuple[str, ...]:
        given = self.served_model_name or model
        return (given,) if isinstance(given, str) else tuple(dict.fromkeys(given))
