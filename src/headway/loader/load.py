"""Builds a running engine from a model's name and the options."""

import logging
from collections import Counter
from collections.abc import Callable
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from headway.config.limits import scheduler_config
from headway.config.options import Options, calibrated_options
from headway.core.errors import OptionError
from headway.core.sizes import format_size
from headway.engine.engine import Engine
from headway.engine.records import Trace
from headway.engine.warmup import seed_cost_model
from headway.frontend.defaults import read_defaults
from headway.frontend.text import load_template, load_tokenizer
from headway.loader.check import check_at_first_start
from headway.loader.choose import choose_backend
from headway.loader.model import Model
from headway.loader.speculation import Speculation
from headway.models.families import build_program
from headway.models.footprint import Footprint, Kind
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.scheduler import Scheduler
from headway.text.grammars.guide import Guides
from headway.text.tools.dialect import Dialect
from headway.weights.source import find_model, open_checkpoint

logger = logging.getLogger(__name__)


def progress_bar(shown: bool = True) -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not (shown and console.is_terminal))


def load_model(
    name: str, options: Options, meanwhile: Callable[[Guides], None] = lambda guides: None
) -> Model:
    """Whatever can be checked is checked before the slow part, loading the weights.

    `meanwhile` is the caller's own preparation, which then overlaps that part.
    """
    backend = choose_backend(options)
    checkpoint = open_checkpoint(find_model(name, options.revision))
    program = build_program(checkpoint.config, options.max_model_len)
    checkpoint.check(program.tensors)
    tokenizer = load_tokenizer(checkpoint)
    template = load_template(checkpoint, tokenizer, options.chat_template)
    defaults = read_defaults(checkpoint, tokenizer, program.vocab_size)
    guides = Guides(tokenizer, program.vocab_size, defaults.end_ids)
    footprint = Footprint.declared(program.cache_groups, options.kv_cache_dtype)
    speculation = Speculation(options, backend, checkpoint)
    check_at_first_start(options, backend, program, checkpoint)
    pool = 0
    try:
        with progress_bar() as bar:
            task = bar.add_task("Loading weights", total=sum(m.size for m in program.matrices))
            spare = backend.prepare(program, checkpoint, lambda n: bar.advance(task, n))
            speculation.prepare()
            lent = speculation.take_share(program, footprint, spare)
            limits = scheduler_config(options, footprint, program.max_context, spare, lent)
            pool = limits.pages * footprint.unit(limits.block_size)
            trace = options.trace and Trace(
                Path(options.trace), name, backend.machine, limits, calibrated_options(options)
            )
            executor = backend.start(limits, pool, lambda: meanwhile(guides))
    except MemoryError as error:
        raise OptionError(
            f"there is no room for {format_size(backend.weight_bytes)} of weights and a KV cache"
            f"{f' of {format_size(pool)}' if pool else ''}; see --quantization and --kv-cache-size"
        ) from error
    engine = Engine(Scheduler(limits, seed_cost_model(executor, limits, program)), executor)
    engine.speculator = speculation.start(engine.scheduler, executor, program)
    engine.observers += [trace] if trace else []

    formats = " and ".join(sorted(backend.formats))
    logger.info("%s on %s, with %s kernels", name, backend.machine, backend.kernels)
    logger.info("Weights: %s in %s", format_size(backend.weight_bytes), formats)
    _log_capacity(limits, footprint)
    return Model(
        tokenizer,
        template,
        Dialect(template),
        guides,
        defaults,
        program.vocab_size,
        limits.max_model_len,
        program,
        engine,
        backend.weight_bytes,
        options.kv_cache_dtype,
        footprint,
    )


def _log_capacity(limits: SchedulerConfig, footprint: Footprint) -> None:
    parts = Counter({"a token": footprint.full_per_token})
    for group in footprint.groups:
        if group.kind is Kind.SLIDING:
            parts[f"for each of the last {group.window} tokens"] += group.size
    parts["of recurrent state"] = footprint.recurrent
    logger.info(
        "KV cache: up to %s, in pages of %d tokens. A request holds %s",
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
