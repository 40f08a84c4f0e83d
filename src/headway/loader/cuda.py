"""Brings a model up on an NVIDIA GPU."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

import torch

from headway.backends.cuda.device import find_device
from headway.backends.cuda.executor import LOGIT_ROWS, CudaExecutor
from headway.backends.cuda.formats import FLOATS, Formats
from headway.backends.cuda.graphs import graph_shapes
from headway.backends.cuda.kernels.attention import widest_head
from headway.backends.cuda.state import Cells
from headway.backends.cuda.weights import Weights
from headway.backends.refusal import refusal
from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.sampling import MAX_LOGPROBS, SamplingParams
from headway.core.step import HiddenExecutor
from headway.engine.warmup import made_up_step
from headway.loader.backend import INSTALL_CUDA, Companion, OnLoaded, warn_of_rounding
from headway.models import ops
from headway.models.program import Program
from headway.scheduler.config import SchedulerConfig
from headway.weights.checkpoint import Checkpoint
from headway.weights.precision import Quantization

# For graphs, and for the allocator's fragments.
_RESERVE_BYTES, _RESERVE_SHARE = 512 * 2**20, 0.03
_COSTLIEST = SamplingParams(top_p=0.5, min_p=0.01, logprobs=MAX_LOGPROBS, presence_penalty=1)


@contextmanager
def _as_memory_error() -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise MemoryError from error


class CudaBackend:
    kernels = "Triton"

    def __init__(self, options: Options) -> None:
        device = find_device()
        if device is None:
            cause = "check the driver with nvidia-smi" if torch.version.cuda else INSTALL_CUDA
            raise OptionError(f"--device cuda: torch {torch.__version__} sees no GPU; {cause}")
        self._options, self._device, self.machine = options, device, device.name
        self.formats: set[str] = set()
        self.weight_bytes = 0

    @_as_memory_error()
    def prepare(self, program: Program, checkpoint: Checkpoint, on_loaded: OnLoaded) -> int:
        attentions = (op for op in program.ops if isinstance(op, ops.Attention))
        if wide := next((op for op in attentions if op.keys.head_dim > widest_head()), None):
            cause = f"this card has too little shared memory for heads of {wide.keys.head_dim}"
            raise refusal("cuda", wide, cause)
        saved_as_fp16 = checkpoint.tensor(program.head.parts[0]).encoding.name == "F16"
        bf16 = self._device.has_bf16 and not saved_as_fp16
        dtype = torch.bfloat16 if bf16 else torch.float16
        formats = Formats(program, checkpoint, self._options.quantization)
        if self._options.quantization == "none":
            warn_of_rounding(formats.rounded_again)
        floats = "bf16" if bf16 else "f16"
        each = (held for parts in formats.of.values() for held in parts)
        self.formats = {floats if held == FLOATS else held.name for held in each}
        self.weight_bytes = formats.weight_bytes
        self._weights = Weights(program, checkpoint, formats, self._device, dtype, on_loaded)
        spare = int(self._memory_left_by_a_trial() * (1 - _RESERVE_SHARE)) - _RESERVE_BYTES
        if spare <= 0 and not self._options.kv_cache_size:
            raise MemoryError
        return int(spare * Cells(program.cache_groups, self._options.kv_cache_dtype).usable_share())

    @_as_memory_error()
    def beside(
        self, program: Program, checkpoint: Checkpoint, quantization: Quantization
    ) -> Companion:
        formats, served = Formats(program, checkpoint, quantization), self._weights
        weights = Weights(program, checkpoint, formats, self._device, served.dtype, beside=served)
        self.weight_bytes += weights.size
        return Companion(weights.size, partial(self._executor, weights))

    @_as_memory_error()
    def start(
        self, limits: SchedulerConfig, pool_bytes: int, meanwhile: Callable[[], None]
    ) -> HiddenExecutor:
        meanwhile()
        executor = self._executor(self._weights, limits)
        # After the graphs, whose capture empties torch's cache: a pool that is too large fails now.
        self._try_steps(executor)
        return executor

    @_as_memory_error()
    def _executor(self, weights: Weights, limits: SchedulerConfig) -> CudaExecutor:
        kv_dtype = self._options.kv_cache_dtype
        executor = CudaExecutor(weights, limits.block_size, limits.most_pages, kv_dtype)
        if not self._options.enforce_eager:
            shapes = graph_shapes(limits.slots, limits.max_num_batched_tokens)
            executor.graphs.capture(shapes, limits.max_model_len)
        return executor

    def _memory_left_by_a_trial(self) -> int:
        """torch keeps what the largest steps used, so that is not counted as free."""
        options, pages = self._options, [1] * len(self._weights.program.cache_groups)
        self._device.release_unused()
        trial = CudaExecutor(self._weights, options.block_size, pages, options.kv_cache_dtype)
        self._try_steps(trial)
        return self._device.free_memory()

    def _try_steps(self, executor: CudaExecutor) -> None:
        """Runs the steps that need most memory, and enough others to compile every kernel."""
        size, most = self._options.block_size, self._options.max_num_batched_tokens
        groups = len(self._weights.program.cache_groups)
        scored = SamplingParams(prompt_logprobs=0)
        rows = min(most, self._options.max_num_seqs, LOGIT_ROWS)
        executor.run(made_up_step(rows, 1, 1, size, groups, _COSTLIEST))
        executor.run(made_up_step(1, most, most, size, groups, scored))
        executor.run(made_up_step(1, 1, 1, size, groups, SamplingParams()))
