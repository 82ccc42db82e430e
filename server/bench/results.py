"""Turns timed rounds into figures, and figures into a table."""

import statistics
from collections.abc import Sequence
from itertools import pairwise

import attrs

from triolet.arithmetic import ceil_div
from triolet.server.bench.rounds import Round, Timing
from triolet.server.bench.workloads import Workload


@attrs.frozen
class Percentiles:
    p50: float
    p90: float
    p99: float


@attrs.frozen(kw_only=True)
class Result:
    server: str
    workload: Workload
    tokens_per_second: float  # the median round's; aborted requests count for nothing
    rounds: tuple[float, ...]
    first_token_ms: Percentiles
    inter_token_ms: Percentiles | None
    completed: int
    aborted: int
    texts_per_second: float | None = None  # of an embedding workload, whose tokens are its words

    @property
    def rate(self) -> float:
        return self.texts_per_second or self.tokens_per_second


def summarise(server: str, workload: Workload, rounds: Sequence[Round]) -> Result:
    side = 0 if workload.counts_input else 1
    counts = [[t.lengths[side] for t in r.timings if t.call.abort_after is None] for r in rounds]
    finished = list(map(len, counts))
    rates = [sum(own) / one.seconds for own, one in zip(counts, rounds, strict=True)]
    texts = None
    if workload.texts:
        texts = statistics.median(workload.texts * len(one.timings) / one.seconds for one in rounds)
        rates = [sum(map(_words, one.timings)) / one.seconds for one in rounds]
    streams = [timing.arrivals for one in rounds for timing in one.timings]
    gaps = [later - earlier for arrivals in streams for earlier, later in pairwise(arrivals)]
    return Result(
        server=server,
        workload=workload,
        tokens_per_second=statistics.median(rates),
        rounds=tuple(rates),
        first_token_ms=_in_milliseconds([arrivals[0] for arrivals in streams if arrivals]),
        inter_token_ms=_in_milliseconds(gaps) if gaps else None,
        completed=sum(finished),
        aborted=len(streams) - sum(finished),
        texts_per_second=texts,
    )


def _words(timing: Timing) -> int:
    return sum(len(text.split()) for text in timing.call.texts)


def _in_milliseconds(seconds: Sequence[float]) -> Percentiles:
    """By nearest rank, so that each is a time that was seen."""
    rising = sorted(seconds)
    return Percentiles(*(1000 * rising[ceil_div(len(rising) * p, 100) - 1] for p in (50, 90, 99)))


def by_workload(results: Sequence[Result]) -> dict[Workload, list[Result]]:
    groups: dict[Workload, list[Result]] = {}
    for result in results:
        groups.setdefault(result.workload, []).append(result)
    return groups


def table(results: Sequence[Result]) -> str:
    """Markdown. A ratio is to the first server's rate."""
    times = "first token ms (p50 / p90 / p99)", "between tokens ms"
    unit = "tokens or texts/s" if any(each.workload.texts for each in results) else "tokens/s"
    rows = [("workload", "server", unit, "ratio", *times, "aborted")]
    for workload, group in by_workload(results).items():
        counted = "texts" if workload.texts else "in" if workload.counts_input else "out"
        rows += [
            (
                workload.name,
                result.server,
                f"{result.rate:.1f} {counted}",
                f"{result.rate / group[0].rate:.2f}",
                _cell(result.first_token_ms),
                _cell(result.inter_token_ms),
                f"{result.aborted} of {result.aborted + result.completed}",
            )
            for result in group
        ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [list(map(str.ljust, row, widths)) for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def _cell(times: Percentiles | None) -> str:
    return "-" if times is None else " / ".join(f"{ms:.1f}" for ms in attrs.astuple(times))
