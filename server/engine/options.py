"""The engine's options. Each is a keyword of `open_engine` and a flag of the command line."""

import attrs

from triolet.model.options import ModelOptions
from triolet.model.validators import Validator, integer, must_be, option, positive
from triolet.server.text.formats.named import CALL_PARSERS, REASONING_PARSERS


def _among(names: tuple[str, ...]) -> Validator:
    return must_be(f"one of {', '.join(names)}", attrs.validators.in_(names))


@attrs.frozen(kw_only=True)
class EngineOptions(ModelOptions):
    served_model_name: str | None = option(None, "The model's name in the API. Default: MODEL.")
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
    max_queued_requests: int = option(
        4096, "Sequences that may wait beyond --max-num-seqs before more are refused.", integer(0)
    )
    step_timeout: float = option(
        60.0,
        "Seconds after which a step counts as frozen and the engine is given up. "
        "The engine is unhealthy after a quarter of this.",
        positive(),
    )
