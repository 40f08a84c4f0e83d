"""Reads what the files of sentence-transformers say about an embedder or a reranker."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, get_args

from headway.core.errors import ModelError
from headway.core.files import read_json_object, read_text
from headway.models.config import Config
from headway.models.encoder_ops import PoolingMode
from headway.models.families import ENCODERS
from headway.models.ops import Activation
from headway.models.pooling import Dense, Pooling

MODULES = "modules.json"
SETTINGS_FILES = [MODULES, "config_sentence_transformers.json", "sentence_*_config.json"]
MODULE_CONFIGS = "[0-9]*_*/config.json"

_OLDER_MODES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_lasttoken": "lasttoken",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_weightedmean_tokens": "weightedmean",
}
_ACTIVATIONS: dict[str, Activation] = {"Identity": "identity", "Sigmoid": "sigmoid", "Tanh": "tanh"}
_LONGEST = 2**22


def read_pooling(folder: Path, config: Config) -> Pooling | None:
    """`config` is as its file has it. None stands for a model that generates text."""
    is_encoder = config.fields.get("model_type") in tuple(ENCODERS)
    modules = _modules(folder)
    if not (is_encoder or modules):
        return None
    settings = _read(folder / "config_sentence_transformers.json")
    settings.require("model_type", "SentenceTransformer", "CrossEncoder")
    pooling = _with_prompts(_transformer_settings(folder), settings)
    if "ForSequenceClassification" in str(config.fields.get("architectures")):
        if not is_encoder or len(modules) > 1:
            raise ModelError(f"{config.origin}: a reranker must be a plain BERT, RoBERTa or XLM-R")
        return replace(pooling, task="score", sigmoid=_has_sigmoid(config, settings))
    if not modules:
        return pooling
    kinds = " ".join(kind for kind, _ in modules)
    if not re.fullmatch(r"Transformer Pooling( Dense)*( Normalize)?", kinds) or modules[0][1]:
        raise ModelError(
            f"{folder / MODULES} lists the modules {kinds}; Headway runs a Transformer in the "
            "model's own folder, then Pooling, any Dense layers, and Normalize"
        )
    pool = _module_config(folder, modules[1][1])
    return replace(
        pooling,
        mode=_mode(pool),
        pools_prompt=pool.flag("include_prompt", True),
        dense=tuple(_dense(folder, path) for kind, path in modules if kind == "Dense"),
        normalises=kinds.endswith("Normalize"),
    )


def module_files(folder: Path) -> list[Path]:
    """The configs that the listed modules need."""
    needy = [path for kind, path in _modules(folder) if kind in ("Pooling", "Dense")]
    return [folder / path / "config.json" for path in needy]


def dense_weights(folder: Path) -> list[Path]:
    paths = [path for kind, path in _modules(folder) if kind == "Dense"]
    return [folder / path / "model.safetensors" for path in paths]


def _read(file: Path) -> Config:
    return Config(read_json_object(file, ModelError) if file.exists() else {}, str(file))


def _modules(folder: Path) -> list[tuple[str, str]]:
    """Each one's class and folder."""
    file = folder / MODULES
    if not file.exists():
        return []
    try:
        listed = json.loads(read_text(file, ModelError))
        modules = [(each["type"], Path(each["path"]).name) for each in listed]
        return [(re.sub(r"^sentence_transformers\..*\.", "", kind), path) for kind, path in modules]
    except (ValueError, TypeError, KeyError, RecursionError) as error:
        raise ModelError(f"{file} is damaged: it must list each module's type and path") from error


def _module_config(folder: Path, path: str) -> Config:
    file = folder / path / "config.json"
    config = Config(read_json_object(file, ModelError), str(file))
    for name in ("module_input_name", "module_output_name"):
        config.require(name, "sentence_embedding")
    return config


def _transformer_settings(folder: Path) -> Pooling:
    file = min(folder.glob("sentence_*_config.json"), default=folder / "sentence_bert_config.json")
    given = _read(file)
    given.refuse("model_args", "tokenizer_args", "config_args", "processing_kwargs")
    given.refuse("model_kwargs", "processor_kwargs", "config_kwargs")
    given.refuse("query_length", "document_length", "query_expansion")
    given.require("transformer_task", "feature-extraction", "sequence-classification")
    # With "message", it puts each input through the chat template.
    given.section("modality_config").refuse("message")
    length = _read(folder / "tokenizer_config.json").fields.get("model_max_length")
    length = length if isinstance(length, int) and 0 < length < _LONGEST else _LONGEST
    return Pooling(
        max_length=given.count("max_seq_length", length), lowers_case=given.flag("do_lower_case")
    )


def _with_prompts(pooling: Pooling, settings: Config) -> Pooling:
    listed = settings.section("prompts")
    prompts = {name: listed.text(name) for name in listed.fields}
    settings.require("default_prompt_name", *prompts)
    dimensions = settings.count("truncate_dim") if "truncate_dim" in settings.fields else None
    default = settings.fields.get("default_prompt_name")
    return replace(pooling, prompts=prompts, default_prompt=default, dimensions=dimensions)


def _mode(pool: Config) -> PoolingMode:
    older = [mode for name, mode in _OLDER_MODES.items() if pool.flag(name)]
    given: Any = pool.fields.get("pooling_mode", older or "mean")
    mode: PoolingMode = given[0] if isinstance(given, list) and len(given) == 1 else given
    if mode not in get_args(PoolingMode):
        raise ModelError(f"{pool.origin}: pooling_mode = {given!r:.60} is not supported")
    return mode


def _activation(config: Config, name: str, default: str) -> Activation:
    given = config.text(name, f"torch.{default}")
    kind = given.rpartition(".")[2]
    if kind not in _ACTIVATIONS or not given.startswith("torch."):
        raise ModelError(f"{config.origin}: {name} = {given!r:.80} is not supported")
    return _ACTIVATIONS[kind]


def _dense(folder: Path, path: str) -> Dense:
    config = _module_config(folder, path)
    config.refuse("use_residual")
    activation = _activation(config, "activation_function", "Tanh")
    outputs, bias = config.count("out_features"), config.flag("bias", True)
    return Dense(f"{path}.linear", outputs, bias, activation)


def _has_sigmoid(config: Config, settings: Config) -> bool:
    labels = len(config.section("id2label").fields) or config.count("num_labels", 2)
    if labels != 1:
        raise ModelError(f"{config.origin}: a reranker has one label, and this model has {labels}")
    # Each release of sentence-transformers has kept it somewhere else. The latest comes first.
    places = [
        (settings, "activation_fn"),
        (config.section("sentence_transformers"), "activation_fn"),
        (config, "sbert_ce_default_activation_function"),
    ]
    source, name = next((place for place in places if place[1] in place[0].fields), places[0])
    activation = _activation(source, name, "Sigmoid")
    if activation == "tanh":
        raise ModelError(f"{source.origin}: {name} must be a sigmoid or the identity")
    return activation == "sigmoid"
