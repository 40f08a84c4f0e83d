"""The end-of-text ids and sampling defaults that a checkpoint asks for."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from headway.core.errors import InvalidRequest, ModelError
from headway.core.files import read_json_object
from headway.core.sampling import SamplingParams
from headway.models.config import Config
from headway.text.tokenizer import Tokenizer

_SAME_NAME = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
_NAMES = {name: name for name in _SAME_NAME} | {"max_new_tokens": "max_tokens"}


@dataclass(frozen=True)
class Defaults:
    end_ids: frozenset[int]
    sampling: dict[str, Any]


def read_defaults(folder: Path, config: Config, tokenizer: Tokenizer, vocab_size: int) -> Defaults:
    path = folder / "generation_config.json"
    generation = Config(read_json_object(path, ModelError) if path.exists() else {}).fields
    sampling = {ours: generation[theirs] for theirs, ours in _NAMES.items() if theirs in generation}
    try:
        SamplingParams(**sampling)
    except InvalidRequest as error:
        raise ModelError(f"{path}: {error}") from error
    listed = generation.get("eos_token_id", config.fields.get("eos_token_id"))
    ids = [*(listed if isinstance(listed, list) else [listed]), tokenizer.special_id("eos_token")]
    return Defaults(frozenset(i for i in ids if type(i) is int and 0 <= i < vocab_size), sampling)
