"""The models of a run, as far as they are known before loading.

Do the requests name them, and did they write the replies that the output already has?
"""

import hashlib
import json
import os
import shlex
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from triolet.server.batch.lines import BatchError, Line
from triolet.server.engine.options import EngineOptions

_MAX_SHOWN = 5


class Lineup:
    """A reply's mark stays the same for as long as its request would go to the same weights."""

    def __init__(self, models: Sequence[tuple[str, EngineOptions]]) -> None:
        self._first, options = models[0]
        self._first_names = options.names_of(self._first)
        self._named: dict[str, str] = {}
        self._unnamed: list[str] = []
        self._requests = self._strays = 0
        self._stray_names: dict[str, None] = {}
        weights: list[object] = []
        for model, options in models:
            own = [_place(model), options.revision, options.quantization, options.load_format]
            for name in (*options.names_of(model), *_base_of(model)):
                self._named[name] = _mark([name, own])
            for name, path in options.lora_modules:
                self._named[name] = _mark([name, own, _place(path)])
            # A request that names no model goes to the first that is able, so the order counts.
            weights.append(own)
            self._unnamed.append(_mark(weights))

    def mark(self, name: str | None, index: int) -> str:
        """Of a reply from the model at `index`, to a request that gave this name or none."""
        return self._named.get(name or "", self._unnamed[index])

    def noting_names(self, lines: Iterable[Line]) -> Iterator[Line]:
        """Pass the lines on, and note for `check_names` which models they ask for."""
        for line in lines:
            with suppress(ValueError, LookupError, TypeError, AttributeError, RecursionError):
                name = json.loads(line.json_text)["body"].get("model")
                self._requests += 1
                if name and isinstance(name, str) and name not in self._named:
                    self._strays += 1
                    if len(self._stray_names) < _MAX_SHOWN:
                        self._stray_names[name[:200]] = None
            yield line

    def check_names(self) -> str | None:
        """Raise if no request could be answered. If only some could not, return a warning."""
        if not self._strays:
            return None
        problem = (
            f"{self._strays} of {self._requests} requests name {_listed(self._stray_names)}, but "
            f"this run has {_listed(self._named)}; to answer them with {self._first}, add "
            "--served-model-name "
        )
        if self._strays == self._requests:
            raise BatchError(problem + shlex.join(self._stray_names))
        return problem + shlex.join([*self._first_names, *self._stray_names])

    def check_authors(
        self, authors: Collection[tuple[str | None, str | None]], output: Path
    ) -> str | None:
        """Raise if another model wrote a reply. If only a name suggests it, return a warning."""
        marks = {*self._named.values(), *self._unnamed}
        if others := {name or "?" for mark, name in authors if mark and mark not in marks}:
            raise BatchError(
                f"{output} has replies from another model or other weights, served as "
                f"{_listed(sorted(others))}; name another output, or keep them and go on with "
                "--allow-mixed-models"
            )
        names = {name for mark, name in authors if name and not mark} - self._named.keys()
        return f"{output} has earlier replies from {_listed(sorted(names))}" if names else None


def _place(model: str) -> str:
    path = os.path.expanduser(model)
    return os.path.realpath(path) if os.path.exists(path) else model.lower()


def _base_of(model: str) -> list[str]:
    """An adapter that is given as a model is served with its base."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        config = Path(os.path.expanduser(model), "adapter_config.json").read_bytes()
        return [str(json.loads(config)["base_model_name_or_path"])]
    return []


def _mark(parts: object) -> str:
    """Outputs store these, so what goes into one must never change."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:8]


def _listed(names: Iterable[str]) -> str:
    return ", ".join(map(repr, list(names)[:_MAX_SHOWN]))
