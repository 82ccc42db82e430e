"""One description for GGUF's quantized types, from which each back end makes its kernel."""

import attrs

SLICE = 32  # inputs; every block is a whole number of these

FP4_TABLE = (0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12)
"""Twice the values of E2M1, which are the codes of NVFP4 and MXFP4."""

_IQ4_TABLE = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


@attrs.frozen(kw_only=True)
class BlockForm:
    """A weight is `scale * sub_scale * (code - zero) - min * sub_min`.

    A block of inputs has a scale, and perhaps a min. If it has several groups, each of them has an
    int8 sub-scale, and perhaps a sub-min. With a table, `table[code]` stands for the code.
    """

    bits: int
    zero: int = 0
    group: int = SLICE
    block: int = SLICE
    has_mins: bool = False
    table: tuple[int, ...] | None = None
    has_bfloat16: bool = False  # scales and mins are otherwise float16
    has_four_bit_subs: bool = False  # sub-scales and sub-mins are from 0 to 15

    @property
    def has_subs(self) -> bool:
        return self.block > self.group

    @property
    def planes(self) -> tuple[tuple[int, int], ...]:
        """A code is stored in fields that each divide a byte: the lowest bit and width of each."""
        low = 4 if self.bits >= 4 else 2
        return ((0, low),) if self.bits == low else ((0, low), (low, self.bits - low))


BLOCK_FORMS = {
    "Q4_0": BlockForm(bits=4, zero=8),
    "Q4_1": BlockForm(bits=4, has_mins=True),
    "Q5_0": BlockForm(bits=5, zero=16),
    "Q5_1": BlockForm(bits=5, has_mins=True),
    "IQ4_NL": BlockForm(bits=4, table=_IQ4_TABLE),
    "MXFP4": BlockForm(bits=4, table=FP4_TABLE, has_bfloat16=True),
    "Q2_K": BlockForm(bits=2, group=16, block=256, has_mins=True, has_four_bit_subs=True),
    "Q3_K": BlockForm(bits=3, zero=4, group=16, block=256),
    "Q4_K": BlockForm(bits=4, block=256, has_mins=True),
    "Q5_K": BlockForm(bits=5, block=256, has_mins=True),
    "Q6_K": BlockForm(bits=6, zero=32, group=16, block=256),
    "IQ4_XS": BlockForm(bits=4, block=256, table=_IQ4_TABLE),
}
