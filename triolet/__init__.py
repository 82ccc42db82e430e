"""An LLM inference server and library in which a request cannot outlive its caller."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triolet import aio as aio
    from triolet import blocking as blocking
    from triolet.model.errors import LoadError
    from triolet.scheduler.batch import Statistics
    from triolet.server.common.errors import (
        EngineError,
        GenerationError,
        OverloadedError,
        RequestError,
    )
    from triolet.server.common.logprobs import Logprob
    from triolet.server.common.output import Chunk, PartialReply, Reply, ToolCall, Usage
    from triolet.server.common.sampling import Sampling
    from triolet.server.engine.engine import Engine, open_engine
    from triolet.server.engine.generation import Generation
    from triolet.server.engine.pooling import Ranked
    from triolet.server.serve import create_app, serve
    from triolet.server.text.chat import Chat

    __version__: str

# Each is imported on first use. So embedding the engine imports neither Quart nor Hypercorn, and
# the processes that compile grammars start quickly, with no threads.
_MODULES = {
    "model.errors": ["LoadError"],
    "scheduler.batch": ["Statistics"],
    "server.text.chat": ["Chat"],
    "server.engine.engine": ["Engine", "open_engine"],
    "server.common.errors": ["EngineError", "GenerationError", "OverloadedError", "RequestError"],
    "server.engine.generation": ["Generation"],
    "server.engine.pooling": ["Ranked"],
    "server.common.logprobs": ["Logprob"],
    "server.common.output": ["Chunk", "PartialReply", "Reply", "ToolCall", "Usage"],
    "server.common.sampling": ["Sampling"],
    "server.serve": ["create_app", "serve"],
}
_FRONTS = "aio", "blocking"

__all__ = [
    "Chat",
    "Chunk",
    "Engine",
    "EngineError",
    "Generation",
    "GenerationError",
    "LoadError",
    "Logprob",
    "OverloadedError",
    "PartialReply",
    "Ranked",
    "Reply",
    "RequestError",
    "Sampling",
    "Statistics",
    "ToolCall",
    "Usage",
    "create_app",
    "open_engine",
    "serve",
]


def _find(name: str) -> Any:
    if name in _FRONTS:
        return import_module(f"triolet.{name}")
    if name == "__version__":
        return import_module("triolet.version").installed_version()
    for module, names in _MODULES.items():
        if name in names:
            return globals().setdefault(name, getattr(import_module(f"triolet.{module}"), name))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


if not TYPE_CHECKING:  # or a type checker would accept any name
    __getattr__ = _find


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_FRONTS, "__version__"})
