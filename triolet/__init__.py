"""An LLM inference server and library in which a request cannot outlive its caller."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from triolet.model.errors import LoadError
from triolet.scheduler.batch import Statistics
from triolet.server.engine.chat import Chat
from triolet.server.engine.engine import Engine, open_engine
from triolet.server.engine.errors import (
    EngineError,
    GenerationError,
    OverloadedError,
    RequestError,
)
from triolet.server.engine.generation import Generation
from triolet.server.engine.output import Chunk, Logprob, Reply, ToolCall, Usage
from triolet.server.engine.sampling import Sampling

if TYPE_CHECKING:
    from triolet.server.api.app import create_app
    from triolet.server.serve import serve

# Imported on first use, so that embedding the engine imports neither Quart nor Hypercorn.
_LAZY = {"create_app": "triolet.server.api.app", "serve": "triolet.server.serve"}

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


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
