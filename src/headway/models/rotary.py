"""Rotary frequencies, with their scalings."""

import numpy as np

from headway.core.errors import ModelError
from headway.models.config import Config
from headway.models.ops import Rotary


def read_rotary(config: Config, head_dim: int) -> Rotary:
    """Reads either spelling: `rope_parameters`, or `rope_theta` with `rope_scaling`."""
    rope = Config(
        config.fields
        | config.section("rope_scaling").fields
        | config.section("rope_parameters").fields
    )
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
        case other:
            raise ModelError(f"rotary scaling of type {other!r} is not supported")
    return Rotary(tuple(frequencies.astype(np.float32).tolist()))
