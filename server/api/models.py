"""The models of one server, and which of them a request goes to."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress

from triolet.server.api.errors import ApiError
from triolet.server.common.errors import OverloadedError
from triolet.server.engine.core import EngineCore
from triolet.server.engine.pooling import Task


class Models:
    def __init__(self, cores: Sequence[EngineCore]) -> None:
        if not cores:
            raise ValueError("a server needs at least one engine")
        for name, count in Counter(name for core in cores for name in core.variants).items():
            if count > 1:
                raise ValueError(f"two engines are named {name!r}; give one a served_model_name")
        self.cores = cores
        self.by_name = {name: each for core in cores for name, each in core.variants.items()}

    def able(self, task: Task | None) -> list[EngineCore]:
        """Those that were made for the task come first. Any model can do None."""
        cores = [core for core in self.cores if task is None or task in core.tasks]
        return sorted(cores, key=lambda core: task is not None and not core.tasks[task])

    def default(self, task: Task | None) -> EngineCore:
        """For a request that names no model. If none is able, `choose` will refuse it."""
        return (self.able(task) or self.cores)[0]

    def choose(self, name: str | None, task: Task | None) -> EngineCore:
        if (core := self.by_name.get(name) if name else self.default(task)) is None:
            names = ", ".join(map(repr, self.by_name))
            message = f"The model {str(name)[:200]!r} does not exist. This server has {names}."
            raise ApiError(404, message, param="model", code="model_not_found")
        if task is not None and task not in core.tasks:
            names = " or ".join(repr(each.name) for each in self.able(task))
            core.require(task, f"Use {names}." if names else f"No loaded model can {task}.")
        return core

    def check_room(self, task: Task | None) -> None:
        """Raise if no model that could do the task has room, before the request has named one."""
        cores = self.able(task)
        for core in cores[1:]:
            with suppress(OverloadedError):
                return core.check_room()
        if cores:
            cores[0].check_room()
