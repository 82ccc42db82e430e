"""Finds the GGUF file that a name means, on disk or on the hub."""

import re
from collections.abc import Iterable
from pathlib import Path

from triolet.model.checkpoint.hub import plan_files, remote_files
from triolet.model.checkpoint.json_files import refuse_lfs_pointer
from triolet.model.errors import LoadError

_SPLIT = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
_PATTERN = "*.gguf"


def split_names(name: str) -> list[str]:
    """The files of the set that this one belongs to."""
    if (named := _SPLIT.fullmatch(name)) is None:
        return [name]
    numbers = range(1, int(named["count"]) + 1)
    return [f"{named['stem']}-{number:05}-of-{named['count']}.gguf" for number in numbers] or [name]


def checked_file(path: Path, name: str | None = None) -> Path:
    """It is known by how it begins, since Ollama's files have no suffix."""
    try:
        if path.is_file():  # opening a pipe would wait for ever
            refuse_lfs_pointer(path)
            with path.open("rb") as file:
                if file.read(4) == b"GGUF":
                    return path
    except OSError as error:
        raise LoadError(f"cannot read {path}: {error.strerror}") from error
    raise LoadError(f"{name or path} is not a folder or a GGUF file")


def in_folder(folder: Path) -> Path | None:
    names = _models(path.name for path in folder.glob(_PATTERN))
    if len(names) > 1:
        raise LoadError(f"{folder} has several models; name one of them: {', '.join(names)}")
    return checked_file(folder / names[0]) if names else None


def on_hub(name: str, tag: str, folder: Path) -> Path | None:
    """Downloads the file whose name has `tag`. Without a tag, the only one, if there is any.

    `folder` has the repository's small files.
    """
    stored = [str(path.relative_to(folder)) for path in folder.rglob(_PATTERN)]
    found = _tagged(_models(stored), tag) if tag else []
    if len(found) == 1 and all((folder / file).exists() for file in split_names(found[0])):
        return folder / found[0]
    try:
        files = list(remote_files(name, folder, _PATTERN))
    except LoadError:
        if tag:
            raise
        files = stored
    names = _models(files)
    if not names and not tag:
        return None
    if len(found := _tagged(names, tag) if tag else names) != 1:
        listed = ", ".join(found or names) or "none"
        cause = "several GGUF files" if found else f"no GGUF file for {tag}"
        raise LoadError(f"{name} has {cause}; write {name}:TYPE, with part of a name: {listed}")
    parts = split_names(found[0])
    if absent := set(parts).difference(files):
        raise LoadError(f"{min(absent)} of {name} is not cached, and the hub does not list it")
    if not all((folder / file).exists() for file in parts):
        plan_files(name, folder, parts).run()
    return checked_file(folder / found[0])


def _models(files: Iterable[str]) -> list[str]:
    """The first file of each. Vision towers, importance matrices and macOS's `._` are none."""
    others = re.compile(r"mmproj|(^|/)\._|(^|[/.])imatrix[^/.]*\.gguf", re.IGNORECASE)
    return sorted({_first_part(file) for file in files if not others.search(file)})


def _first_part(name: str) -> str:
    named = _SPLIT.fullmatch(name)
    return f"{named['stem']}-00001-of-{named['count']}.gguf" if named else name


def _tagged(names: list[str], tag: str) -> list[str]:
    if tag in names:  # it may also be the end of another name
        return [tag]
    whole = re.compile(rf"(?<![a-z0-9]){re.escape(tag)}(?![a-z0-9_])", re.IGNORECASE)
    return [name for name in names if whole.search(name)]
