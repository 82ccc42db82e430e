"""What a back end provides. All of a step's arithmetic goes through here.

Every operation writes into tensors that the caller allocated, and reads per-step values from
tensors too, so that a step can be captured once and replayed. Activations are contiguous,
`[rows, width]`, and of the back end's `dtype`. Indices are int32.
"""

from collections.abc import Callable, Sequence
from typing import Literal, Protocol, TypeVar

import attrs
import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from triolet.kernels.block_forms import BlockForm

BLOCK_SIZE = 16

Activation = Literal["silu", "gelu_tanh", "sigmoid", "gelu", "relu", "tanh"]

KV_CODES = {torch.int8: 127.0, torch.float8_e4m3fn: 448.0}
"""The types of a quantized KV cache, each with its largest code. Each token's key and value in each
head has a float32 scale of its own: its largest magnitude over that code."""

MatrixT = TypeVar("MatrixT")
CacheT = TypeVar("CacheT")


@attrs.frozen
class ClampedSwiglu:
    """gpt-oss's gate: g * sigmoid(alpha * g) * (u + 1), with g up to `limit` and u within it."""

    alpha: float
    limit: float


@attrs.frozen
class Quantized:
    """A matrix of `(codes - zeros) * scales`, or of `table[codes] * scales * output_scales`.

    Each `group` inputs of an output share a scale.
    """

    # [outputs, inputs], one code to an element: int8, float8_e4m3fn, or uint8 from 0 to 15 for
    # four bits, which a back end keeps two to a byte.
    codes: Tensor
    # [outputs, ceil(inputs / group)]: float16, bfloat16 or float32. With a table, also
    # float8_e4m3fn or float8_e8m0fnu, whose least value, 2**-127, a back end may take for zero.
    scales: Tensor
    group: int  # a multiple of 16, or at least the number of inputs
    zeros: Tensor | None = None  # uint8, shaped like `scales`; four-bit codes have it or a table
    # int32 [inputs]: column j of the codes multiplies x[order[j]]. Every index of x is there,
    # and may repeat, so x can be narrower than `inputs`.
    order: Tensor | None = None
    # Whether x may be rounded to 8 bits, for integer arithmetic. If so, `group` is 32, the scales
    # are float16, there is no `order`, and codes are either four bits or int8 above -128.
    rounds_inputs: bool = False
    # Whether x must be rounded as by `plain.round_to_fp8`; only for a card with FP8 tensor cores.
    # If so, the codes are float8, there is no `order`, and a group is a multiple of 128 or a row.
    fp8_inputs: bool = False
    table: tuple[int, ...] | None = None  # each four-bit code's value, from -128 to 127
    output_scales: Tensor | None = None  # float32 [outputs]; with a table, and only with one
    # If given, it says what the weights are, and x may be rounded to 8 bits. Codes are then uint8,
    # `scales` and `mins` have a column for each block, and the next two one for each group.
    blocks: BlockForm | None = None
    mins: Tensor | None = None
    sub_scales: Tensor | None = None
    sub_mins: Tensor | None = None


@attrs.frozen
class Norm:
    """RMSNorm; or LayerNorm, which also subtracts the mean, if there is a bias."""

    weight: Tensor  # float32
    eps: float
    bias: Tensor | None = None


