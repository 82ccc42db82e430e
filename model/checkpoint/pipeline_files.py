"""Reads the files of sentence-transformers, or supplies its defaults for a model that has none."""

from pathlib import Path, PurePosixPath
from typing import Any, get_args

from attrs import evolve
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MASKED_LM_MAPPING_NAMES as MASKED_MODELS,
)

from triolet.kernels.interface import Activation
from triolet.model.checkpoint.json_files import read_json, read_json_value
from triolet.model.errors import LoadError, one_line
from triolet.model.networks.pipeline import (
    Dense,
    HeadLayer,
    LayerNorm,
    LogitScore,
    Normalize,
    Pipeline,
    PoolingMode,
)

MODULES_FILE = "modules.json"
_MODEL_FILE = "config_sentence_transformers.json"
# Older files have a flag for each mode, and join the modes in this order.
_POOLING_FLAGS: dict[str, PoolingMode] = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
    "Sigmoid": "sigmoid",
}
_OTHER_HEADS = ("ForTokenClassification", "ForQuestionAnswering", "ForMultipleChoice")


def module_folders(folder: Path) -> list[str]:
    """The subfolders that modules.json names. It may be wrong, which `read_pipeline` will say."""
    try:
        return [path for kind, path in _modules(folder) if path and kind != "Normalize"]
    except LoadError:
        return []


def read_pipeline(folder: Path, config: dict[str, Any]) -> Pipeline | None:
    """None for a model that only generates."""
    given = config.get("architectures")
    named = str(given[0]) if isinstance(given, list) and given else ""
    classifies = named.endswith("ForSequenceClassification")
    if not (modules := _modules(folder)) and not classifies and not _is_encoder(config, named):
        return None
    if not modules and named.endswith(_OTHER_HEADS):
        raise LoadError(f"{named} does a job for which Triolet has no route")
    try:
        settings = _optional(folder / _MODEL_FILE)
        if len(modules) > 1:
            pipeline = _from_modules(folder, modules)
        else:
            pipeline = Pipeline(task="embed", pooling=() if classifies else ("mean",))
        kind = settings.get("model_type")
        if kind not in (None, "SentenceTransformer", "CrossEncoder"):
            raise _unsupported(_MODEL_FILE, "model_type", kind)
        scores = any(isinstance(layer, LogitScore) for layer in pipeline.head)
        if kind == "CrossEncoder" or scores or not pipeline.pooling:
            pipeline = _as_classifier(pipeline, config, settings)
        return _with_text_settings(pipeline, folder, settings)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"{error} is missing" if isinstance(error, KeyError) else one_line(error)
        raise LoadError(
            f"the sentence-transformers files of {folder} are wrong: {cause}"
        ) from error


def _is_encoder(config: dict[str, Any], named: str) -> bool:
    generates = named.endswith(("ForCausalLM", "LMHeadModel")) or config.get("is_decoder")
    is_masked = str(config.get("model_type")) in MASKED_MODELS
    return is_masked and not generates and not config.get("is_encoder_decoder")


def _optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.exists() else {}


def _unsupported(file: str, setting: str, value: object) -> LoadError:
    return LoadError(f"{setting} {value!r:.80} in {file} is not supported")


def _typed(given: dict[str, Any], key: str, kind: type, default: Any) -> Any:
    if (value := given.get(key)) is None:
        return default
    if type(value) is not kind:
        raise TypeError(f"{key} must be of type {kind.__name__}, not {value!r:.40}")
    return value


def _size(given: dict[str, Any], key: str, least: int = 1) -> int:
    if type(value := given[key]) is not int or value < least:
        raise ValueError(f"{key} must be an integer of {least} or more, not {value!r:.40}")
    return value


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's class, and its subfolder."""
    if not (folder / MODULES_FILE).exists():
        return []
    listed, modules = read_json_value(folder / MODULES_FILE), []
    for entry in listed if isinstance(listed, list) and listed else [None]:
        fields = [entry.get("type"), entry.get("path")] if isinstance(entry, dict) else [None]
        if not all(isinstance(field, str) for field in fields):
            raise LoadError(
                f"{folder / MODULES_FILE} must list modules, each with a type and a path"
            )
        kind, path = str(fields[0]), PurePosixPath(str(fields[1]))
        if not kind.startswith("sentence_transformers."):
            cause = f"{MODULES_FILE} names {kind!r:.80}, and no code from a checkpoint is run"
            raise LoadError(cause)
        if path.is_absolute() or ".." in path.parts:
            raise LoadError(f"{MODULES_FILE} names a path outside its folder: {str(path)!r:.80}")
        modules.append((kind.rpartition(".")[2], "/".join(path.parts)))
    if modules[0] != ("Transformer", ""):
        raise _unsupported(MODULES_FILE, "the first module", " in ".join(filter(None, modules[0])))
    return modules


