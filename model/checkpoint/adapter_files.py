"""Finds a LoRA adapter in peft's format, and checks that all its settings can be honoured."""

import hashlib
import logging
import math
import re
from pathlib import Path
from typing import Any

import attrs

from triolet.model.checkpoint.hub import download_files, download_small_files
from triolet.model.checkpoint.json_files import read_json
from triolet.model.checkpoint.tensors import StoredTensors
from triolet.model.errors import LoadError, one_line

logger = logging.getLogger("triolet.model")

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
MOST_RANK = 1024

_REFUSED = {
    "use_dora": "DoRA",
    "modules_to_save": "saved modules",
    "trainable_token_indices": "trained embeddings",
    "lora_bias": "biases",
    "alora_invocation_tokens": "activated LoRA",
    "use_qalora": "QA-LoRA",
    "layer_replication": "repeated layers",
    "target_parameters": "adapted experts",
    "use_bdlora": "block-diagonal LoRA",
    "arrow_config": "Arrow's routing",
    "kasa_config": "KaSA",
}
# These ways to begin training also change the base's weights.
_CHANGES_THE_BASE = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
# Read here, or of use only in training, or shown by the tensors.
_KNOWN = re.compile(
    r"r|lora_(alpha|dropout)|(rank|alpha|layers)_pattern|use_rslora|(target|exclude)_modules|bias"
    r"|peft_(type|version)|task_type|auto_mapping|base_model_name_or_path|revision|inference_mode"
    r"|fan_in_fan_out|init_lora_weights|layers_to_transform|qalora_group_size|ensure_weight_tying"
    r"|megatron_co(re|nfig)|(loftq|eva|corda|astra|lora_ga|velora|runtime)_config|unsloth_\w+"
)
_FACTOR = re.compile(r"base_model\.model\.(.+)\.lora_([AB])(\.default)?\.weight")
# With an adapted output layer, peft saves a copy of that layer too.
HEAD_COPY = "base_model.model.lm_head.base_layer.weight"
_ROOTS = re.compile(r"^((model|language_model|text_model|transformer)\.)+")


def layer_key(name: str) -> str:
    """A layer's name without its root, which differs between a model's classes and files."""
    return _ROOTS.sub("", name)


@attrs.frozen(kw_only=True)
class Factors:
    """One layer's term is `scale * B @ A`. These are the names of the two tensors."""

    module: str
    a: str
    b: str
    rank: int
    inputs: int
    outputs: int
    scale: float


@attrs.frozen(kw_only=True)
class AdapterFiles:
    name: str
    folder: Path
    base: str  # as its config names it; it may be empty
    base_revision: str | None
    tensors: StoredTensors
    layers: dict[str, Factors]  # by `layer_key`

    def digest(self) -> bytes:
        """Of all that decides its results."""
        with (self.folder / WEIGHTS_FILE).open("rb") as file:
            digest = hashlib.file_digest(file, "sha256")
        digest.update(repr(sorted((key, own.scale) for key, own in self.layers.items())).encode())
        return digest.digest()

    def error(self, cause: str) -> LoadError:
        return LoadError(f"the adapter {self.name}: {cause}")

    def wrong_base(self, cause: str) -> LoadError:
        made_for = f"was made for {self.base}, and " if self.base else ""
        return LoadError(f"the adapter {self.name} {made_for}does not fit this model: {cause}")


def find_adapter(name: str, path: str, revision: str | None = None) -> AdapterFiles:
    """`path` is a folder, or a name on the hub."""
    try:
        folder = _folder_of(path, revision)
        config = read_json(folder / CONFIG_FILE)
        _check_settings(name, config)
        tensors = StoredTensors(folder, [WEIGHTS_FILE])
        layers = _layers_in(tensors, config)
    except LoadError as error:
        raise LoadError(f"the adapter {name}: {error}") from error
    revision = config.get("revision")
    return AdapterFiles(
        name=name,
        folder=folder,
        base=str(config.get("base_model_name_or_path") or ""),
        base_revision=revision if isinstance(revision, str) else None,
        tensors=tensors,
        layers=layers,
    )


