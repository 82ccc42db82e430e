"""Finds a model's folder, on disk or on the hub, and reads what it is."""

from pathlib import Path

import attrs

from triolet.model.checkpoint.config import read_config
from triolet.model.checkpoint.hub import download_small_files, remote_tensor_names
from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.choice import choose_implementation
from triolet.model.networks.fallback.description import ModuleDescription
from triolet.model.options import ModelOptions

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")


@attrs.frozen
class Checkpoint:
    """A model that can be run. One from the hub may still lack its weights."""

    folder: Path
    architecture: Architecture | ModuleDescription
    has_tokenizer: bool  # only a dummy may lack one
    hub_name: str | None = None


def find_checkpoint(name: str, options: ModelOptions) -> Checkpoint:
    folder = Path(name).expanduser()
    on_hub = not folder.is_dir()
    if on_hub:
        if folder.exists() or name.startswith((".", "/", "~")):
            raise LoadError(f"{name} is not a folder")
        folder = download_small_files(name, options.revision)
        if not (folder / "config.json").exists():
            raise LoadError(f"{name} has no config.json; Triolet needs transformers' layout")
    config = read_config(folder, lambda: remote_tensor_names(name, folder) if on_hub else None)
    architecture = choose_implementation(config, options)
    has_tokenizer = any((folder / file).exists() for file in _TOKENIZER_FILES)
    if not has_tokenizer and options.load_format != "dummy":
        raise LoadError(f"{name} has no tokenizer: tokenizer.json is missing")
    return Checkpoint(folder, architecture, has_tokenizer, name if on_hub else None)
