"""Which endpoint answers each route, and which routes need no key."""

from collections.abc import Mapping
from functools import cache

from triolet.server.api.dialects.anthropic import CountTokens, Messages
from triolet.server.api.dialects.base import Endpoint
from triolet.server.api.dialects.chat import ChatCompletions
from triolet.server.api.dialects.completions import Completions
from triolet.server.api.dialects.embeddings import Embeddings
from triolet.server.api.dialects.responses import Responses
from triolet.server.api.dialects.responses_request import InputTokens
from triolet.server.api.dialects.scores import Classify, Rerank, Score
from triolet.server.api.dialects.tokenize import Detokenize, Tokenize
from triolet.server.page.files import page_files

ENDPOINTS: dict[str, type[Endpoint]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/completions": Completions,
    "/v1/responses": Responses,
    "/v1/responses/input_tokens": InputTokens,
    "/v1/messages": Messages,
    "/v1/messages/count_tokens": CountTokens,
    "/v1/embeddings": Embeddings,
    "/v1/rerank": Rerank,
    "/v2/rerank": Rerank,
    "/rerank": Rerank,
    "/v1/score": Score,
    "/score": Score,
    "/classify": Classify,
    "/tokenize": Tokenize,
    "/detokenize": Detokenize,
}


@cache
def page_paths() -> Mapping[str, str]:
    """The name of the page's file at each path. The index is at /, which its links assume."""
    return {f"/page/{name}": name for name in page_files() if name != "index.html"}


def is_unguarded(path: str) -> bool:
    """Whole paths only: a route that a program adds beside these needs the key."""
    return path in ("/", "/health", "/ready", "/metrics") or path in page_paths()
