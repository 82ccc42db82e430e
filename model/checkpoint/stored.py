"""What is asked of a model's files, whatever their format, and the answers of a folder."""

from pathlib import Path
from typing import Any, Protocol

import attrs

from triolet.model.checkpoint.generation_config import GenerationDefaults, read_defaults
from triolet.model.checkpoint.tensors import StoredTensors, TensorSource, stored_bytes

_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "vocab.txt")


class StoredModel(Protocol):
    @property
    def path(self) -> Path: ...

    @property
    def config(self) -> dict[str, Any]:
        """As config.json has it."""

    @property
    def has_tokenizer(self) -> bool: ...

    def defaults(self, tokenizer_eos: int | None) -> GenerationDefaults: ...

    def tensors(self) -> TensorSource: ...

    def weight_bytes(self) -> int: ...


def has_tokenizer_files(folder: Path) -> bool:
    return any((folder / file).exists() for file in _TOKENIZER_FILES)


@attrs.frozen
class Folder:
    """In transformers' layout."""

    path: Path
    config: dict[str, Any] = attrs.field(repr=False)

    @property
    def has_tokenizer(self) -> bool:
        return has_tokenizer_files(self.path)

    def defaults(self, tokenizer_eos: int | None) -> GenerationDefaults:
        return read_defaults(self.path, tokenizer_eos)

    def tensors(self) -> TensorSource:
        return StoredTensors(self.path)

    def weight_bytes(self) -> int:
        return stored_bytes(self.path)
