"""Builds a running engine from a model's name and the options."""

import logging
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.progress import Progress

from headway.config.options import Options, calibrated_options
from headway.core.errors import ModelError, OptionError
from headway.core.sizes import format_size
from headway.engine.trace import Trace
from headway.loader.backend import Backend
from headway.loader.check import check_at_first_start
from headway.loader.choose import choose_backend
from headway.loader.cpu import CpuBackend
from headway.loader.model import AnyModel, Model
from headway.loader.opened import Meanwhile, Opened, open_model
from headway.models.footprint import Footprint, Kind
from headway.scheduler.accounts import Accounts
from headway.scheduler.config import SchedulerConfig
from headway.weights.source import find_model, open_checkpoint

logger = logging.getLogger(__name__)


def progress_bar(shown: bool = True) -> Progress:
    console = Console(stderr=True)
    return Progress(console=console, transient=True, disable=not (shown and console.is_terminal))


def load_model(name: str, options: Options, meanwhile: Meanwhile | None = None) -> Model:
    """For callers that need text."""
    model = load_any_model(name, options, meanwhile)
    if not isinstance(model, Model):
        raise ModelError(f"{name} is an encoder, and this needs a model that generates text")
    return model


def load_any_model(name: str, options: Options, meanwhile: Meanwhile | None = None) -> AnyModel:
    """Whatever can be checked is checked before the slow part, loading the weights."""
    backend = choose_backend(options)
    opened = open_model(name, options, open_checkpoint(find_model(name, options.revision)))
    if opened.program.is_encoder:
        backend = CpuBackend(options)
    return load_alone(opened, backend, meanwhile)


def load_alone(
    opened: Opened,
    backend: Backend,
    meanwhile: Meanwhile | None = None,
    accounts: Accounts | None = None,
) -> AnyModel:
    """With a pool of its own."""
    program, options = opened.program, opened.options
    check_at_first_start(options, backend, program, opened.checkpoint)
    unit, pool = opened.footprint.unit(options.block_size), 0
    try:
        with progress_bar() as bar:
            task = bar.add_task("Loading weights", total=sum(m.size for m in program.matrices))
            prepared = opened.prepare(backend, lambda weights: bar.advance(task, weights))
            limits = opened.limits(prepared)
            pool = limits.pages * unit if program.cache_groups else 0
            engine = opened.new_engine(limits, accounts=accounts)
            engine.observers += traces(opened, backend, limits)
            opened.load(prepared, engine.scheduler, meanwhile).give_to(engine)
    except MemoryError as error:
        raise OptionError(
            f"there is no room for {format_size(backend.weight_bytes)} of weights and a KV cache"
            f"{f' of {format_size(pool)}' if pool else ''}; see --quantization and --kv-cache-size"
        ) from error
    model = opened.model(backend, engine, unit)
    logger.info("%s on %s, with %s kernels", opened.name, backend.machine, backend.kernels)
    logger.info("Weights: %s in %s", format_size(backend.weight_bytes), model.facts.precision)
    if program.is_encoder:
        logger.info("An input may have %d tokens", limits.max_model_len)
    else:
        _log_capacity(limits, opened.footprint)
    if opened.vision:
        logger.info("It reads images, with the vision tower in %s", opened.vision.files.path)
    return model


def traces(opened: Opened, backend: Backend, limits: SchedulerConfig) -> list[Trace]:
    if not (path := opened.options.trace):
        return []
    recorded = calibrated_options(opened.options)
    return [Trace(Path(path), opened.name, backend.machine, limits, recorded)]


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
