"""Divides one budget of memory among the models of a process."""

from typing import NamedTuple

from headway.config.limits import encoder_config, scheduler_config
from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.sizes import format_size
from headway.models import ops
from headway.models.footprint import Footprint
from headway.models.pooling import Pooling
from headway.models.program import Program
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.residency import Needs, least_memory

REQUEST_BYTES = 96 * 2**20
"""Kept for requests' bodies and answers, on top of what the process has before any weights."""

# Models stay in memory together if that leaves each a context of at least this.
_USEFUL_CONTEXT = 4096
_FLOAT_BYTES, _LOGIT_ROWS = 4, 96


class Claim(NamedTuple):
    name: str
    options: Options
    program: Program
    pooling: Pooling
    weights: int
    companions: int = 0
    """What a model that guesses, and a vision tower, take beyond their weights."""

    @property
    def footprint(self) -> Footprint:
        return Footprint.declared(self.program.cache_groups, self.options.kv_cache_dtype)

    @property
    def working(self) -> int:
        """A little over what the buffers of its largest step take."""
        program, rows, logits = self.program, self.options.max_num_batched_tokens, 0
        if program.is_encoder:
            # One long input may be under way, beside a step's whole ones.
            rows += encoder_config(self.options, program, self.pooling).max_model_len
        else:
            logits = min(rows, _LOGIT_ROWS) * program.vocab_size
        widths = [each.width for each in {b for op in program.ops for b in op.find(ops.Buffer)}]
        mixtures = (op for op in program.ops if isinstance(op, ops.Experts))
        routed = (op.choices.width * (op.downs[0].inputs + op.target.width) for op in mixtures)
        # The widest is there again, as it is prepared for a product and packed for attention.
        row = sum(widths) + 2 * max(widths) + 2 * max(routed, default=0)
        return _FLOAT_BYTES * (rows * row + logits) + self.companions

    def pool_for(self, tokens: int) -> int:
        context = self.options.max_model_len or min(tokens, self.program.max_context)
        return self.footprint.allocated(context, self.options.block_size)


class Allotment(NamedTuple):
    needs: Needs
    limits: SchedulerConfig
    """As if it had a pool of its own."""


def divide_memory(claims: list[Claim], budget: int) -> list[Allotment]:
    """Refuses a model that would not fit even alone."""
    left_by_all = budget - sum(claim.weights + claim.working for claim in claims)
    together = all(claim.pool_for(_USEFUL_CONTEXT) <= left_by_all for claim in claims)
    allotments = []
    for claim in claims:
        left = left_by_all if together else budget - claim.weights - claim.working
        try:
            allotments.append(_allot(claim, min(budget // 4, left), left))
        except OptionError as error:
            raise OptionError(f"{claim.name}: {error}") from error
        if (least := least_memory([allotments[-1].needs])) > budget:
            raise OptionError(
                f"{claim.name} needs {format_size(least)}, and the memory budget leaves "
                f"{format_size(max(0, budget))} for models; see --max-memory, --quantization and "
                "--max-model-len"
            )
    return allotments


def _allot(claim: Claim, usual_pool: int, most_pool: int) -> Allotment:
    options, program, footprint = claim.options, claim.program, claim.footprint
    if program.is_encoder:
        limits = encoder_config(options, program, claim.pooling)
        return Allotment(Needs(claim.weights, claim.working), limits)
    spare = max(usual_pool, min(most_pool, claim.pool_for(_USEFUL_CONTEXT)), claim.pool_for(1))
    limits = scheduler_config(options, footprint, program.max_context, spare)
    pool = limits.pages * footprint.unit(limits.block_size)
    least = footprint.allocated(limits.max_model_len, limits.block_size)
    needs = Needs(claim.weights, claim.working, pool if options.kv_cache_size else least, pool)
    return Allotment(needs, limits)
