"""The engine's options. Each is a keyword of `open_engine` and a flag of the command line."""

import attrs

from triolet.model.options import ModelOptions
from triolet.model.validators import integer, option, positive


@attrs.frozen(kw_only=True)
class EngineOptions(ModelOptions):
    served_model_name: str | None = option(None, "The model's name in the API. Default: MODEL.")
    chat_template: str | None = option(
        None, "A Jinja chat template, or a file that holds one, in place of the model's."
    )
    tool_call_parser: str = option(
        "auto", "How the model writes tool calls. Default: as its template does."
    )
    reasoning_parser: str = option(
        "auto", "How the model marks reasoning. Default: as its template does."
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
