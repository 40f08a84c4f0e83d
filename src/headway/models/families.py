"""Which function builds the program for each `model_type`."""

from collections.abc import Callable

from headway.core.errors import ModelError
from headway.models.config import Config
from headway.models.llama import llama
from headway.models.program import Program

FAMILIES: dict[str, Callable[[Config], Program]] = {"llama": llama}


def build_program(config: Config) -> Program:
    family = config.text("model_type")
    if family not in FAMILIES:
        raise ModelError(
            f"the architecture {family!r} is not supported; Headway serves {', '.join(FAMILIES)}"
        )
    if quantised := config.section("quantization_config").fields:
        raise ModelError(
            f"checkpoints quantised with {quantised.get('quant_method', 'another tool')} are not "
            "supported; use the original weights, with --quantization to shrink them"
        )
    return FAMILIES[family](config)
