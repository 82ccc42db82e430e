"""The `progress` argument: a bar on standard error, a function of the caller's, or nothing."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from triolet.server.common.errors import invalid

Report = Callable[[int, int], object]  # is given how many replies are done, and their total
Progress = bool | Report | None


@contextmanager
def reporting(progress: Progress) -> Iterator[Report]:
    if inspect.iscoroutinefunction(progress):
        raise invalid("progress", "is not awaited. Write it with def, not async def")
    if callable(progress):
        yield progress
    elif progress is True:
        from tqdm import tqdm

        with tqdm(unit=" replies") as bar:

            def report(done: int, total: int) -> None:
                bar.total = total
                bar.update(done - bar.n) if done else bar.refresh()

            yield report
    elif not progress:
        yield lambda done, total: None
    else:
        raise invalid("progress", "must be True, or a function that takes (done, total)")
