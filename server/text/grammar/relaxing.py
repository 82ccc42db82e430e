"""Finds the most of a JSON Schema that llguidance can enforce. Runs in a grammar process."""

import json
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from triolet.server.text.grammar.references import Path, References, Schema, pointer
from triolet.server.text.grammar.rewriting import CLOSING, Rewriting, is_unsatisfiable


def relax(
    root: Any, strict: bool, problem_of: Callable[[str], str | None]
) -> tuple[Schema, list[str]]:
    """A schema that compiles, and pointers to the keywords that it does not enforce.

    `problem_of` says why llguidance refuses a schema's JSON. Raises `ValueError`.
    """
    known = cache(problem_of)

    def verdict(schema: Schema) -> str | None:
        return known(json.dumps(schema))

    def compiles(rewriting: Rewriting) -> bool:
        # A contradiction is the client's mistake, which no relaxing should hide.
        return (problem := verdict(rewriting.schema)) is None or is_unsatisfiable(problem)

    rewrite = partial(Rewriting, root, References(root), verdict)
    best, without = rewrite(), set[Path]()
    doubtful = sorted(best.doubtful, key=_worth)
    if not compiles(best):
        without = _fewest(doubtful, lambda paths: compiles(rewrite(paths)))
        best = rewrite(without)
    if is_unsatisfiable(verdict(best.schema)):
        without |= {path for path in doubtful if path[-1] == CLOSING}
        best = rewrite(without)
    if (problem := verdict(best.schema)) is not None:
        raise ValueError(problem)
    relaxed = list(best.relaxed)
    if strict and relaxed:
        raise ValueError(f"strict is true, and no grammar can hold {pointer(relaxed[0])}")
    return best.schema, list(dict.fromkeys(map(pointer, relaxed)))


def _worth(path: Path) -> int:
    """Of keywords that do not compile together, the later ones are given up."""
    return {"$ref": 0, CLOSING: 2}.get(path[-1], 1)


def _fewest(doubtful: list[Path], compiles_without: Callable[[set[Path]], bool]) -> set[Path]:
    """Leaves them all out, and takes back by halves those that do no harm."""
    without, pending = set(doubtful), [doubtful]
    if not compiles_without(without):
        return without
    while pending:
        group = pending.pop()
        if compiles_without(rest := without.difference(group)):
            without = rest
        elif half := len(group) // 2:
            pending += [group[half:], group[:half]]
    return without
