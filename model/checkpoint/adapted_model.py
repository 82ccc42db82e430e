"""Finds a model together with its LoRA adapters, either of which may name the other."""

import logging
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import attrs
from huggingface_hub import try_to_load_from_cache

from triolet.model.checkpoint.adapter_files import CONFIG_FILE, AdapterFiles, find_adapter
from triolet.model.checkpoint.hub import plan_download
from triolet.model.checkpoint.json_files import read_json
from triolet.model.checkpoint.locate import Checkpoint, find_checkpoint
from triolet.model.checkpoint.tensors import weight_files
from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Architecture
from triolet.model.options import ModelOptions

logger = logging.getLogger("triolet.model")

Options = TypeVar("Options", bound=ModelOptions)

# Models can agree in every layer's shape, and still differ in these.
_TELLING = ("num_hidden_layers", "hidden_size", "vocab_size")


def find_model(name: str, options: Options) -> tuple[Checkpoint, Options]:
    """If `name` is an adapter's, this gives its base, and options that list that adapter last."""
    try:
        checkpoint = find_checkpoint(name, options)
    except LoadError:
        if (config := _file_of(name, CONFIG_FILE, options.revision)) is None or _is_whole(name):
            raise
        return _with_base(name, config.parent, options)
    if _is_only_an_adapter(checkpoint):
        return _with_base(name, checkpoint.path, options)
    return _with_adapters(checkpoint, name, options), options


def warn_of_other_bases(checkpoint: Checkpoint, name: str) -> None:
    """For the first rank alone, since the others know the model only by its folder."""
    if strangers := {each.base for each in checkpoint.adapters if not _are_alike(each.base, name)}:
        made_for = ", ".join(sorted(strangers))
        logger.warning("Adapters made for %s are applied to %s.", made_for, name)


def _is_only_an_adapter(checkpoint: Checkpoint) -> bool:
    """Some trainers save the base's config and tokenizer beside the adapter."""
    folder = checkpoint.path
    if not (folder / CONFIG_FILE).exists() or _is_whole(str(folder)):
        return False
    if checkpoint.hub_name is not None:
        with suppress(LoadError):
            plan_download(checkpoint.hub_name, folder)
            return False
    return True


def _with_base(name: str, folder: Path, options: Options) -> tuple[Checkpoint, Options]:
    adapter = find_adapter(name, name, options.revision)
    advice = f"serve the base, with --lora-modules NAME={name}"
    if not adapter.base:
        raise adapter.error(f"its config names no base; {advice}")
    modules = *options.lora_modules, (name, str(folder))
    options = attrs.evolve(options, lora_modules=modules, revision=adapter.base_revision)
    try:
        base = find_checkpoint(adapter.base, options)
    except LoadError as error:
        raise adapter.error(f"its base cannot be opened: {error}; {advice}") from error
    return _with_adapters(base, adapter.base, options), options


def _with_adapters(checkpoint: Checkpoint, name: str, options: ModelOptions) -> Checkpoint:
    if not options.lora_modules:
        return checkpoint
    arch = checkpoint.architecture
    if checkpoint.pipeline is not None or not isinstance(arch, Architecture):
        what = "gives vectors" if checkpoint.pipeline else "runs on transformers' modules"
        raise LoadError(f"adapters cannot apply to {name}, which {what}; merge them first")
    adapters = tuple(find_adapter(*module) for module in options.lora_modules)
    for adapter in adapters:
        _check_base(adapter, arch)
    return attrs.evolve(checkpoint, adapters=adapters)


def _check_base(adapter: AdapterFiles, arch: Architecture) -> None:
    """Against the config of the base that it names, if that is on this machine."""
    config: dict[str, Any] = {}
    if adapter.base and (path := _file_of(adapter.base, "config.json", adapter.base_revision)):
        with suppress(LoadError):
            config = read_json(path)
    if isinstance(config.get("text_config"), dict):
        config = config["text_config"]
    ours = len(arch.layers), arch.hidden_size, arch.vocab_size
    for setting, own in zip(_TELLING, ours, strict=True):
        if config.get(setting, own) != own:
            raise adapter.wrong_base(f"its {setting} is {config[setting]}, and this one's {own}")


def _are_alike(base: str, name: str) -> bool:
    """Copies of a model are named after it, with suffixes for their formats."""
    one, other = (re.sub(r"[^a-z0-9]", "", Path(each).name.lower()) for each in (base, name))
    is_tuned = [bool(re.search("instruct|chat", each)) for each in (one, other)]
    return not base or ((one in other or other in one) and is_tuned[0] == is_tuned[1])


def _is_whole(name: str) -> bool:
    folder = Path(name).expanduser()
    return folder.is_dir() and any((folder / file).exists() for file in weight_files(folder))


def _file_of(name: str, file: str, revision: str | None) -> Path | None:
    """In a folder, or in what the cache has of a model on the hub."""
    with suppress(OSError, ValueError, RuntimeError):  # the last for another machine's ~user
        if (path := Path(name).expanduser() / file).exists():
            return path
        if isinstance(cached := try_to_load_from_cache(name, file, revision=revision), str):
            return Path(cached)
    return None
