"""Finds a model's files, on disk or on the hub, and reads what it is."""

import logging
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import attrs

from triolet.model.checkpoint import gguf_search
from triolet.model.checkpoint.adapter_files import AdapterFiles
from triolet.model.checkpoint.config import read_config
from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.model.checkpoint.hub import download_files, download_small_files, remote_tensor_names
from triolet.model.checkpoint.pipeline_files import module_folders, read_pipeline
from triolet.model.checkpoint.stored import Folder, StoredModel, has_tokenizer_files
from triolet.model.checkpoint.tensors import SINGLE_FILE, TensorSource, weight_files
from triolet.model.errors import LoadError, one_line
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.choice import choose_implementation
from triolet.model.networks.encoders.choice import (
    EncoderDescription,
    choose_encoder,
    native_decoder,
    pool_on_decoder,
)
from triolet.model.networks.encoders.families import ENCODERS
from triolet.model.networks.fallback.description import ModuleDescription
from triolet.model.networks.pipeline import Pipeline
from triolet.model.networks.vision.families import TOWERS, describe_tower
from triolet.model.networks.vision.tiling import Tiler, load_tiler
from triolet.model.options import ModelOptions

if TYPE_CHECKING:
    from triolet.model.checkpoint.gguf.file import GgufFile

logger = logging.getLogger("triolet.model")

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")

Description = Architecture | ModuleDescription | EncoderDescription


@attrs.frozen
class Checkpoint:
    """A model that can be run. One from the hub may still lack its weights."""

    stored: StoredModel
    architecture: Description
    hub_name: str | None = None
    pipeline: Pipeline | None = None  # of a model that gives vectors
    tiler: Tiler | None = None  # of one that reads images
    adapters: tuple[AdapterFiles, ...] = attrs.field(default=(), kw_only=True)
    draft: "Checkpoint | None" = None  # only on the first rank

    @property
    def path(self) -> Path:
        """A folder, or the GGUF file."""
        return self.stored.path

    @property
    def has_tokenizer(self) -> bool:
        """Only a dummy may lack one."""
        return self.stored.has_tokenizer

    @property
    def gguf(self) -> "GgufFile | None":
        return None if isinstance(self.stored, Folder) else cast("GgufFile", self.stored)

    @property
    def is_encoder(self) -> bool:
        return isinstance(self.architecture, EncoderDescription)

    def defaults(self, tokenizer_eos: int | None) -> GenerationDefaults:
        return self.stored.defaults(tokenizer_eos)

    def tensors(self) -> TensorSource:
        return self.stored.tensors()

    def weight_bytes(self) -> int:
        return self.stored.weight_bytes()


def find_checkpoint(name: str, options: ModelOptions) -> Checkpoint:
    folder = Path(name).expanduser()
    on_hub = not folder.is_dir()
    if on_hub:
        if folder.exists() or name.startswith((".", "/", "~")) or _is_bare_file(name):
            return _from_gguf(gguf_search.checked_file(folder, name), options)
        name, _, tag = name.partition(":")
        folder = download_small_files(name, options.revision)
        may_be_gguf = tag or not _is_described(folder, options)
        if may_be_gguf and (path := gguf_search.on_hub(name, tag, folder)):
            return _from_gguf(path, options)
        if not (folder / "config.json").exists():
            raise LoadError(
                f"{name} has no config.json; Triolet needs transformers' layout or GGUF"
            )
    elif not _is_whole(folder, options) and (path := gguf_search.in_folder(folder)):
        return _from_gguf(path, options)
    config = read_config(folder, lambda: remote_tensor_names(name, folder) if on_hub else None)
    hub_name = name if on_hub else None
    try:
        architecture, pipeline = _with_pipeline(folder, hub_name, config, options)
    except LoadError as error:
        classifies = "ForSequenceClassification" in str(config.get("architectures"))
        if classifies or native_decoder(config, options) is None:
            raise
        logger.warning("This model can generate, but gives no vectors: %s.", error)
        architecture = pipeline = None
    architecture = architecture or choose_implementation(config, options)
    stored = Folder(folder, config)
    if not stored.has_tokenizer and options.load_format != "dummy":
        raise LoadError(f"{name} has no tokenizer: tokenizer.json is missing")
    is_native = isinstance(architecture, Architecture) and pipeline is None
    tiler = _tiler(folder, config, options) if is_native else None
    if tiler is None and options.processor_settings:
        raise LoadError("--mm-processor-kwargs cannot apply: this model reads only text")
    return Checkpoint(stored, architecture, hub_name, pipeline, tiler)


