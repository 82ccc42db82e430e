"""Every way in which a request can fail, before any dialect has serialized it."""

import logging
import traceback
from typing import Literal

from triolet.server.common.errors import (
    EngineError,
    GenerationError,
    GrammarError,
    OverloadedError,
    RequestError,
)

logger = logging.getLogger("triolet.api")

Cause = Literal[
    "completed", "disconnected", "stalled", "timeout", "overloaded", "shutdown", "rejected", "error"
]


class ApiError(Exception):
    """An HTTP error: its status, its message, and the outcome that the log gives it."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        param: str | None = None,
        code: str | None = None,
        cause: Cause = "rejected",
    ) -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.param = param
        self.code = code
        self.cause = cause


def overloaded(message: str) -> ApiError:
    return ApiError(503, message, code="overloaded", cause="overloaded")


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down", cause="shutdown")


def api_error_of(error: Exception) -> ApiError:
    match error:
        case ApiError():
            # A copy: a traceback would keep the request's body alive for as long as its record.
            return ApiError(
                error.status, error.message, param=error.param, code=error.code, cause=error.cause
            )
        case RequestError():
            return ApiError(400, str(error), param=error.param, code=error.code)
        case OverloadedError():
            return overloaded(str(error))
        case EngineError():
            return ApiError(503, str(error), code="engine_failed", cause="error")
        case GrammarError():
            return ApiError(400, str(error), code="grammar_failed")
        case GenerationError():
            return ApiError(500, str(error), code="generation_failed", cause="error")
        case ExceptionGroup():
            return api_error_of(error.exceptions[0])
    # Frames only: an exception's message may quote a prompt, or forge a log line with one.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("Unexpected %s in\n%s", type(error).__name__, frames.rstrip())
    message = f"The server failed with {type(error).__name__}; its log says where."
    return ApiError(500, message, code="internal_error", cause="error")
