"""A GGUF file as a checkpoint: its config, tokenizer, defaults and tensors."""

from pathlib import Path
from typing import Any

import attrs

from triolet.model.checkpoint.generation_config import GenerationDefaults
from triolet.model.checkpoint.gguf.families import translate
from triolet.model.checkpoint.gguf.header import Header, read_header
from triolet.model.checkpoint.gguf.tensors import GgufTensors
from triolet.model.checkpoint.gguf.tokenizer import build_tokenizer, end_tokens
from triolet.model.checkpoint.gguf.translation import Translation

_SAMPLING = {"temperature": "temp", "repetition_penalty": "penalty_repeat"} | {
    name: name for name in ("top_k", "top_p", "min_p")
}


@attrs.frozen
class GgufFile:
    translation: Translation

    @property
    def header(self) -> Header:
        return self.translation.header

    @property
    def path(self) -> Path:
        return self.header.path

    @property
    def config(self) -> dict[str, Any]:
        return self.translation.config

    @property
    def has_tokenizer(self) -> bool:
        return "tokenizer.ggml.tokens" in self.header.metadata

    def tokenizer(self) -> Any:
        return build_tokenizer(self.header.metadata)

    def defaults(self, tokenizer_eos: int | None) -> GenerationDefaults:
        """The tokenizer's end token is among the file's already."""
        metadata = self.header.metadata
        given = {name: metadata.get(f"general.sampling.{key}") for name, key in _SAMPLING.items()}
        return GenerationDefaults(
            end_tokens=end_tokens(metadata) if self.has_tokenizer else frozenset(),
            sampling={name: value for name, value in given.items() if value is not None},
        )

    def tensors(self) -> GgufTensors:
        return GgufTensors(self.header, self.translation.origins)

    def weight_bytes(self) -> int:
        return self.tensors().loaded_bytes()


def read_gguf(path: Path) -> GgufFile:
    return GgufFile(translate(read_header(path)))
