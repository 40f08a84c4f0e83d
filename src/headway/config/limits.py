"""Works out the pool, the context and the scheduler's limits from options and a model."""

import logging
from bisect import bisect_right
from dataclasses import replace

from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.sizes import format_size, parse_size
from headway.models.footprint import Footprint, Kind, PageCosts
from headway.models.pooling import Pooling
from headway.models.program import Program
from headway.models.state import pages_for
from headway.scheduler.config import MAX_POOL_TOKENS, SchedulerConfig

logger = logging.getLogger(__name__)

_DEFAULT_QUEUE = 1024


def scheduler_config(
    options: Options, footprint: Footprint, max_context: int, spare_memory: int, lent: int = 0
) -> SchedulerConfig:
    """`spare_memory` is the most that the pool takes unless its size is given.

    Either way, `lent` bytes of that go to a model that makes guesses.
    """
    context, block_size = options.max_model_len or max_context, options.block_size
    _check_context(context, max_context)
    unit, costs = footprint.unit(block_size), footprint.costs(block_size)
    needed = costs.of(context, block_size)
    if options.kv_cache_size is None:
        # Beyond what the slots hold, there is room to cache what leaves a window, and snapshots.
        cacheable = costs.units(Kind.FULL, Kind.SLIDING) * pages_for(context, block_size)
        cacheable += 4 * costs.units(Kind.RECURRENT)
        pages = min(options.max_num_seqs * cacheable, (spare_memory - lent) // unit)
    else:
        pages = (parse_size(str(options.kv_cache_size)) - lent) // unit
    dearest = max((group.units for group in costs.groups), default=0)
    pages = min(pages, MAX_POOL_TOKENS // block_size * dearest)
    if pages < costs.of(1, block_size):
        least = format_size(footprint.allocated(1, block_size))
        raise OptionError(f"--kv-cache-size must hold at least one page of one request: {least}")
    if pages < needed:
        fitting = bisect_right(range(1, context), pages, key=lambda n: costs.of(n, block_size))
        shortage = (
            f"a context of {context} tokens needs {format_size(needed * unit)}, and "
            f"the KV cache of {format_size(pages * unit)} holds {fitting} tokens"
        )
        if options.max_model_len:
            raise OptionError(f"{shortage}; raise --kv-cache-size or lower --max-model-len")
        context = fitting
        logger.warning("The context is reduced to %d tokens: %s.", context, shortage)
    return _with_options(options, pages, costs, context)


def encoder_config(options: Options, program: Program, pooling: Pooling) -> SchedulerConfig:
    """An encoder has no cache. Its files may declare a shorter context than it has positions."""
    most = program.max_context
    _check_context(options.max_model_len or most, most)
    context = options.max_model_len or min(most, pooling.max_length or most)
    return _with_options(replace(options, enable_prefix_caching=False), 1, PageCosts(()), context)


def _check_context(context: int, most: int) -> None:
    if context > most:
        raise OptionError(f"--max-model-len is {context}, but the model's context is {most} tokens")


def _with_options(options: Options, pages: int, costs: PageCosts, context: int) -> SchedulerConfig:
    return SchedulerConfig(
        pages=pages,
        costs=costs,
        block_size=options.block_size,
        max_model_len=context,
        max_num_seqs=options.max_num_seqs,
        max_num_batched_tokens=options.max_num_batched_tokens,
        max_queue=_DEFAULT_QUEUE if options.max_queue is None else options.max_queue,
        queue_timeout=options.queue_timeout,
        request_timeout=options.request_timeout,
        itl_budget=options.itl_budget_ms and options.itl_budget_ms / 1000,
        ttft_budget=options.ttft_budget_ms and options.ttft_budget_ms / 1000,
        policy=options.policy,
        batching=options.batching,
        kv_layout=options.kv_layout,
        prefix_caching=options.enable_prefix_caching,
    )
