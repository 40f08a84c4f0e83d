"""What torch can tell of the GPU. It is imported late, since a CPU needs no torch."""

import ctypes
import gc
import math
import time
from collections.abc import Callable

import torch
import triton

# Far more than any card's cache, and a product large enough to fill every card.
_READ_BYTES, _MATRIX_SIDE = 2**30, 4096
# Under Triton's interpreter, the CPU stands in for the card.
_READ_BYTES_ON_CPU, _MATRIX_SIDE_ON_CPU = 2**24, 128
_ROUNDS, _CALLS_A_ROUND = 5, 10


def versions() -> dict[str, str]:
    return {
        "driver": _driver_version(),
        "CUDA": torch.version.cuda or "none",
        "torch": str(torch.__version__),
        "Triton": triton.__version__,
    }


def release_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()


def measure_limits() -> tuple[float, float]:
    """Bytes read a second, and 16-bit operations a second."""
    has_card = torch.cuda.is_available()
    place = "cuda" if has_card else "cpu"
    size, side = (
        (_READ_BYTES, _MATRIX_SIDE) if has_card else (_READ_BYTES_ON_CPU, _MATRIX_SIDE_ON_CPU)
    )
    values = torch.ones(size // 4, dtype=torch.float32, device=place)
    matrix = torch.randn(side, side, device=place).half()
    bandwidth = size / _least_seconds(values.sum)
    return bandwidth, 2 * side**3 / _least_seconds(lambda: matrix @ matrix.T)


def _least_seconds(work: Callable[[], object]) -> float:
    """Several calls are queued together, so that the card never waits for Python."""
    least = math.inf
    for _ in range(_ROUNDS):
        _wait()
        started = time.perf_counter()
        for _ in range(_CALLS_A_ROUND):
            work()
        _wait()
        least = min(least, (time.perf_counter() - started) / _CALLS_A_ROUND)
    return least


def _wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def _driver_version() -> str:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return "unknown"
    text = ctypes.create_string_buffer(96)
    if nvml.nvmlInit_v2() == 0:
        nvml.nvmlSystemGetDriverVersion(text, len(text))
        nvml.nvmlShutdown()
    return text.value.decode() or "unknown"
