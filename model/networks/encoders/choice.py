"""Chooses what runs a model whose output is a vector, from its small files alone."""

from typing import Any

from attrs import evolve

from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.encoders.architecture import EncoderArchitecture
from triolet.model.networks.encoders.families import ENCODERS, describe_encoder
from triolet.model.networks.encoders.module import EncoderModuleDescription, describe_encoder_module
from triolet.model.networks.fallback.description import cannot_run
from triolet.model.networks.families import describe
from triolet.model.networks.pipeline import Dense, LogitScore, Pipeline
from triolet.model.networks.shard import check_ranks
from triolet.model.options import ModelOptions

EncoderDescription = EncoderArchitecture | EncoderModuleDescription


def native_decoder(given: dict[str, Any], options: ModelOptions) -> Architecture | None:
    if options.model_impl == "transformers":
        return None
    try:
        arch = describe(given)
    except LoadError:
        return None
    check_ranks(arch, options.tensor_parallel_size)
    return arch


def pool_on_decoder(arch: Architecture, pipeline: Pipeline) -> Pipeline:
    """Only the last token has seen a whole text, and only its state outlives chunks and hits."""
    if not pipeline.pooling:
        outputs = len(pipeline.labels)
        score = Dense(name="score", inputs=arch.hidden_size, outputs=outputs, bias=False)
        return evolve(pipeline, pooling=("lasttoken",), head=(score,))
    if pipeline.pooling != ("lasttoken",):
        modes = " and ".join(pipeline.pooling)
        raise LoadError(f"{modes} pooling of a decoder needs --model-impl transformers")
    if arch.logit_soft_cap and any(isinstance(layer, LogitScore) for layer in pipeline.head):
        raise LoadError("a LogitScore of logits that have a soft cap is not supported")
    return pipeline


def choose_encoder(
    given: dict[str, Any], pipeline: Pipeline, options: ModelOptions
) -> tuple[EncoderDescription, Pipeline]:
    """With the pipeline filled in, if it was left to the model's classifier."""
    model_type, refusal = str(given.get("model_type")), None
    if options.tensor_parallel_size > 1:
        raise LoadError("an encoder runs on one device: leave out --tensor-parallel-size")
    if given.get("quantization_config"):
        raise LoadError("a quantized encoder is not supported: use floats, and --quantization")
    if any(isinstance(layer, LogitScore) for layer in pipeline.head):
        raise LoadError(f"a LogitScore needs one of our own decoders, which {model_type!r} is not")
    if options.model_impl != "transformers":
        try:
            arch = describe_encoder(given)
        except LoadError as error:
            if options.model_impl == "native":
                raise
            refusal = str(error) if model_type in ENCODERS else None
        else:
            if not pipeline.pooling:
                pooling = (arch.classifier_pooling,)
                pipeline = evolve(pipeline, pooling=pooling, head=arch.classifier)
            return arch, pipeline
    try:
        # transformers ignores these, and would compute another model than the one that was trained.
        if given.get("position_embedding_type", "absolute") != "absolute" and refusal:
            raise LoadError("it ignores that setting")
        description = describe_encoder_module(given, not pipeline.pooling, refusal)
    except LoadError as error:
        if refusal == str(error):
            raise
        cause = cannot_run(model_type, error)
        raise LoadError(f"{refusal}, and {cause}" if refusal else cause) from error
    return description, evolve(pipeline, pooling=pipeline.pooling or ("cls",))