@attrs.frozen(kw_only=True)
class Attention:
    """One layer's attention. A row of `qkv` is its query heads, key heads, then value heads."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    # float32 [positions, width]: cosines, then sines. Element i pairs with i + width / 2, and
    # elements past `width` are not rotated.
    rotary: Tensor | None = None
    query_norm: Norm | None = None  # RMSNorm of each head, before rotating
    key_norm: Norm | None = None
    window: int | None = None  # a row sees this many positions, its own included
    soft_cap: float | None = None
    value_norm: Norm | None = None  # RMSNorm of each head
    query_scales: Tensor | None = None  # float32 [positions]: multiplies queries, after rotating
    sinks: Tensor | None = None  # float32 [heads]: one more score in each softmax, with no value
    # A row of `qkv` has only its query heads. Another layer, or `store_latents`, fills the cache.
    queries_only: bool = False
    # Latent attention, which has one KV head and is `queries_only`: the cache holds only keys, and
    # a value is the last `latent` elements of its key. The elements before those are all rotated.
    latent: int = 0

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    def slides_within(self, max_length: int) -> bool:
        """Whether its blocks can leave the window, so that they come from a pool of their own."""
        return self.window is not None and self.window < max_length


@attrs.frozen(kw_only=True)
class DeltaRule:
    """One layer's gated delta rule. Its state is float32 `[value heads, key size, value size]`.

    Value head h uses key head h // (value_heads / key_heads). For each row in turn, with q and k
    divided by sqrt(their sum of squares + 1e-6), and q also by sqrt(key_size):

        state *= exp(rate * softplus(a + bias))
        state += outer(k, sigmoid(b) * (v - k @ state))
        out = q @ state
    """

    key_heads: int
    value_heads: int
    key_size: int
    value_size: int
    rates: Tensor  # float32 [value heads], negative
    biases: Tensor  # float32 [value heads]


@attrs.frozen(kw_only=True)
class StateSlots:
    """Where a step's recurrent states are. Each field is `[rows]`; padding rows have no state.

    No slot that one sequence writes is read or written by another in the same step.
    """

    sources: Tensor  # at a sequence's first row: the state before it, or -1 for zeros
    targets: Tensor  # at its last row: where the state after it goes. It may be the source
    snapshots: Tensor  # at any row: where the state after it goes as well, or -1
    # 1 at a sequence's only row if the source already includes that row. The state then stays as
    # it is, and the row's result has the same bits as it had the first time.
    repeats: Tensor


LOW_RANK_PANEL = 16


@attrs.frozen(kw_only=True)
class LowRank:
    """The linear layers that one matrix stacks, to each of which an adapter may add a term."""

    first: int  # of its layers, among `AdapterRows.places`
    bounds: Tensor  # [layers + 1]: where each layer's outputs begin, and where the last one's end
    rank: int  # the largest that any adapter has for them
    widest: int  # of the layers, in outputs


@attrs.frozen(kw_only=True)
class AdapterRows:
    """The LoRA adapters that are on the device, and the rows of a step that use each.

    An adapter's term for a layer is `x @ down @ up`. Its `[inputs, rank]` and `[rank, outputs]`
    matrices follow each other, each in panels of 16 columns: `[panels, depth, 16]`, zero-padded.
    """

    weights: Tensor  # [slots, size]: floats of 16 or 32 bits
    # [slots, layers, 2]: the rank, a multiple of 16 or else 0; and where in the slot `down` begins
    places: Tensor
    starts: Tensor  # [slots + 1]: where each slot's rows begin in `rows`
    rows: Tensor  # sorted by slot. Those outside the slots' runs have no adapter


@attrs.frozen(kw_only=True)
class BatchLayout:
    """Where a step's rows are. A sequence's rows are adjacent, at consecutive positions.

    Rows after the last sequence's are padding. Each is at position 0 of a table of its own, in a
    block that no sequence has, and nothing reads its results.
    """

    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: block * BLOCK_SIZE + offset, where the row's K and V go
    table_starts: Tensor  # [rows]: where its sequence's blocks begin in `tables`
    tables: Tensor  # the sequences' block tables, end to end
    span_starts: Tensor  # each sequence's first row, and then the last one's end, once or more
    decoding: bool = False  # every sequence has one row
    max_length: int  # a bound on positions that holds for every step
    # The same step with the slots and tables of the window pool. In those tables, a block that is
    # wholly before the window of a sequence's first row may be another's, and hold NaN.
    windowed: "BatchLayout | None" = None
    states: StateSlots | None = None
    # [rows]: attention looks ahead too, to the positions before this one, and at most as far as a
    # window reaches back. It never falls within a sequence. Not for latent attention.
    ends: Tensor | None = None
    # The rest are for the network, and no kernel reads them.
    rotary_rows: Tensor | None = None  # [rows]: in the table of angles, in place of the positions
    coordinates: Tensor | None = None  # [rows, 3]: rotary positions in time, height and width
    image_rows: Tensor | None = None  # [rows]: in the pool of encoded rows
    adapters: AdapterRows | None = None

    @property
    def for_rotating(self) -> "BatchLayout":
        """The layout to give `rotate_and_store`."""
        return self if self.rotary_rows is None else attrs.evolve(self, positions=self.rotary_rows)

    def of(self, attention: Attention) -> "BatchLayout":
        """The layout whose tables index that layer's cache."""
        slides = self.windowed is not None and attention.slides_within(self.max_length)
        return self.windowed if slides and self.windowed else self


@attrs.frozen(kw_only=True)
class RoutingRule:
    """How a router's scores become each row's experts and weights."""

    scoring: Literal["softmax", "sigmoid"] = "softmax"  # turns scores into shares
    renormalise: bool = False  # the chosen shares are scaled to sum to 1
    # Only with sigmoid. Experts are chosen by share + bias, from the `chosen_groups` of `groups`
    # equal runs whose two best have the largest sum; of equal groups, the lower.
    bias: Tensor | None = None  # float32 [experts]
    groups: int = 1
    chosen_groups: int = 1
    scales: Tensor | None = None  # float32 [experts]: multiplies the weights, last of all


