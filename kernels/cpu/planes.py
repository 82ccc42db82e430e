"""Integer forms deal the lines of their codes, in turn, to four planes that lie far apart.

A core reads four runs of memory at once about a third faster than it reads one. A panel has an
equal share of each plane, and its scales are in an array of their own.
"""

from typing import Any

from triolet.kernels.cpu.compiling import inline
from triolet.kernels.cpu.native import I64
from triolet.kernels.cpu.tiles import Lookahead, advanced

PLANES = 4
SKEW = 17 * 64  # bytes between planes, which would otherwise meet in one set of the cache


@inline
def line_at(line: int, line_bytes: int, plane: int) -> int:
    """Bytes from a panel's first line. Planes begin `plane` bytes apart."""
    return line % PLANES * plane + line // PLANES * line_bytes


def emit_line_at(b: Any, first: Any, line: Any, line_bytes: int, plane: Any) -> Any:
    """IR: first + line_at(...)"""
    own = advanced(b, first, b.urem(line, I64(PLANES)), plane)
    return advanced(b, own, b.udiv(line, I64(PLANES)), line_bytes)


def lookahead_in_planes(b: Any, start: Any, pace: Any, plane: Any) -> Lookahead:
    return Lookahead(b, start, pace, [b.mul(plane, I64(index)) for index in range(PLANES)])
