"""What a caller of the engine can catch."""


class RequestError(ValueError):
    """The request cannot be served as written. No other request is affected."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.param = param
        self.code = code


def invalid(param: str, problem: str) -> RequestError:
    return RequestError(f"{param} {problem}.", param)


class OverloadedError(Exception):
    """The queue is full. The same request may succeed later."""


class GenerationError(Exception):
    """A generation ended without finishing."""


class GrammarError(GenerationError):
    """The request's own grammar or forbidden tokens led to a dead end, or past a limit."""


class EngineError(GenerationError):
    """The engine has died or closed, and will serve nothing more."""