@attrs.frozen(kw_only=True)
class Routing:
    """Which experts each row goes to. Pair `row * chosen + j` is a row's j-th choice."""

    experts: Tensor  # [rows, chosen], best first; of equals, the lower index
    weights: Tensor  # float32 [rows, chosen]
    pairs: Tensor  # [rows * chosen]: every pair, sorted by expert, and then rising
    starts: Tensor  # [experts + 1]: where each expert's pairs begin in `pairs`


ROW_PLAN = np.dtype(
    [
        ("temperature", np.float32),  # 0 takes the first of the largest logits
        ("top_k", np.int32),  # 0 is no filter
        ("top_p", np.float32),
        ("min_p", np.float32),
        ("uniform", np.float32),  # in [0, 1)
        ("forced", np.int32),  # this token instead of a draw, or -1
        ("logprobs", np.int32),  # how many alternatives to report, or -1 for no scores at all
        ("mask", np.int32),  # a row of the plan's masks, or -1
        ("bias", np.int32),  # one of the plan's biases, or -1
        # Penalties fall on the tokens at positions from `seen_start` up to `seen_end`:
        #   logit = logit / repetition if logit > 0 else logit * repetition
        # And if a token is there n > 0 times from `prompt_length` on:
        #   logit -= presence + n * frequency
        ("repetition", np.float32),
        ("presence", np.float32),
        ("frequency", np.float32),
        ("seen_start", np.int32),
        ("seen_end", np.int32),
        ("prompt_length", np.int32),
        ("table_start", np.int32),  # where the sequence's blocks begin in `History.tables`
        # These of the plan's bad words may not be completed at position `seen_end`. Only the
        # tokens from `prompt_length` on count towards a word.
        ("words_start", np.int32),
        ("words_end", np.int32),
    ]
)
"""How to choose one row's token. Each field is a 32-bit word, so a kernel finds it by its index."""


BAD_WORD_TOKENS = 32  # at most


def word_of(field: str) -> int:
    assert ROW_PLAN.names is not None
    return ROW_PLAN.names.index(field)


@attrs.frozen(kw_only=True)
class SamplePlan:
    """Host arrays that say how to choose each row's token.

    In order: penalise, bias, mask, forbid bad words, divide by the temperature, keep the top k,
    keep the top p of those, drop what is under `min_p` times the likeliest. Ties at a threshold are
    kept. The token is the first, in vocabulary order, at which the running share of what is kept
    exceeds `uniform`.
    """

    rows: NDArray[np.void]  # of ROW_PLAN
    masks: NDArray[np.int32]  # [count, ceil(vocabulary / 32)]; a set bit allows a token
    # Rows share biases. Bias b adds the values from bias_starts[b] to bias_starts[b + 1].
    bias_starts: NDArray[np.int32]
    bias_tokens: NDArray[np.int32]  # each once in a bias
    bias_values: NDArray[np.float32]
    bad_words: NDArray[np.int32]  # [count, BAD_WORD_TOKENS]: from the last token back, then -1


@attrs.frozen
class History:
    """Every sequence's tokens, on the device, where penalties and bad words read them.

    A token is kept under the slot of its K and V. So it is shared, dropped and recomputed with
    them, and there is nothing more to release.
    """

    tokens: Tensor  # [KV slots]
    tables: Tensor  # the latest step's block tables


@attrs.frozen
class Samples:
    """Scores are of the unedited logits, finite, and written only where the plan asks for them."""

    # [rows, 1 + alternatives]: the chosen token, then the likeliest. The chosen one is -1 if a
    # logit was NaN or +inf, and -2 if the plan allows no token.
    tokens: Tensor
    logprobs: Tensor  # float32, same shape
    ranks: Tensor  # [rows]: how many tokens are at least as likely as the chosen one


LOWEST_LOGPROB = -9999.0  # stands for less, since JSON has no infinity


