"""How the engine starts one of its own modules in a child process."""

import os
import sys


def command(module: str) -> list[str]:
    """A module of ours, so that the caller's __main__ is never run again."""
    return [sys.executable, "-P", "-m", module]


def environment() -> dict[str, str]:
    """This process's, with its import path."""
    return os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
