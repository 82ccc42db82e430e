"""Finds a model's folder, on disk or on the hub, and reads what it is."""

from pathlib import Path
from typing import Any

import attrs
from huggingface_hub import errors, snapshot_download
from tqdm import tqdm

from triolet.model.checkpoint.config import read_config
from triolet.model.checkpoint.tensors import INDEX_FILE, SINGLE_FILE, shard_names
from triolet.model.errors import LoadError, one_line
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.choice import choose_implementation
from triolet.model.networks.fallback.description import ModuleDescription
from triolet.model.options import ModelOptions

_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
# Of subfolders, only templates are wanted: additional_chat_templates/ has the one for tools.
_NESTED = ["*/*.json"]
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@attrs.frozen
class Checkpoint:
    """A model that is on disk and can be run."""

    folder: Path
    architecture: Architecture | ModuleDescription
    has_tokenizer: bool  # only a dummy may lack one


class _NoBar(tqdm):  # type: ignore[type-arg]
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        keywords["disable"] = True
        super().__init__(*arguments, **keywords)


def find_checkpoint(name: str, options: ModelOptions) -> Checkpoint:
    folder = Path(name).expanduser()
    on_hub = not folder.is_dir()
    if on_hub:
        if folder.exists() or name.startswith((".", "/", "~")):
            raise LoadError(f"{name} is not a folder")
        folder = _download(name, options.revision, _SMALL_FILES, _NoBar)
    # Before the weights, so that nobody downloads a model only to have it refused.
    architecture = choose_implementation(read_config(folder), options)
    has_tokenizer = any((folder / file).exists() for file in _TOKENIZER_FILES)
    if options.load_format != "dummy":
        if not has_tokenizer:
            raise LoadError(f"{name} has no tokenizer: tokenizer.json is missing")
        if on_hub and not (folder / SINGLE_FILE).exists():
            files = shard_names(folder) if (folder / INDEX_FILE).exists() else [SINGLE_FILE]
            if not all((folder / file).exists() for file in files):
                _download(name, folder.name, [*files, SINGLE_FILE])  # it is named after its commit
    return Checkpoint(folder, architecture, has_tokenizer)


def _download(name: str, revision: str | None, patterns: list[str], bar: Any = None) -> Path:
    try:
        folder = snapshot_download(
            name,
            revision=revision,
            allow_patterns=patterns,
            ignore_patterns=_NESTED if patterns is _SMALL_FILES else ["*/*"],
            tqdm_class=bar,
        )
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
        # Offline, another tool's cache may lack files that match and that nobody needs.
        if patterns is _SMALL_FILES and (cached := getattr(error, "snapshot_path", None)):
            return Path(cached)
        reason = one_line(error.__cause__ or error)
        cause = f"{name} is not a folder, is not cached, and the hub did not give it: {reason}"
        raise LoadError(cause) from error
    return Path(folder)
