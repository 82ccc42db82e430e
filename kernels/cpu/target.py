"""The processor that Numba compiles for. NUMBA_CPU_NAME and NUMBA_CPU_FEATURES override it."""

import attrs
from numba.core import codegen, config


@attrs.frozen
class Target:
    features: frozenset[str]

    @property
    def wide(self) -> bool:
        """Whether 16 floats fit one register, of which there are then 32."""
        return "avx512f" in self.features

    @property
    def unsigned_dot(self) -> bool:
        """Whether it has VNNI, which multiplies unsigned bytes by signed ones."""
        return ("avx512vnni" if self.wide else "avxvnni") in self.features

    @property
    def supported(self) -> bool:
        """Without these, each multiply-add and float16 conversion would be a library call."""
        return "sse2" not in self.features or {"avx2", "fma", "f16c"} <= self.features

    @property
    def float_rows(self) -> int:
        """Rows of the tallest float tile whose sums all stay in registers."""
        return 12 if self.wide else 6

    @property
    def integer_rows(self) -> int:
        """Likewise for integer tiles, which keep two sums for each output."""
        return 6 if self.wide else 5 if self.has_only_pairs else 4

    @property
    def rows_in_one_pass(self) -> int:
        """A taller tile takes half a panel at a time. A low one needs it all, for enough sums."""
        return self.float_rows if self.wide else 2

    @property
    def has_only_pairs(self) -> bool:
        """Whether its widest integer product sums two terms, and not four."""
        return "avx2" in self.features and not self.unsigned_dot

    @property
    def prefers_int16(self) -> bool:
        """Whether it multiplies int16 twice as fast as float32. Early AVX-512 does not."""
        return self.unsigned_dot or (self.has_only_pairs and not self.wide)


def _detect() -> Target:
    features = config.CPU_FEATURES
    if features is None:
        features = codegen.get_host_cpu_features()
    return Target(frozenset(name[1:] for name in features.split(",") if name.startswith("+")))


TARGET = _detect()
