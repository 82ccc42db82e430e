"""What a step may spend, and what rows cost.

The unit of cost is one row's matrix multiplications. Attention adds to that in proportion to the
row's position, so a step deep in a long context has fewer rows and takes the same time.
"""

import math

import attrs

SMALLEST_CHUNK = 16  # below this, reading the weights is most of a step's time
TILE_ROWS = 8  # the kernels are fastest on multiples of this


@attrs.define
class Budget:
    rows: int
    logit_rows: int
    cost: float

    @property
    def spent(self) -> bool:
        return self.rows <= 0 or self.cost <= 0

    def half(self, at_most: "Budget") -> "Budget":
        return Budget(
            min((self.rows + 1) // 2, at_most.rows),
            min((self.logit_rows + 1) // 2, at_most.logit_rows),
            min(self.cost / 2, at_most.cost),
        )

    def add(self, other: "Budget", times: int = 1) -> None:
        self.rows += times * other.rows
        self.logit_rows += times * other.logit_rows
        self.cost += times * other.cost


def cost_of(start: float, rows: int, attention_cost: float) -> float:
    # Reading a sequence's KV from memory takes about as long as one more row's attention.
    return rows + (rows + 1) * (start + rows / 2) * attention_cost


def rows_within(cost: float, start: int, attention_cost: float) -> int:
    """The inverse of `cost_of`, and at least 1."""
    linear, spare = 1 + (start + 0.5) * attention_cost, max(0.0, cost - start * attention_cost)
    return max(1, int(2 * spare / (linear + math.sqrt(linear**2 + 2 * attention_cost * spare))))