def _has_any(folder: Path, files: Iterable[str]) -> bool:
    return any((folder / file).exists() for file in files)


def _is_bare_file(name: str) -> bool:
    return name.endswith(".gguf") and ":" not in name and name.count("/") != 1


def _is_described(folder: Path, options: ModelOptions) -> bool:
    """Some repositories of GGUF files have a config.json too, but no tokenizer."""
    has_tokenizer = has_tokenizer_files(folder)
    return (folder / "config.json").exists() and (has_tokenizer or options.load_format == "dummy")


def _is_whole(folder: Path, options: ModelOptions) -> bool:
    return _is_described(folder, options) and (
        options.load_format == "dummy" or _has_any(folder, weight_files(folder))
    )


def _from_gguf(path: Path, options: ModelOptions) -> Checkpoint:
    from triolet.model.checkpoint.gguf.file import read_gguf  # no other start needs the package

    if options.processor_settings:
        raise LoadError("--mm-processor-kwargs cannot apply to GGUF, of which only text is read")
    file = read_gguf(path)
    architecture, pipeline = _describe_gguf(file, options)
    if not file.has_tokenizer and options.load_format != "dummy":
        raise LoadError(f"{path} has no tokenizer")
    file.tensors().warn_of_widening()
    return Checkpoint(file, architecture, pipeline=pipeline)


def _describe_gguf(file: "GgufFile", options: ModelOptions) -> tuple[Description, Pipeline | None]:
    pipeline, layout = file.translation.pipeline, file.translation.layout
    if pipeline is not None or layout is not None:
        if options.model_impl == "transformers":
            raise LoadError("--model-impl transformers cannot apply: this GGUF file runs natively")
        options = attrs.evolve(options, model_impl="native")
    architecture: Description
    if pipeline is not None and file.config["model_type"] in ENCODERS:
        architecture, pipeline = choose_encoder(file.config, pipeline, options)
    else:
        architecture = choose_implementation(file.config, options)
    return architecture if layout is None else layout(architecture, file.header), pipeline


def _tiler(folder: Path, config: dict[str, Any], options: ModelOptions) -> Tiler | None:
    if config["model_type"] not in TOWERS or options.language_model_only:
        return None
    try:
        if not _has_any(folder, _PROCESSOR_FILES):
            raise LoadError(f"{_PROCESSOR_FILES[0]} is missing")
        return load_tiler(describe_tower(config), folder, options.processor_settings)
    except Exception as error:
        if options.processor_settings:
            raise LoadError(f"--mm-processor-kwargs cannot apply: {one_line(error)}") from error
        logger.warning("This model reads only text: %s.", one_line(error)[:300])
        return None


def _with_pipeline(
    folder: Path, hub_name: str | None, config: dict[str, Any], options: ModelOptions
) -> tuple[Description | None, Pipeline | None]:
    """Neither, for a model that only generates."""
    if hub_name is not None:
        download_files(hub_name, folder, [f"{own}/config.json" for own in module_folders(folder)])
    if (pipeline := read_pipeline(folder, config)) is None:
        return None, None
    architecture: Description
    if (decoder := native_decoder(config, options)) is None:
        architecture, pipeline = choose_encoder(config, pipeline, options)
    else:
        architecture, pipeline = decoder, pool_on_decoder(decoder, pipeline)
    try:
        width = pipeline.width_from(architecture.hidden_size)
    except ValueError as error:
        raise LoadError(str(error)) from None
    if pipeline.labels and len(pipeline.labels) != width:
        raise LoadError(f"config.json has {len(pipeline.labels)} labels for {width} scores")
    files = [f"{own}/{SINGLE_FILE}" for own in pipeline.folders if options.load_format != "dummy"]
    if hub_name is not None:
        download_files(hub_name, folder, files)
    if absent := [file for file in files if not (folder / file).exists()]:
        raise LoadError(f"{absent[0]} is missing; Triolet does not unpickle .bin files")
    return architecture, pipeline
