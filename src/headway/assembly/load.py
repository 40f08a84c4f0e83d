"""Builds a running engine from a model's name and the options."""

import logging
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from headway.assembly.defaults import read_defaults
from headway.assembly.limits import scheduler_config
from headway.assembly.model import Model
from headway.assembly.options import Options
from headway.backends.cpu import host
from headway.backends.cpu.executor import CpuExecutor, check_block_size
from headway.backends.cpu.lowering import lower
from headway.core.errors import OptionError
from headway.core.sizes import format_size
from headway.engine.engine import Engine
from headway.engine.records import Trace
from headway.engine.warmup import seed_cost_model
from headway.models.anatomy import read_footprint
from headway.models.families import build_program
from headway.models.state import Footprint
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.scheduler import Scheduler
from headway.text.chat_template import ChatTemplate
from headway.text.tokenizer import Tokenizer
from headway.weights.precision import choose_precisions, estimate_bytes
from headway.weights.source import find_model, open_model, read_config

logger = logging.getLogger(__name__)

_SMALLEST_DEFAULT_POOL = 64 * 2**20


def progress_bar(shown: bool = True) -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not (shown and console.is_terminal))


def load_model(name: str, options: Options) -> Model:
    """Everything that can be wrong is checked before the slow part, packing the weights."""
    if options.device == "cuda":
        raise OptionError("--device cuda: this version of Headway has no GPU back end")
    check_block_size(options.block_size)
    instruction_set, threads = host.instruction_set(), options.threads or host.default_threads()
    with open_model(find_model(name, options.revision)) as (folder, checkpoint):
        config = read_config(folder)
        program = build_program(config)
        checkpoint.check(program.tensors)
        tokenizer = Tokenizer(folder)
        template = ChatTemplate(folder, tokenizer, options.chat_template)
        defaults = read_defaults(folder, config, tokenizer, program.vocab_size)
    precisions = choose_precisions(program, checkpoint, options.quantization)

    available, weights = host.available_memory(), estimate_bytes(precisions)
    spare = max(_SMALLEST_DEFAULT_POOL, min(available // 4, (available - weights) // 2))
    footprint = read_footprint(config, options.kv_cache_dtype)
    limits = scheduler_config(options, footprint, program.max_context, spare)
    pool = limits.pages * footprint.unit(limits.block_size)
    if weights + pool > available:
        logger.warning(
            "The weights (%s) and a full KV cache (%s) exceed the %s of memory available. "
            "See --quantization and --kv-cache-size.",
            *map(format_size, (weights, pool, available)),
        )
    trace = Trace(Path(options.trace), name, limits) if options.trace else None

    try:
        with progress_bar() as bar:
            task = bar.add_task("Loading weights", total=sum(m.size for m in precisions))
            native = lower(
                program,
                checkpoint,
                precisions,
                instruction_set,
                threads,
                lambda n: bar.advance(task, n),
            )
        executor = CpuExecutor(native, limits.most_pages, limits.block_size, options.kv_cache_dtype)
    except MemoryError as error:
        raise OptionError(
            f"there is no room for {format_size(weights)} of weights and a KV cache of "
            f"{format_size(pool)}; see --quantization and --kv-cache-size"
        ) from error
    engine = Engine(Scheduler(limits, seed_cost_model(executor, limits.block_size)), executor)
    engine.observers += [trace] if trace else []

    formats = " and ".join(sorted(set(precisions.values())))
    logger.info("%s on %d threads with %s kernels", name, threads, instruction_set)
    logger.info("Weights: %s in %s", format_size(native.weight_bytes), formats)
    _log_capacity(limits, footprint)
    return Model(
        program,
        tokenizer,
        template,
        defaults,
        engine,
        native.weight_bytes,
        options.kv_cache_dtype,
        footprint,
    )


def _log_capacity(limits: SchedulerConfig, footprint: Footprint) -> None:
    parts = {
        "a token": footprint.full_per_token,
        f"for each of the last {footprint.window} tokens": footprint.sliding_per_token,
        "of recurrent state": footprint.recurrent,
    }
    logger.info(
        "KV cache: up to %s, taken as it is used, in pages of %d tokens. A request holds %s",
        format_size(limits.pages * footprint.unit(limits.block_size)),
        limits.block_size,
        " and ".join(f"{format_size(size)} {what}" for what, size in parts.items() if size),
    )
    lengths = [limits.max_model_len]
    if limits.kv_layout == "paged":
        lengths += [length for length in (4096, 1024) if length < limits.max_model_len]
    fits = [
        f"{limits.pages // limits.costs.of(n, limits.block_size)} requests of {n} tokens"
        for n in lengths
    ]
    logger.info("Memory fits %s", ", or ".join(fits))
    logger.info("Slots: %d; queue: %d; policy: %s", limits.slots, limits.max_queue, limits.policy)
