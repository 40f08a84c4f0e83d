"""The engine's options. The command line's flags and `LLM`'s arguments both come from here."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from headway.core.errors import OptionError
from headway.core.options import check_options, option
from headway.models.state import KvDtype
from headway.scheduler.config import Batching, KvLayout, Policy
from headway.weights.precision import Quantization

Device = Literal["auto", "cpu", "cuda"]

CALIBRATED_OPTIONS = (
    "device",
    "enforce_eager",
    "quantization",
    "kv_cache_dtype",
    "threads",
    "draft_model",
)
"""Those on which the time of a step depends."""


@dataclass(frozen=True, kw_only=True)
class Options:
    revision: str | None = option(None, "Model", "Branch, tag or commit on the hub.")
    chat_template: str | None = option(
        None, "Model", "A Jinja template, or its file, to use in place of the model's."
    )
    quantization: Quantization = option("none", "Model", "Shrink the weights at load.")
    device: Device = option("auto", "Model", "auto is a GPU, if torch and Triton can use one.")
    threads: int | None = option(
        None, "Model", "Default: one a physical core, within any CPU quota.", 1, 1024
    )

    max_model_len: int | None = option(
        None,
        "Memory",
        "Most tokens in a prompt and its reply. Default: the model's, if it fits.",
        2,
    )
    kv_cache_size: str | None = option(
        None,
        "Memory",
        "Such as 512MiB. Default: what the slots can use, up to a quarter of free RAM, or "
        "all that a GPU has free.",
    )
    kv_cache_dtype: KvDtype = option("auto", "Memory", "auto is 16 bits.")
    weight_cache_size: str = option(
        "32GiB", "Memory", "Most disk space for weights that were quantised at load; 0 for none."
    )
    block_size: int = option(16, "Memory", "Tokens in a page.", 1, 2**16)

    language_model_only: bool = option(False, "Images", "Leave the vision tower out.")
    mmproj: Path | None = option(
        None, "Images", "A GGUF file of the vision tower. Default: the one beside a GGUF model."
    )
    max_image_tokens: int = option(2048, "Images", "Larger pictures are shrunk to this.", 1, 16384)
    allowed_media_domains: str | None = option(
        None, "Images", "The hosts that images may be fetched from, with commas between."
    )
    allowed_local_media_path: Path | None = option(
        None, "Images", "The folder that file:// addresses may read images from."
    )

    max_num_seqs: int = option(64, "Scheduling", "Slots: most replies generated at once.", 1)
    max_num_batched_tokens: int = option(512, "Scheduling", "Most tokens in a step.", 1, 2**20)
    itl_budget_ms: float | None = option(
        None,
        "Scheduling",
        "Longest gap between a stream's tokens. Default: 100, or three decode steps if longer.",
        0.001,
    )
    policy: Policy = option("fair", "Scheduling", "The order of the queue.")

    speculation: bool = option(
        True, "Speculation", "Guess ahead when that is faster. On a CPU it changes no reply."
    )
    draft_model: str | None = option(
        None, "Speculation", "A small model with the same vocabulary, to make the guesses."
    )

    max_queue: int | None = option(
        None, "Admission", "Requests that may wait beyond the free slots. Default: 1024.", 0
    )
    ttft_budget_ms: float | None = option(
        None, "Admission", "Refuse a request whose first token is predicted to take longer.", 0.001
    )
    queue_timeout: float | None = option(
        None, "Admission", "Seconds that a request may wait to start.", 0.001
    )
    request_timeout: float | None = option(
        None, "Admission", "Seconds that a request may take in all.", 0.001
    )

    batching: Batching = option("continuous", "Baselines", "static waits for a whole batch to end.")
    kv_layout: KvLayout = option(
        "paged", "Baselines", "contiguous reserves the full context for each request."
    )
    enable_prefix_caching: bool = option(True, "Baselines", "Reuse the pages of shared prefixes.")
    enforce_eager: bool = option(False, "Baselines", "No CUDA graphs. A CPU never uses them.")

    trace: Path | None = option(
        None, "Records", "Append each request's timeline and each step to this JSON Lines file."
    )

    def __post_init__(self) -> None:
        check_options(self)
        if self.draft_model and not self.speculation:
            raise OptionError("give --draft-model or --no-speculation, not both")


def calibrated_options(holder: object) -> dict[str, Any]:
    """From options, or from a profile."""
    return {name: getattr(holder, name) for name in CALIBRATED_OPTIONS}
