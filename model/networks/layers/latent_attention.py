"""DeepSeek's multi-head latent attention (MLA), with its up-projections absorbed."""

from typing import Any

import attrs
import torch
from torch import Tensor

from triolet.kernels.interface import Attention, BatchLayout, Norm, Routing
from triolet.model.networks.step import Projection, Step


@attrs.frozen(kw_only=True)
class LatentAttention:
    """The cache holds a token's latent and its rotated key, which all heads share.

    A head's keys and values are products of the latents, and are never made. Instead its query is
    taken into the latents' space, and what it attends to is taken back out.
    """

    query_down: tuple[Projection, Norm] | None
    plain_queries: Projection
    rotated_queries: Projection
    kv_down: Projection
    key_up: Projection  # transposed. Here and in `value_up`, each head is packed as an expert
    value_up: Projection
    attention: Attention
    out: Projection

    @property
    def cache_spec(self) -> Attention:
        return self.attention

    def forward(self, step: Step, hidden: Tensor, layout: BatchLayout, cache: Any) -> None:
        kernels, attention, layout = step.kernels, self.attention, layout.of(self.attention)
        rows, heads, rank = step.rows, attention.heads, attention.latent
        by_head = _route_by_head(step, heads)

        latents = step.linear("latents", hidden, self.kv_down)  # [rows, rotated + rank]
        kernels.store_latents(latents, attention, layout, cache)

        source = hidden
        if self.query_down is not None:
            down, norm = self.query_down
            source = step.linear("query latents", hidden, down)  # [rows, query rank]
            kernels.norm(source, source, norm)
        plain = step.linear("plain queries", source, self.plain_queries).view(rows * heads, -1)
        rotated = step.linear("rotated", source, self.rotated_queries).view(rows * heads, -1)
        queries = step.buffer("queries", attention.head_size, each=heads)
        kernels.add(queries[:, :-rank], rotated, None)
        step.linear(queries[:, -rank:], plain, self.key_up, by_head)
        queries = queries.view(rows, -1)  # [rows, heads * (rotated + rank)]
        kernels.rotate_and_store(queries, attention, layout, cache)

        attended = step.buffer("attended", heads * rank)
        kernels.attend(attended, queries, attention, layout, cache)  # [rows, heads * rank]
        values = step.linear("values", attended.view(-1, rank), self.value_up, by_head)
        step.linear(hidden, values.view(rows, -1), self.out)  # from [rows, heads * value size]
        step.all_reduce(hidden)


def _route_by_head(step: Step, heads: int) -> Routing:
    """Sends each row to every head, in order."""
    routing, rows = step.routing("head", heads, heads), step.rows

    def fill() -> None:
        counting = torch.arange(max(rows, heads + 1), device=routing.pairs.device)
        routing.experts.copy_(counting[:heads])
        routing.pairs.view(heads, rows).copy_(counting[:heads, None] + heads * counting[:rows])
        routing.starts.copy_(rows * counting[: heads + 1])

    step.call_once("route by head", fill)
    return routing
