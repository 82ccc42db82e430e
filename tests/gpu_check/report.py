"""A part's result, saved as it grows, so that a crash or a hang loses only the case that it hit."""

import json
import traceback
from contextlib import contextmanager


class Report:
    def __init__(self):
        self.path = None
        self.figures, self.failures = {}, {}

    @contextmanager
    def case(self, name):
        """Gives a dict for the case's figures. An error fails the part, but the next case runs."""
        print(f"-- {name}")
        try:
            yield self.figures.setdefault(name, {})
        except Exception as error:
            traceback.print_exc()
            self.failures[name] = describe_error(error)
        self.save()

    def finish(self, figures):
        self.figures = figures
        if self.failures:
            self.save(status="failed", error=f"in {'; '.join(self.failures)}")
        else:
            self.save(status="passed")

    def save(self, **ending):
        if self.path is not None:
            result = ending | {"figures": self.figures, "failures": self.failures}
            (fresh := self.path.with_suffix(".new")).write_text(json.dumps(result, default=str))
            fresh.replace(self.path)


def describe_error(error):
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return f"{type(error).__name__}: {error}"[:500]


REPORT = Report()  # a process runs one part
