"""/v1/embeddings, as OpenAI has it."""

import base64
from collections.abc import Sequence
from typing import Any, ClassVar

import attrs

from triolet.model.runtime.interface import Vectors
from triolet.server.api.dialects.fields import JsonObject, Refused, read
from triolet.server.api.dialects.text_fields import TextFields, TextRoute, one_or_many
from triolet.server.api.encoding import RawJson
from triolet.server.common.errors import invalid
from triolet.server.engine.pooling import PoolingInputs, unit

ENCODINGS = ("float", "base64")

# The model's prompts that can serve each of other providers' input types, the best first.
_QUERY, _DOCUMENT = ("query", "search_query"), ("document", "passage", "corpus", "search_document")
_PROMPTS_FOR = dict.fromkeys(_QUERY, _QUERY) | dict.fromkeys(_DOCUMENT, _DOCUMENT)


@attrs.frozen(kw_only=True)
class EmbeddingsBody(TextFields):
    input: str | list[Any]
    encoding_format: str = "float"
    dimensions: int | None = None
    normalize: bool | None = None
    prompt_name: str | None = None
    input_type: str | None = None


class Embeddings(TextRoute):
    """A vector for each text."""

    body_type = EmbeddingsBody
    id_prefix = "embd-"
    task = "embed"
    refused: ClassVar = {
        "messages": Refused("send the text as input"),
        "embed_dtype": Refused("vectors are float32", ("float32",)),
        "output_dtype": Refused("vectors are float32", ("float",)),
        "endianness": Refused("base64 is little-endian", ("little", "native")),
    }

    def read(self, body: JsonObject) -> PoolingInputs:
        fields, pooler = read(EmbeddingsBody, body), self.core.pooler
        if fields.encoding_format not in ENCODINGS:
            raise invalid("encoding_format", "must be float or base64")
        pooler.check_dimensions(fields.dimensions)
        self._as_base64 = fields.encoding_format == "base64"
        self._dimensions = fields.dimensions
        self._normalizes = (
            pooler.pipeline.normalizes if fields.normalize is None else fields.normalize
        )
        # A model that has no prompt for the type was trained to need none.
        suited = (fields.input_type, *_PROMPTS_FOR.get(fields.input_type or "", ()))
        name = fields.prompt_name or next(
            (n for n in suited if pooler.pipeline.prompts.get(n or "")), None
        )
        texts = one_or_many(fields.input, "input")
        return self._inputs(fields, texts=texts, param="input", prompt=pooler.prompt(name))

    def whole(self, vectors: Sequence[Vectors]) -> JsonObject:
        return self._reply(data=map(self._item, range(len(vectors)), vectors))

    def _item(self, index: int, vector: Vectors) -> RawJson:
        vector = vector[: self._dimensions]
        vector = unit(vector) if self._normalizes else vector
        if self._as_base64:
            encoded = base64.b64encode(vector.astype("<f4").tobytes()).decode()
            values = f'"{encoded}"'
        else:  # nine digits give back a float32 exactly, in half the time of Python's shortest
            values = f"[{('%.8e,' * len(vector) % tuple(vector.tolist()))[:-1]}]"
        return RawJson((f'{{"object":"embedding","index":{index},"embedding":{values}}}',))
