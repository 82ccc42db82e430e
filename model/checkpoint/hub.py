"""Downloads from the Hugging Face hub: a model's small files first, and later its weights."""

import glob
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import attrs
from huggingface_hub import HfApi, errors, hf_hub_download, snapshot_download

from triolet.model.checkpoint.download_progress import NoBar, in_bytes, show_progress
from triolet.model.checkpoint.tensors import SINGLE_FILE, weight_files
from triolet.model.errors import LoadError, one_line

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "vocab.txt"]
_SMALL_FILES += [".gitattributes"]  # the hub warns if nothing matches, as in a repository of GGUF
# Of subfolders, only templates are wanted: additional_chat_templates/ has the one for tools.
_NESTED = ["*/*.json"]


@attrs.frozen(kw_only=True)
class WeightDownload:
    """The weight files of a model whose small files are in `folder`."""

    name: str
    folder: Path  # it is named after its commit
    files: tuple[str, ...]
    size: int  # of all the files, in bytes
    missing: int  # of those that the cache lacks

    def run(self) -> None:
        if self.missing > (free := shutil.disk_usage(self.folder).free):
            raise LoadError(
                f"too little disk space: {self.name} needs {in_bytes(self.missing)} more and "
                f"{in_bytes(free)} is free; HF_HUB_CACHE names another folder"
            )
        with _explained(self.name, self.folder.name, f"the download of {self.name} failed"):
            if not self.missing:  # another revision has the same files, which are only linked
                self._fetch(NoBar)
                return
            with show_progress(self.name, self.missing) as counter:
                self._fetch(counter)

    def _fetch(self, bar: type[NoBar]) -> None:
        _snapshot(self.name, self.folder.name, list(map(glob.escape, self.files)), bar)


def download_small_files(name: str, revision: str | None) -> Path:
    failure = f"{name} is not a folder, is not cached, and the hub did not give it"
    with _explained(name, revision, failure):
        try:
            return _listed_small_files(name, revision)
        except (errors.LocalEntryNotFoundError, errors.DryRunError) as error:
            if not _is_unlisted(error):
                raise
        # A mirror may say that a branch is at a commit which it no longer lists. Its files know.
        config = hf_hub_download(name, "config.json", revision=revision, tqdm_class=NoBar)
        return _listed_small_files(name, Path(config).parent.name)


def _listed_small_files(name: str, revision: str | None) -> Path:
    try:
        folder = Path(_snapshot(name, revision, _SMALL_FILES, ignore_patterns=_NESTED))
    except errors.LocalEntryNotFoundError as error:
        # Offline, another tool's cache may lack files that match and that nobody needs.
        if not (partial := getattr(error, "snapshot_path", "")):
            raise
        return Path(partial)
    if (folder / "config.json").exists() and not any(folder.glob("*.safetensors")):
        try:  # what another tool cached stands in for a listing, but weights need one
            _snapshot(name, folder.name, ["config.json"], dry_run=True)
        except errors.DryRunError as error:
            if _is_unlisted(error):
                raise
    return folder


def _is_unlisted(error: Exception) -> bool:
    cause = error.__cause__
    return isinstance(cause, errors.HfHubHTTPError) and cause.response.status_code == 404


def remote_tensor_names(name: str, folder: Path) -> list[str] | None:
    """From the header alone of a single file of weights. None if the hub does not give it."""
    try:
        header = HfApi().parse_safetensors_file_metadata(name, SINGLE_FILE, revision=folder.name)
    except Exception:  # the download will say what is wrong
        return None
    return list(header.tensors)


def download_files(name: str, folder: Path, files: list[str]) -> None:
    """Those of them that the model has. Its small files are in `folder`."""
    if missing := [file for file in files if not (folder / file).exists()]:
        failure = f"{missing[0]} of {name} is not cached, and the hub did not give it"
        with _explained(name, folder.name, failure):
            _snapshot(name, folder.name, missing)


def plan_download(name: str, folder: Path) -> WeightDownload | None:
    """None if the weights are all here. Otherwise this asks the hub for their sizes."""
    files = weight_files(folder)
    if all((folder / file).exists() for file in files):
        return None
    found = remote_files(name, folder, *files, SINGLE_FILE)
    files = [SINGLE_FILE] if SINGLE_FILE in found else files  # an index beside it is stale
    if absent := [file for file in files if file not in found]:
        raise LoadError(
            f"{name} has no {absent[0]}; Triolet does not unpickle .bin files, "
            f"and reads a GGUF file as {name}:TYPE"
        )
    return _download_of(name, folder, [found[file] for file in files])


def plan_files(name: str, folder: Path, files: list[str]) -> WeightDownload:
    """Of those that the model has."""
    folder.mkdir(parents=True, exist_ok=True)  # it may have had no small files
    found = remote_files(name, folder, *map(glob.escape, files))
    return _download_of(name, folder, list(found.values()))


def remote_files(name: str, folder: Path, *patterns: str) -> dict[str, Any]:
    """What the hub says of each file that matches, by its name."""
    failure = f"the weights of {name} are not cached, and the hub did not give them"
    with _explained(name, folder.name, failure):
        listed = _snapshot(name, folder.name, list(patterns), dry_run=True)
    return {file.filename: file for file in listed}


def _download_of(name: str, folder: Path, listed: list[Any]) -> WeightDownload:
    return WeightDownload(
        name=name,
        folder=folder,
        files=tuple(file.filename for file in listed),
        size=sum(file.file_size or 0 for file in listed),
        missing=sum(file.file_size or 0 for file in listed if file.will_download),
    )


def _snapshot(
    name: str, revision: str | None, files: list[str], bar: Any = NoBar, **options: Any
) -> Any:
    return snapshot_download(
        name, revision=revision, allow_patterns=files, tqdm_class=bar, **options
    )


@contextmanager
def _explained(name: str, revision: str | None, failure: str) -> Iterator[None]:
    try:
        yield
    except errors.GatedRepoError as error:
        cause = (
            f"{name} is gated: accept its terms on the hub, then set HF_TOKEN or `hf auth login`"
        )
        raise LoadError(cause) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        cause = f"{name} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        raise LoadError(cause) from error
    except errors.RevisionNotFoundError as error:
        raise LoadError(f"{name} has no revision {revision}") from error
    except Exception as error:
        raise LoadError(f"{failure}: {one_line(error.__cause__ or error)}") from error