def _folder_of(path: str, revision: str | None) -> Path:
    folder = Path(path).expanduser()
    if not folder.is_dir():
        if folder.exists() or path.startswith((".", "/", "~")):
            raise LoadError(f"{path} is not a folder; Triolet reads adapters in peft's format")
        folder = download_small_files(path, revision)
        if (folder / CONFIG_FILE).exists():
            download_files(path, folder, [WEIGHTS_FILE])
    if not (folder / CONFIG_FILE).exists():
        raise LoadError(f"{path} has no {CONFIG_FILE}")
    if not (folder / WEIGHTS_FILE).exists():
        raise LoadError(f"{path} has no {WEIGHTS_FILE}; Triolet does not unpickle .bin files")
    return folder


def _unsupported(what: str) -> LoadError:
    return LoadError(f"{what} cannot be served apart from the model; merge the adapter first")


def _check_settings(name: str, config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        raise LoadError(f"its peft_type is {kind!r}, and only LORA is supported")
    for setting, what in _REFUSED.items():
        if config.get(setting):
            raise _unsupported(f"{setting} ({what})")
    if (bias := config.get("bias") or "none") != "none":
        raise _unsupported(f"bias={bias!r} (trained biases)")
    if str(start := config.get("init_lora_weights")).lower().startswith(_CHANGES_THE_BASE):
        raise _unsupported(f"init_lora_weights={start!r}, which changes the base,")
    if unknown := [key for key, value in config.items() if value and not _KNOWN.fullmatch(key)]:
        logger.warning(
            "Of the adapter %s, these settings are ignored: %s.", name, ", ".join(unknown)
        )


def _layers_in(tensors: StoredTensors, config: dict[str, Any]) -> dict[str, Factors]:
    names: dict[str, dict[str, str]] = {}
    for tensor in sorted(tensors.unread - {HEAD_COPY}):
        if (found := _FACTOR.fullmatch(tensor)) is None:
            raise _unsupported(f"{tensor}, which is no linear layer's lora_A or lora_B,")
        names.setdefault(found[1], {})[found[2]] = tensor
    if not names:
        raise LoadError("it adapts no layer")
    layers: dict[str, Factors] = {}
    for module, own in names.items():
        rank = _setting(config, "r", "rank_pattern", module)
        shapes = [tensors.shape_of(own.get(factor, "")) or () for factor in "AB"]
        if list(map(len, shapes)) != [2, 2] or not shapes[0][0] == shapes[1][1] == rank:
            raise LoadError(f"{module} lacks a lora_A and a lora_B of its config's rank, {rank:g}")
        if not 0 < rank <= MOST_RANK:
            raise LoadError(f"{module} has rank {rank:g}, and ranks are from 1 to {MOST_RANK}")
        alpha = _setting(config, "lora_alpha", "alpha_pattern", module)
        if (key := layer_key(module)) in layers:
            raise LoadError(f"{module} and {layers[key].module} are the same layer")
        layers[key] = Factors(
            module=module,
            a=own["A"],
            b=own["B"],
            rank=int(rank),
            inputs=shapes[0][1],
            outputs=shapes[1][0],
            scale=alpha / (math.sqrt(rank) if config.get("use_rslora") else rank),
        )
    return layers


def _setting(config: dict[str, Any], usual: str, by_pattern: str, module: str) -> float:
    """The first pattern that matches the end of the module's name wins. peft's default is 8."""
    value, patterns = config.get(usual, 8), config.get(by_pattern) or {}
    try:
        matches = (own for key, own in patterns.items() if re.match(rf"(.*\.)?({key})$", module))
        value = next(matches, value)
    except (AttributeError, re.error) as error:
        raise LoadError(f"{by_pattern} must map patterns to numbers: {one_line(error)}") from error
    if type(value) not in (int, float) or not abs(value) < 2**31:
        raise LoadError(f"{usual} of {module} must be a number, not {value!r:.40}")
    return float(value)
