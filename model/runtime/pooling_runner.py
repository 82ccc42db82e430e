"""The runner of a decoder whose last token's state is a text's vector."""

from collections.abc import Callable

import attrs

from triolet.model.checkpoint.head_reader import HeadReader
from triolet.model.checkpoint.tensors import DummyTensors, TensorSource
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.families.common import skipping
from triolet.model.networks.pipeline import Dense, Pipeline
from triolet.model.networks.transformer import Transformer
from triolet.model.runtime.executor import Executor
from triolet.model.runtime.interface import Draws, Sampled
from triolet.model.runtime.runner import ModelRunner
from triolet.model.runtime.staging import Replay
from triolet.model.runtime.vectors import VectorOutput


@attrs.frozen
class DecoderPooling:
    pipeline: Pipeline
    head_reader: HeadReader
    generates: bool  # the checkpoint has an output layer too


def without_missing_head(
    arch: Architecture, pipeline: Pipeline, source: TensorSource
) -> tuple[Architecture, bool]:
    """The model to load, and whether it can generate. If not, its embedding stands in for the
    output layer that it lacks, at no cost in memory."""
    classifies = any(isinstance(layer, Dense) and not layer.folder for layer in pipeline.head)
    heads = tuple(f"{head}." for head in arch.names.heads)
    is_stored = isinstance(source, DummyTensors) or any(n.startswith(heads) for n in source.unread)
    if not classifies and (arch.tied_embeddings or is_stored):
        return arch, True
    return attrs.evolve(skipping(arch, r"^score\."), tied_embeddings=True), False


class PoolingRunner(ModelRunner):
    """Each logit row gets a vector too, so one step can serve both kinds of job."""

    def __init__(self, executor: Executor, replay: Replay, pooling: DecoderPooling) -> None:
        super().__init__(executor, replay)
        head = pooling.head_reader.read(pooling.pipeline)
        self.capacity = attrs.evolve(
            self.capacity, vector_size=head.width, generates=pooling.generates
        )
        most = self.capacity.limits.max_logit_rows
        self._output = VectorOutput(head, executor.model.kernels, most)

    def sample(self, draws: Draws) -> Callable[[], Sampled]:
        if not (rows := len(self._logit_rows[1])):
            return super().sample(draws)
        model = self.executor.model
        assert isinstance(model, Transformer)
        with self._recoverable():
            vectors = self._output.launch(model.last_states(self.executor.inputs[:rows]))
        drawn = super().sample(draws) if self._has_logits else lambda: Sampled([0] * rows)
        return lambda: drawn()._replace(vectors=vectors())

    def close(self) -> None:
        super().close()
        del self._output
