"""Chooses where a model runs, and brings it up there."""

import ctypes.util
import importlib.util
import logging
import os
from collections.abc import Callable
from functools import partial
from typing import Protocol

from headway.assembly.options import Options
from headway.backends.cpu import host
from headway.backends.cpu.executor import CpuExecutor, check_block_size
from headway.backends.cpu.lowering import lower
from headway.core.errors import OptionError
from headway.core.sizes import format_size
from headway.core.step import Executor
from headway.models.program import Program
from headway.scheduler.config import SchedulerConfig
from headway.weights.checkpoint import Checkpoint
from headway.weights.precision import choose_precisions, estimate_bytes

logger = logging.getLogger(__name__)

OnLoaded = Callable[[int], None]
"""Is told the number of weights in each piece as it is done."""

INSTALL_CUDA = (
    'install torch for CUDA and Triton, with `pip install ".[cuda]"` in the source folder'
)

_SMALLEST_DEFAULT_POOL = 64 * 2**20


class Backend(Protocol):
    """Its methods are called once each, in this order. Either may raise MemoryError."""

    machine: str
    kernels: str
    formats: set[str]
    weight_bytes: int

    def prepare(self, program: Program, checkpoint: Checkpoint, on_loaded: OnLoaded) -> int:
        """Returns the most that the pool takes unless its size is given."""

    def start(self, limits: SchedulerConfig, pool_bytes: int) -> Executor: ...


class CpuBackend:
    """Packs the weights last, so that a wrong option is refused before the slow part."""

    def __init__(self, options: Options) -> None:
        check_block_size(options.block_size)
        self._options, self._threads = options, options.threads or host.default_threads()
        self.machine, self.kernels = host.describe(self._threads), host.instruction_set()
        self.formats: set[str] = set()
        self.weight_bytes = 0

    def prepare(self, program: Program, checkpoint: Checkpoint, on_loaded: OnLoaded) -> int:
        precisions = choose_precisions(program, checkpoint, self._options.quantization)
        self._pack = partial(
            lower, program, checkpoint, precisions, self.kernels, self._threads, on_loaded
        )
        self.formats, self.weight_bytes = set(precisions.values()), estimate_bytes(precisions)
        available = self._available = host.available_memory()
        spare = min(available // 4, (available - self.weight_bytes) // 2)
        return max(_SMALLEST_DEFAULT_POOL, spare)

    def start(self, limits: SchedulerConfig, pool_bytes: int) -> Executor:
        if self.weight_bytes + pool_bytes > self._available:
            logger.warning(
                "The weights (%s) and a full KV cache (%s) exceed the %s of memory available. "
                "See --quantization and --kv-cache-size.",
                *map(format_size, (self.weight_bytes, pool_bytes, self._available)),
            )
        model = self._pack()
        self.weight_bytes = model.weight_bytes
        return CpuExecutor(
            model, limits.most_pages, limits.block_size, self._options.kv_cache_dtype
        )


def choose_backend(options: Options) -> Backend:
    if options.device == "cuda":
        return _cuda_backend(options)
    if options.device == "auto" and _cuda_is_installed():
        try:
            return _cuda_backend(options)
        except OptionError as error:
            logger.warning("Running on the CPU, because of %s", error)
    return CpuBackend(options)


def _cuda_is_installed() -> bool:
    """Without importing torch, which takes seconds."""
    return bool(
        importlib.util.find_spec("triton")
        and not os.environ.get("TRITON_INTERPRET")
        and ctypes.util.find_library("cuda")
    )


def _cuda_backend(options: Options) -> Backend:
    for flag, lacking in (
        ("--quantization int4", options.quantization == "int4"),
        ("--kv-cache-dtype int8", options.kv_cache_dtype == "int8"),
    ):
        if lacking:
            raise OptionError(f"{flag}: it is not supported with --device cuda")
    try:
        from headway.assembly.cuda import CudaBackend
    except ImportError as error:
        raise OptionError(f"--device cuda: {error}; {INSTALL_CUDA}") from error
    return CudaBackend(options)
