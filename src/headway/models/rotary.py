"""Rotary frequencies, with their scalings."""

import math

import numpy as np
from numpy.typing import NDArray

from headway.core.errors import ModelError
from headway.models.config import Config
from headway.models.ops import Rotary


def _settings(config: Config, sliding: bool) -> Config:
    """Reads either spelling: `rope_parameters`, or `rope_theta` with `rope_scaling`."""
    older = config.section("rope_scaling").fields
    if sliding and "rope_local_base_freq" in config.fields:
        older = {"rope_theta": config.fields["rope_local_base_freq"]}
    current = config.section("rope_parameters")
    own = current.section("sliding_attention" if sliding else "full_attention")
    return Config(config.fields | older | current.fields | own.fields)


def read_rotary(config: Config, head_dim: int, sliding: bool = False) -> Rotary:
    rope, scale = _settings(config, sliding), 1.0
    dims = int(head_dim * min(rope.number("partial_rotary_factor", 1.0), 1.0))
    frequencies = rope.number("rope_theta", 10_000.0) ** -(np.arange(dims // 2) * 2 / dims)
    match rope.text("rope_type", rope.text("type", "default")):
        case "default":
            pass
        case "linear":
            frequencies /= rope.number("factor")
        case "llama3":
            # Slow frequencies are stretched, fast ones kept, and those between blended.
            turns = rope.number("original_max_position_embeddings") * frequencies / (2 * np.pi)
            band = rope.number("low_freq_factor"), rope.number("high_freq_factor")
            frequencies *= np.interp(turns, band, (1 / rope.number("factor"), 1))
        case "yarn":
            stretch, scale = _yarn(rope, dims)
            frequencies *= stretch
        case "gguf" if np.shape(rope.fields.get("divisors", ())) == frequencies.shape:
            frequencies /= rope.fields["divisors"]
        case other:
            raise ModelError(f"rotary scaling of type {other!r} is not supported")
    return Rotary(tuple(frequencies.astype(np.float32).tolist()), scale)


def _yarn(rope: Config, dims: int) -> tuple[NDArray[np.float64], float]:
    factor = rope.number("factor")
    trained = rope.number(rope.first("original_max_position_embeddings", "max_position_embeddings"))
    log_base = math.log(rope.number("rope_theta", 10_000.0)) or math.inf

    def pair_that_makes(turns: float) -> float:
        return dims / 2 * math.log(trained / (2 * math.pi * turns)) / log_base

    fast = pair_that_makes(rope.number("beta_fast", 32))
    slow = pair_that_makes(rope.number("beta_slow", 1))
    if rope.flag("truncate", True):
        fast, slow = math.floor(fast), math.ceil(slow)
    band = max(fast, 0), max(min(slow, dims - 1), fast + 0.001, 0.001)
    stretch = np.interp(np.arange(dims // 2), band, (1, 1 / factor))

    def warmth(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(1, factor))

    scale = warmth(1)
    if rope.fields.get("mscale") and rope.fields.get("mscale_all_dim"):
        scale = warmth(rope.number("mscale")) / warmth(rope.number("mscale_all_dim"))
    return stretch, rope.number("attention_factor", scale)