class Kernels(Protocol[MatrixT, CacheT]):
    """The operations of a forward pass and of sampling. plain.py, cpu/ and gpu/ each have all."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype: ...

    def pack(self, weight: Tensor | Quantized, bias: Tensor | None = None) -> MatrixT:
        """Copy an `[outputs, inputs]` matrix into the back end's own form."""

    def pack_experts(
        self, weights: Sequence[Tensor | Quantized], biases: Tensor | None = None
    ) -> MatrixT:
        """Likewise for `expert_matmul`: one matrix for each expert, all of one shape and form.

        `biases` is `[experts, outputs]`. Each use of one of `weights` may read it from disk.
        """

    def new_cache(self, blocks: int, attention: Attention, dtype: torch.dtype) -> CacheT:
        """One layer's K and V. What a slot holds before it is written must affect no result.

        `dtype` is a float of 16 or 32 bits, or one of `KV_CODES`.
        """

    def capture(self, step: Callable[[], None]) -> Callable[[], None]:
        """A fast way to repeat `step`'s kernel calls. Capturing may or may not run them."""

    def call(self, function: Callable[[], None]) -> None:
        """Run torch code, such as a collective, in its turn among the kernel calls."""

    def embed(self, out: Tensor, table: MatrixT, tokens: Tensor, scale: float = 1.0) -> None:
        """out[r] = table[tokens[r]] * scale. A quantized table is int8 with `rounds_inputs`."""

    def gather(self, out: Tensor, x: Tensor, rows: Tensor) -> None:
        """out[r] = x[rows[r]]"""

    def norm(self, out: Tensor, x: Tensor, norm: Norm, residual: Tensor | None = None) -> None:
        """out = norm(x); or, with a residual: residual += x; out = norm(residual). out may be x."""

    def matmul(self, out: Tensor, x: Tensor, matrix: MatrixT) -> None:
        """out = x @ matrix.T + bias. `out` may be float32, or some columns of a wider tensor."""

    def low_rank(self, out: Tensor, x: Tensor, terms: LowRank, adapters: AdapterRows) -> None:
        """Add each row's adapter's terms to `out`, which is as for `matmul`."""

    def activate(self, out: Tensor, x: Tensor, activation: Activation | ClampedSwiglu) -> None:
        """out = f(x); or, if x is twice as wide as out, f(first half) * second half."""

    def gate(self, out: Tensor, x: Tensor, gates: Tensor, activation: Activation) -> None:
        """out = x * f(gates), which is as wide as x or has one column. out may be x or gates.

        Each may be some columns of a wider tensor.
        """

    def add(self, out: Tensor, x: Tensor, y: Tensor | None, scale: float = 1.0) -> None:
        """out = (x + y) * scale, or x * scale. out may be x or y. Each may be some columns."""

    def route(self, out: Routing, scores: Tensor, rule: RoutingRule) -> None:
        """Choose each row's experts from float32 `[rows, experts]`."""

    def expert_matmul(self, out: Tensor, x: Tensor, experts: MatrixT, routing: Routing) -> None:
        """out[pair] = its input @ its expert.T + bias; `x` has a row for each row, or pair."""

    def combine(self, out: Tensor, x: Tensor, routing: Routing) -> None:
        """out[row] = the sum of x[pair] * weights[pair] over the row's pairs, in their order."""

    def rotate_and_store(
        self, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: CacheT
    ) -> None:
        """Normalise and rotate queries in place, and keys likewise on their way to the cache."""

    def store_latents(
        self, x: Tensor, attention: Attention, layout: BatchLayout, cache: CacheT
    ) -> None:
        """Cache `[rows, head_size]`: the latent part under `key_norm`, and the rest rotated.

        `x` may be left changed.
        """

    def attend(
        self, out: Tensor, qkv: Tensor, attention: Attention, layout: BatchLayout, cache: CacheT
    ) -> None:
        """Attention of qkv's queries over the cache, which holds this step's rows too.

        It is causal, unless the layout has `ends`.
        """

    def pool(self, out: Tensor, x: Tensor, weights: Tensor, starts: Tensor, largest: bool) -> None:
        """out[s] = the sum of x[r] * weights[r] over the rows from starts[s] up to starts[s + 1].

        With `largest`, it is each column's maximum. Rows whose float32 weight is 0 are left out,
        and no rows give zeros. `out` may be some columns of a wider tensor.
        """

    def convolve(
        self, out: Tensor, x: Tensor, taps: Tensor, layout: BatchLayout, states: Tensor
    ) -> None:
        """out[r] = silu(the sum over j of taps[j] * the input len(taps) - 1 - j positions earlier).

        `taps` is float32 `[taps, channels]`, and so is each of `states`: a sequence's latest
        inputs, oldest first. `x` may be some columns of a wider tensor.
        """

    def delta_rule(
        self,
        out: Tensor,
        qkv: Tensor,
        gates: Tensor,
        rule: DeltaRule,
        layout: BatchLayout,
        states: Tensor,
    ) -> None:
        """`qkv` is every head's q, then k, then v, and may be left changed. `gates` is every value
        head's b and then a, and may be some columns. `out` is `[rows, value heads * value size]`.
        """

    def soft_cap(self, logits: Tensor, cap: float) -> None:
        """logits = cap * tanh(logits / cap)"""

    def store_tokens(self, tokens: Tensor, slots: Tensor, latest: Tensor, history: Tensor) -> None:
        """Replace each token `-1 - r` with `latest[r, 0]`, or with 0 if that is negative too; then
        history[slots] = tokens. Never captured."""

    def sample(self, out: Samples, logits: Tensor, plan: SamplePlan, history: History) -> None:
        """Leaves the float32 `logits` as they are. Never captured."""
