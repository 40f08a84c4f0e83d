"""Brings a model up on the CPU."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

from headway.backends.cpu import _native, host
from headway.backends.cpu.encoder import CpuEncoder
from headway.backends.cpu.executor import CpuExecutor, check_block_size
from headway.backends.cpu.lowering import lower
from headway.backends.cpu.packing import Packing
from headway.backends.cpu.tower import CpuTower
from headway.config.options import Options
from headway.core.sizes import format_size, parse_size
from headway.core.step import HiddenExecutor
from headway.loader.backend import Companion, OnLoaded, warn_of_rounding
from headway.models.program import Program
from headway.models.vision.tower import Tower
from headway.scheduler.config import SchedulerConfig
from headway.weights.cache import WeightCache, default_folder
from headway.weights.checkpoint import Checkpoint, Tensors
from headway.weights.precision import Quantization

logger = logging.getLogger(__name__)

_SMALLEST_DEFAULT_POOL = 64 * 2**20


class SharedCpu(NamedTuple):
    """What the models of one process have in common. Their memory is counted for them."""

    threads: _native.ThreadPool
    shares_pool: bool = True


def warn_of_threads(threads: int) -> None:
    if threads > (cores := host.default_threads()):
        logger.warning(
            "--threads is %d, but this process may use only %d physical cores. More threads than "
            "cores are usually slower.",
            *(threads, cores),
        )


class CpuBackend:
    """Packs the weights last, so that a wrong option is refused before the slow part."""

    def __init__(self, options: Options, shared: SharedCpu | None = None) -> None:
        check_block_size(options.block_size)
        self._options, self._threads = options, options.threads or host.default_threads()
        self._shared = shared
        self.machine, self.kernels = host.describe(self._threads), host.instruction_set()
        self._cache = WeightCache(
            default_folder(), parse_size(str(options.weight_cache_size)), self._threads
        )
        self.formats: set[str] = set()
        self.weight_bytes = 0

    def prepare(self, program: Program, checkpoint: Checkpoint, on_loaded: OnLoaded) -> int:
        quantization = self._options.quantization
        if not self._shared:
            warn_of_threads(self._threads)
        threads = self._shared.threads if self._shared else self._threads
        self._packing = Packing(program, checkpoint, quantization, self.kernels, threads)
        self._on_loaded = on_loaded
        self.formats, self.weight_bytes = self._packing.format_names, self._packing.weight_bytes
        if quantization == "none":
            warn_of_rounding(self._packing.rounded_again())
        available = self._available = host.available_memory()
        spare = min(available // 4, (available - self.weight_bytes) // 2)
        return max(_SMALLEST_DEFAULT_POOL, spare)

    def start(
        self, limits: SchedulerConfig, pool_bytes: int, meanwhile: Callable[[], None]
    ) -> HiddenExecutor:
        if self._shared:
            return self._executor(self._packing, limits, self._on_loaded, self._shared.shares_pool)
        if self.weight_bytes + pool_bytes > self._available:
            logger.warning(
                "The weights (%s) and a full KV cache (%s) exceed the %s of memory available. "
                "See --quantization and --kv-cache-size.",
                *map(format_size, (self.weight_bytes, pool_bytes, self._available)),
            )
        # The system takes as long to clear the weights' memory as packing does to fill it.
        with ThreadPoolExecutor(1) as background:
            touching = background.submit(self._packing.touch_memory)
            meanwhile()
        touching.result()
        return self._executor(self._packing, limits, self._on_loaded)

    def start_encoder(self) -> CpuEncoder:
        return CpuEncoder(lower(self._packing, self._on_loaded, self._cache))

    def add_tower(self, tower: Tower, files: Tensors) -> None:
        """Call it after `prepare`. Four bits would cost a tower more accuracy than memory."""
        quantization: Quantization = "none" if self._options.quantization == "none" else "int8"
        self._tower = Packing(
            tower.program, files, quantization, self.kernels, beside=self._packing
        )
        self.weight_bytes += self._tower.weight_bytes

    def start_tower(self, tower: Tower) -> CpuTower:
        return CpuTower(lower(self._tower, cache=self._cache), tower, self._packing.program)

    def beside(
        self, program: Program, checkpoint: Checkpoint, quantization: Quantization
    ) -> Companion:
        packing = Packing(program, checkpoint, quantization, self.kernels, beside=self._packing)
        self.weight_bytes += packing.weight_bytes
        return Companion(packing.weight_bytes, partial(self._executor, packing))

    def _executor(
        self,
        packing: Packing,
        limits: SchedulerConfig,
        on_loaded: OnLoaded = lambda weights: None,
        shares_pool: bool = False,
    ) -> CpuExecutor:
        model = lower(packing, on_loaded, self._cache)
        return CpuExecutor(
            model, limits.most_pages, limits.block_size, self._options.kv_cache_dtype, shares_pool
        )
