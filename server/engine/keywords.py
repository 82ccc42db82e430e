"""Shows type checkers the fields of an options class as a function's keywords.

Each decorator returns the function as it is, so an option is still defined in one place.
"""

import os
from collections.abc import Callable
from typing import Any, ParamSpec, Protocol, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
First = TypeVar("First")
First_contra = TypeVar("First_contra", contravariant=True)
T_co = TypeVar("T_co", covariant=True)


# Protocols, because `Concatenate` would lose the first argument's name.
class TakesModel(Protocol[P, T_co]):
    __name__: str

    def __call__(self, model: str | os.PathLike[str], *_: P.args, **options: P.kwargs) -> T_co: ...


class TakesEngine(Protocol[First_contra, P, T_co]):
    __name__: str

    def __call__(self, engine: First_contra, *_: P.args, **options: P.kwargs) -> T_co: ...


def model_and(options: Callable[P, object]) -> Callable[[Callable[..., T]], TakesModel[P, T]]:
    return _unchanged


def engine_and(
    options: Callable[P, object],
) -> Callable[[Callable[[First], T]], TakesEngine[First, P, T]]:
    return _unchanged


def _unchanged(function: Any) -> Any:
    return function
