"""The engine's options. The command line's flags and `LLM`'s arguments both come from here."""

from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from headway.core.errors import OptionError
from headway.models.state import KvDtype
from headway.scheduler.config import Batching, KvLayout, Policy
from headway.weights.precision import Quantization


def _option(
    default: Any, group: str, text: str, least: float | None = None, most: float = 2**30
) -> Any:
    return field(default=default, metadata={"group": group, "help": text, "range": (least, most)})


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True, kw_only=True)
class Options:
    revision: str | None = _option(None, "Model", "Branch, tag or commit on the hub.")
    chat_template: str | None = _option(
        None, "Model", "A Jinja template, or its file, to use in place of the model's."
    )
    quantization: Quantization = _option("none", "Model", "Shrink the weights at load.")
    device: Literal["auto", "cpu", "cuda"] = _option("auto", "Model", "Where the model runs.")
    threads: int | None = _option(
        None, "Model", "Default: one a physical core, within any CPU quota.", 1, 1024
    )

    max_model_len: int | None = _option(
        None,
        "Memory",
        "Most tokens in a prompt and its reply. Default: the model's, if it fits.",
        2,
    )
    kv_cache_size: str | None = _option(
        None,
        "Memory",
        "Such as 512MiB. Default: what the slots can use, up to a quarter of free RAM.",
    )
    kv_cache_dtype: KvDtype = _option("auto", "Memory", "auto is bf16.")
    block_size: int = _option(16, "Memory", "Tokens in a page.", 1, 2**16)

    max_num_seqs: int = _option(64, "Scheduling", "Slots: most replies generated at once.", 1)
    max_num_batched_tokens: int = _option(512, "Scheduling", "Most tokens in a step.", 1, 2**20)
    itl_budget_ms: float | None = _option(
        None,
        "Scheduling",
        "Longest gap between a stream's tokens. Default: 100, or three decode steps if longer.",
        0.001,
    )
    policy: Policy = _option("fair", "Scheduling", "The order of the queue.")

    max_queue: int = _option(1024, "Admission", "Requests that may wait beyond the free slots.", 0)
    ttft_budget_ms: float | None = _option(
        None, "Admission", "Refuse a request whose first token is predicted to take longer.", 0.001
    )
    queue_timeout: float | None = _option(
        None, "Admission", "Seconds that a request may wait to start.", 0.001
    )
    request_timeout: float | None = _option(
        None, "Admission", "Seconds that a request may take in all.", 0.001
    )

    batching: Batching = _option(
        "continuous", "Baselines", "static waits for a whole batch to end."
    )
    kv_layout: KvLayout = _option(
        "paged", "Baselines", "contiguous reserves the full context for each request."
    )
    enable_prefix_caching: bool = _option(True, "Baselines", "Reuse the pages of shared prefixes.")
    enforce_eager: bool = _option(False, "Baselines", "No CUDA graphs. A CPU never uses them.")

    trace: Path | None = _option(
        None, "Records", "Append each request's timeline and each step to this JSON Lines file."
    )

    def __post_init__(self) -> None:
        for option in fields(self):
            value, flag = getattr(self, option.name), flag_of(option.name)
            if get_origin(option.type) is Literal and value not in get_args(option.type):
                raise OptionError(
                    f"{flag} must be one of {', '.join(get_args(option.type))}, not {value!r}"
                )
            least, most = option.metadata["range"]
            if least is None or (value is None and option.default is None):
                continue
            whole = isinstance(least, int)
            if not (isinstance(value, int if whole else int | float) and least <= value <= most):
                kind = "a whole number" if whole else "a number"
                raise OptionError(f"{flag} must be {kind} from {least} to {most}, not {value!r}")