def _from_modules(folder: Path, modules: list[tuple[str, str]]) -> Pipeline:
    (kind, path), *rest = modules[1:]
    if kind == "LogitScore":
        given = read_json(folder / path / "config.json")
        no = None if given.get("false_token_id") is None else _size(given, "false_token_id", 0)
        score = LogitScore(_size(given, "true_token_id", 0), no)
        pipeline = Pipeline(task="classify", pooling=("lasttoken",), head=(score,))
    elif kind == "Pooling":
        pipeline = _pooling(read_json(folder / path / "config.json"), path)
    else:
        raise _unsupported(MODULES_FILE, "the module", kind)
    head = [*pipeline.head, *(_layer(folder, *each) for each in rest if each[0] != "Dropout")]
    if normalizes := bool(head) and isinstance(head[-1], Normalize):
        head.pop()
    return evolve(pipeline, head=tuple(head), normalizes=normalizes)


def _pooling(given: dict[str, Any], path: str) -> Pipeline:
    flagged = [
        m for key, m in _POOLING_FLAGS.items() if _typed(given, f"pooling_mode_{key}", bool, 0)
    ]
    modes = given.get("pooling_mode") or flagged or "mean"
    modes = modes if isinstance(modes, list) else [modes]
    if unknown := [mode for mode in modes if mode not in get_args(PoolingMode)]:
        raise _unsupported(f"{path}/config.json", "pooling_mode", unknown[0])
    pools_prompt = _typed(given, "include_prompt", bool, True)
    return Pipeline(task="embed", pooling=tuple(modes), pools_prompt=pools_prompt)


def _layer(folder: Path, kind: str, path: str) -> HeadLayer:
    if kind == "Normalize":
        return Normalize()
    if kind not in ("Dense", "LayerNorm") or not path:
        raise _unsupported(MODULES_FILE, "the module", kind)
    given = read_json(folder / (file := f"{path}/config.json"))
    if kind == "LayerNorm":
        return LayerNorm(name="norm", width=_size(given, "dimension"), folder=path)
    for setting, usual in (("use_residual", False), ("module_input_name", "sentence_embedding")):
        if given.get(setting) not in (None, usual):
            raise _unsupported(file, setting, given[setting])
    named = _typed(given, "activation_function", str, "torch.Tanh")
    if not named.startswith("torch.") or named.rpartition(".")[2] not in _ACTIVATIONS:
        raise _unsupported(file, "activation_function", named)
    return Dense(
        name="linear",
        inputs=_size(given, "in_features"),
        outputs=_size(given, "out_features"),
        bias=_typed(given, "bias", bool, True),
        activation=_ACTIVATIONS[named.rpartition(".")[2]],
        folder=path,
    )


def _as_classifier(
    pipeline: Pipeline, config: dict[str, Any], settings: dict[str, Any]
) -> Pipeline:
    named = {int(key): str(label) for key, label in (config.get("id2label") or {}).items()}
    count = len(named) or config.get("num_labels") or 2  # as transformers counts them
    if pipeline.pooling:
        sizes = [
            getattr(e, "outputs", 1) for e in pipeline.head if isinstance(e, Dense | LogitScore)
        ]
        if not sizes:
            raise ValueError("a CrossEncoder's modules must end in its scores")
        count = sizes[-1]
    labels = tuple(named.get(index, f"LABEL_{index}") for index in range(count))
    pipeline = evolve(pipeline, task="classify", labels=labels)
    if count > 1:
        if (problem := config.get("problem_type")) == "regression":
            return pipeline
        is_each = problem == "multi_label_classification"
        return evolve(pipeline, activation="sigmoid" if is_each else "softmax")
    function = (
        settings.get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
        or "torch.Sigmoid"
    )
    if not function.endswith((".Identity", ".Sigmoid")):
        raise LoadError(f"the activation {function!r:.80} of its scores is not supported")
    return evolve(pipeline, activation="sigmoid" if function.endswith("Sigmoid") else "identity")


def _with_text_settings(pipeline: Pipeline, folder: Path, settings: dict[str, Any]) -> Pipeline:
    # Early releases named this file after the model's family.
    files = [folder / "sentence_bert_config.json", *sorted(folder.glob("sentence_*_config.json"))]
    given = _optional(file := next(filter(Path.exists, files), files[0]))
    processing = _typed(given, "processing_kwargs", dict, {})
    for setting in ("query_length", "document_length", "query_expansion"):
        if given.get(setting):
            raise _unsupported(file.name, setting, given[setting])
    if any(value for key, value in processing.items() if key != "chat_template"):
        raise _unsupported(file.name, "processing_kwargs", processing)
    if settings.get("truncate_dim"):
        raise _unsupported(_MODEL_FILE, "truncate_dim", settings["truncate_dim"])
    message = _typed(given, "modality_config", dict, {}).get("message")
    listed = _typed(settings, "prompts", dict, {})
    prompts = {name: _typed(listed, name, str, "") for name in listed}
    default = _typed(settings, "default_prompt_name", str, None)
    return evolve(
        pipeline,
        max_length=None if given.get("max_seq_length") is None else _size(given, "max_seq_length"),
        lower_case=_typed(given, "do_lower_case", bool, False),
        prompts=prompts,
        default_prompt="" if default is None else prompts[default],
        messages=message and ("structured" if message.get("format") == "structured" else "flat"),
        template_options=_typed(processing, "chat_template", dict, {}),
    )
