"""Chooses between our transformer and transformers' module, from config.json alone."""

from typing import Any

from triolet.model.errors import LoadError
from triolet.model.networks.architecture import Architecture
from triolet.model.networks.fallback.description import (
    ModuleDescription,
    cannot_run,
    describe_module,
)
from triolet.model.networks.families import FAMILIES, describe
from triolet.model.networks.shard import check_ranks
from triolet.model.options import ModelOptions
from triolet.model.quantization.formats import read_format


def choose_implementation(
    given: dict[str, Any], options: ModelOptions
) -> Architecture | ModuleDescription:
    format, model_type = read_format(given.get("quantization_config")), given.get("model_type")
    refusal = None  # that of a family which we have
    if options.model_impl != "transformers":
        try:
            architecture = describe(given)
        except LoadError as error:
            if options.model_impl == "native":
                raise
            refusal = str(error) if str(model_type) in FAMILIES else None
        else:
            check_ranks(architecture, options.tensor_parallel_size)
            return architecture
    try:
        if options.tensor_parallel_size > 1:
            raise LoadError("--tensor-parallel-size needs a native family")
        if options.deterministic:
            raise LoadError("--deterministic needs a native family")
        return describe_module(given, format, options.max_model_len, refusal)
    except LoadError as error:
        if refusal == str(error):
            raise
        cause = cannot_run(model_type, error)
        raise LoadError(f"{refusal}, and {cause}" if refusal else cause) from error
