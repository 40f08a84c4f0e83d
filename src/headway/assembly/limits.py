"""Works out the pool, the context and the scheduler's limits from options and a model."""

import logging

from headway.assembly.options import Options
from headway.core.errors import OptionError
from headway.core.sizes import format_size, parse_size
from headway.models.state import Footprint, pages_for
from headway.scheduler.config import SchedulerConfig

logger = logging.getLogger(__name__)

_MAX_POOL_TOKENS = 2**30
_DEFAULT_QUEUE = 1024


def scheduler_config(
    options: Options, footprint: Footprint, max_context: int, spare_memory: int
) -> SchedulerConfig:
    """`spare_memory` is the most that the pool takes unless its size is given."""
    context, block_size = options.max_model_len or max_context, options.block_size
    if context > max_context:
        raise OptionError(
            f"--max-model-len is {context}, but the model's context is {max_context} tokens"
        )
    page_bytes = block_size * footprint.full_per_token
    context_pages = pages_for(context, block_size)
    if options.kv_cache_size is None:
        pages = min(options.max_num_seqs * context_pages, spare_memory // page_bytes)
    else:
        pages = parse_size(str(options.kv_cache_size)) // page_bytes
    pages = min(pages, _MAX_POOL_TOKENS // block_size)
    if pages < 1:
        raise OptionError(
            f"--kv-cache-size must hold at least one page, of {format_size(page_bytes)}"
        )
    if pages < context_pages:
        shortage = (
            f"a context of {context} tokens needs {format_size(context_pages * page_bytes)}, and "
            f"the KV cache of {format_size(pages * page_bytes)} holds {pages * block_size} tokens"
        )
        if options.max_model_len:
            raise OptionError(f"{shortage}; raise --kv-cache-size or lower --max-model-len")
        context = pages * block_size
        logger.warning("The context is reduced to %d tokens: %s.", context, shortage)
    return SchedulerConfig(
        pages=pages,
        block_size=block_size,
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
