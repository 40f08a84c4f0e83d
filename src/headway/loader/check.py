"""Starts a back end without an engine, to compare its kernels with the reference."""

import hashlib
import logging
import os
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple

from headway import backends
from headway.check.blocks import kinds_in
from headway.check.compare import Finding, compare
from headway.check.expected import Rounding
from headway.check.shortened import CONTEXT, Shortened
from headway.check.steps import MOST_TOKENS
from headway.config.limits import scheduler_config
from headway.config.options import Device, Options
from headway.core.errors import OptionError
from headway.core.sizes import format_size
from headway.core.step import Executor
from headway.loader.backend import Backend
from headway.loader.choose import choose_backend
from headway.loader.cpu import CpuBackend
from headway.models.footprint import Footprint
from headway.models.program import Program
from headway.scheduler.config import SchedulerConfig
from headway.weights.cache import default_folder
from headway.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

SKIP_VARIABLE = "HEADWAY_SKIP_CHECK"

# The error that rounding gives a product, as a share of its size.
_FLOAT_ERROR, _INT8_ERROR, _INT4_ERROR = 0.004, 0.01, 0.07


class Started(NamedTuple):
    backend: Backend
    executor: Executor
    limits: SchedulerConfig

    @property
    def is_quantised(self) -> bool:
        return not self.backend.formats <= {"f32", "f16", "bf16"}


def device_of(backend: Backend) -> Device:
    return "cpu" if isinstance(backend, CpuBackend) else "cuda"


def start_alone(options: Options, program: Program, checkpoint: Checkpoint) -> Started:
    """With a pool that holds every slot's longest context."""
    backend = choose_backend(options)
    footprint = Footprint.declared(program.cache_groups, options.kv_cache_dtype)
    limits = scheduler_config(replace(options, kv_cache_size=None), footprint, CONTEXT, 2**62)
    pool = limits.pages * footprint.unit(limits.block_size)
    try:
        backend.prepare(program, checkpoint, lambda weights: None)
        return Started(backend, backend.start(limits, pool, lambda: None), limits)
    except MemoryError as error:
        size = format_size(backend.weight_bytes)
        raise OptionError(f"there is no room for {size} of weights; see --quantization") from error


def compare_kernels(options: Options, model: Shortened) -> list[Finding]:
    small = replace(
        options,
        max_model_len=CONTEXT,
        max_num_seqs=4,
        max_num_batched_tokens=MOST_TOKENS,
        weight_cache_size="0",
    )
    started = start_alone(small, model.program, model)
    error = _INT8_ERROR if started.is_quantised else _FLOAT_ERROR
    if options.quantization == "int4":
        error = _INT4_ERROR
    rounding = Rounding(error, options.kv_cache_dtype == "int8")
    return compare(started.executor, started.limits, model, rounding, options.speculation)


def check_at_first_start(
    options: Options, backend: Backend, program: Program, checkpoint: Checkpoint
) -> None:
    """Refuses a GPU that gives wrong numbers. Its kernels are compiled on the user's machine."""
    if device_of(backend) == "cpu" or os.environ.get(SKIP_VARIABLE, "0") not in ("", "0"):
        return
    from headway.check import gpu

    options, model = replace(options, device="cuda"), Shortened(program, checkpoint)
    record = _record_of_pass(options, backend, model)
    if os.path.exists(record):  # noqa: PTH110 (Path.exists raises in a folder that is closed to us)
        return
    logger.info("Comparing the kernels with the reference, once for this GPU and kind of model")
    findings = compare_kernels(options, model)
    gpu.release_memory()
    if failed := [finding.case for finding in findings if not finding.passed]:
        raise OptionError(
            f"--device cuda: the kernels give wrong numbers on {backend.machine}, for "
            f"{', '.join(failed)}. Use --device cpu, and please report this with the output of "
            "`headway check MODEL --device cuda`"
        )
    try:
        record.parent.mkdir(parents=True, exist_ok=True)
        record.touch()
    except OSError as error:
        logger.warning("The pass is not remembered in %s: %s.", record.parent, error.strerror)


def _record_of_pass(options: Options, backend: Backend, model: Shortened) -> Path:
    """Its name changes with anything that decides which kernels run, or what they compile to."""
    from headway.check import gpu

    facts = [
        backend.machine,
        gpu.versions(),
        version("headway"),
        list(kinds_in(list(model.program.ops), model)),
        [(matrix.inputs, matrix.outputs) for matrix in model.program.matrices],
        (options.quantization, options.kv_cache_dtype, options.block_size),
        (options.enforce_eager, options.speculation),
    ]
    key = hashlib.sha256(repr(facts).encode())
    for source in sorted(Path(backends.__file__).parent.rglob("*.py")):
        key.update(source.read_bytes())
    return default_folder() / f"{key.hexdigest()[:32]}.checked"
