"""Reads a checkpoint's small files, and says what is wrong with one that cannot be read."""

import json
from pathlib import Path
from typing import Any

from triolet.model.errors import LoadError

_LFS_POINTER = b"version https://git-lfs"


def refuse_lfs_pointer(path: Path) -> None:
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise LoadError(f"{path} is a Git LFS pointer, not the file; run `git lfs pull`")


def read_json(path: Path) -> dict[str, Any]:
    if not isinstance(content := read_json_value(path), dict):
        raise LoadError(f"{path} does not hold a JSON object")
    return content


def read_json_value(path: Path) -> Any:
    try:
        refuse_lfs_pointer(path)
        return json.loads(path.read_bytes())  # bytes, so that a BOM or UTF-16 is detected
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    except ValueError as error:
        raise LoadError(f"{path} is not valid JSON: {error}") from error
