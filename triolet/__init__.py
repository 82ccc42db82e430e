"""An LLM inference server and library in which a request cannot outlive its caller."""

from triolet.model.errors import LoadError
from triolet.scheduler.batch import Statistics
from triolet.server.engine.engine import Engine, open_engine
from triolet.server.engine.errors import (
    EngineError,
    GenerationError,
    OverloadedError,
    RequestError,
)
from triolet.server.engine.generation import Generation
from triolet.server.engine.output import Chunk, Logprob, Reply, Usage
from triolet.server.engine.sampling import Sampling

__all__ = [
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
    "Usage",
    "open_engine",
]
