"""What several kernels share."""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)

_TILE_ELEMENTS = 2048
_MOST_COUNTERS = 2**20


def tile_of(width: int) -> tuple[int, int]:
    """How many vectors of this width one program takes, and the width padded to a power of two."""
    padded: int = triton.next_power_of_2(width)
    return max(1, _TILE_ELEMENTS // padded), padded


def strides_of(name: str, heads: Tensor | None) -> dict[str, int]:
    """A kernel's NAME_ROW and NAME_HEAD: how far apart a view's rows are, and its heads."""
    row, head = (0, 0) if heads is None else heads.stride()[:2]
    return {f"{name}_ROW": row, f"{name}_HEAD": head}


@cache
def multiprocessors() -> int:
    if not torch.cuda.is_available():
        return 4  # The interpreter runs programs one by one, and this is enough to split work.
    return int(torch.cuda.get_device_properties().multi_processor_count)


@cache
def shared_memory() -> int:
    """The most bytes that one program can have."""
    if not torch.cuda.is_available():
        return 64 * 2**10
    card: Any = torch.cuda.get_device_properties()  # torch's types lack the field.
    return int(card.shared_memory_per_block_optin)


def has_small_tiles() -> bool:
    """A T4 has little shared memory, and keeps a product's operands there in 32 bits."""
    return not INTERPRETED and shared_memory() <= 64 * 2**10


def stages_that_fit(wanted: int, stage_bytes: int, besides: int = 0) -> int:
    """How many turns of a loop can have their loads in flight."""
    return max(1, min(wanted, (shared_memory() - besides) // stage_bytes))


def capability() -> tuple[int, int]:
    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (0, 0)


@cache
def early_launch() -> dict[str, bool]:
    """From Hopper on, a kernel that calls `wait_for_inputs` can start before the last one ends."""
    return {"launch_pdl": True} if capability() >= (9, 0) else {}


@triton.jit
def wait_for_inputs() -> None:
    if not INTERPRETED:  # noqa: SIM102
        if cuda_capability_geq(9):
            gdc_wait()
            gdc_launch_dependents()


@cache
def counters(place: torch.device) -> Tensor:
    """Zeros for `is_last_to_finish`, which leaves them as it found them."""
    return torch.zeros(_MOST_COUNTERS, dtype=torch.int32, device=place)


@triton.jit
def is_last_to_finish(counter: tl.tensor, programs: tl.tensor) -> tl.tensor:
    """The last of the programs that share a counter can read what all of them have stored."""
    tl.debug_barrier()
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == programs - 1
    if is_last:
        tl.store(counter, 0)
    return is_last


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    if INTERPRETED:  # It can convert bf16, but would multiply the bits as integers.
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, total)


@triton.jit
def floats(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0).to(tl.float32)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def gated(gates: tl.tensor, values: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    if ACTIVATION == "sigmoid":
        gates = tl.sigmoid(gates)
    elif ACTIVATION == "silu":
        gates = silu(gates)
    elif ACTIVATION == "gelu":  # The approximation by tanh, rewritten as a sigmoid.
        gates *= tl.sigmoid(gates * (1.59576912 + 0.0713548163 * gates * gates))
    elif ACTIVATION == "clamped_swiglu":
        gates = tl.where(gates > 7, 7.0, gates)
        gates *= tl.sigmoid(1.702 * gates)
        values = tl.clamp(values, -7.0, 7.0) + 1
    else:
        tl.static_assert(ACTIVATION == "identity")
    return gates * values
