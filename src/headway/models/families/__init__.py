"""Which function builds the program for each `model_type`."""

from collections.abc import Callable

from headway.core.errors import ModelError
from headway.models.config import Config
from headway.models.families.gemma3 import gemma3
from headway.models.families.llama import llama
from headway.models.families.qwen2 import qwen2
from headway.models.families.qwen3 import qwen3
from headway.models.families.qwen3_5 import qwen3_5
from headway.models.program import Program

FAMILIES: dict[str, Callable[[Config], Program]] = {
    "gemma3_text": gemma3,
    "llama": llama,
    "mistral": llama,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_moe": qwen3,
    "qwen3_5_text": qwen3_5,
}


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
