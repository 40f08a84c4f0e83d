"""Steps made by hand, for the benchmarks that drive an executor without its scheduler."""

from headway.core.request import Request, pack_tokens
from headway.core.sampling import SamplingParams
from headway.core.step import DRAW, NO_LOGPROBS, SlotAssignment, StepInput
from headway.engine.engine import Engine
from headway.models.footprint import Kind
from headway.models.state import pages_for


def start_slots(engine: Engine, slots: int, prompt: list[int], params: SamplingParams) -> StepInput:
    """Gives each slot the prompt and pages of its own. Returns an empty step to build on."""
    request = Request("", pack_tokens(prompt), len(prompt) + 1, params)
    kv_pages = pages_for(len(prompt), engine.scheduler.config.block_size)
    tables = []
    for group in engine.scheduler.cache.groups:
        pages = 1 if group.cost.kind is Kind.RECURRENT else kv_pages
        changes = []
        for page in range(slots * pages):
            changes += *divmod(page, pages), page
        tables.append(tuple(changes))
    empty = StepInput(table_changes=((),) * len(tables), snapshots=((),) * len(tables))
    assignments = tuple(SlotAssignment(slot, request) for slot in range(slots))
    engine.executor.run(empty._replace(assignments=assignments, table_changes=tuple(tables)))
    return empty


def write_pages(engine: Engine, empty: StepInput, slots: int, context: int) -> None:
    """Writes a token in every page, since a page gets its memory only when it is first written."""
    starts = tuple(range(0, context, engine.scheduler.config.block_size))
    ends = tuple(start + 1 for start in starts)
    for slot in range(slots):
        step = empty._replace(
            slots=(slot,) * len(starts), starts=starts, ends=ends, tokens=(0,) * len(starts)
        )
        engine.executor.run(step)


def last_tokens(empty: StepInput, slots: int, tokens: int, context: int) -> StepInput:
    """Each slot computes the last tokens of its context, and draws one more."""
    return empty._replace(
        slots=tuple(range(slots)),
        starts=(context - tokens,) * slots,
        ends=(context,) * slots,
        tokens=tuple(range(context - tokens, context)) * slots,
        output_rows=tuple(range(tokens - 1, tokens * slots, tokens)),
        targets=(DRAW,) * slots,
        top_logprobs=(NO_LOGPROBS,) * slots,
    )


def ready_step(engine: Engine, slots: int, tokens: int, context: int) -> StepInput:
    """`last_tokens`, with its slots started and their pages in memory."""
    empty = start_slots(engine, slots, list(range(context)), SamplingParams(top_k=40))
    write_pages(engine, empty, slots, context)
    return last_tokens(empty, slots, tokens, context)
