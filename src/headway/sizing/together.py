"""What several models take in one process, by the arithmetic that `serve` itself uses."""

from dataclasses import dataclass
from typing import NamedTuple

from headway.config.memory import REQUEST_BYTES, Claim, divide_memory
from headway.config.options import Options
from headway.core.errors import ModelError
from headway.models.anatomy import Anatomy
from headway.models.pooling import Task, pooling_of
from headway.scheduler.residency import Needs, least_memory
from headway.sizing.describe import Holding, read_spec
from headway.weights.source import find_config

# Python and the server's libraries; and for each token of a vocabulary, the tokenizer's tables.
_PROCESS_BYTES, _TOKEN_BYTES = 80 * 2**20, 1200


class Member(NamedTuple):
    name: str
    task: Task
    needs: Needs
    context: int
    request_bytes: int
    """Of the pool, for one request of that context."""


@dataclass(frozen=True)
class Together:
    members: list[Member]
    memory: int
    process: int
    """What the process takes without any weights."""

    @property
    def least(self) -> int:
        """The memory in which all stay loaded."""
        return self.process + least_memory([each.needs for each in self.members])

    @property
    def fits(self) -> bool:
        return self.least <= self.memory

    def requests(self, member: Member) -> int | None:
        """How many fit the pool: beside all the models, or alone if those take turns."""
        loaded = self.members if self.fits else [member]
        pool = self.memory - self.process - sum(each.needs.fixed for each in loaded)
        return pool // member.request_bytes if member.request_bytes else None


def claim_of(name: str, source: str, options: Options) -> Claim:
    config = find_config(source, options.revision)
    anatomy = Anatomy(config)
    if anatomy.refusal or not anatomy.program:
        raise ModelError(f"Headway could not serve {name}: {anatomy.refusal}")
    holding = Holding(quantization=options.quantization, kv_dtype=options.kv_cache_dtype)
    weights = read_spec(source, holding, options.revision).weight_bytes
    return Claim(name, options, anatomy.program, pooling_of(config), weights)


def size_together(claims: list[Claim], memory: int) -> Together:
    tokens = sum(claim.program.vocab_size for claim in claims)
    process = _PROCESS_BYTES + _TOKEN_BYTES * tokens + REQUEST_BYTES
    members = []
    for claim, (needs, limits) in zip(claims, divide_memory(claims, memory - process), strict=True):
        context = limits.max_model_len
        task = claim.pooling.task if claim.program.is_encoder else "generate"
        request = claim.footprint.allocated(context, limits.block_size)
        members.append(Member(claim.name, task, needs, context, request))
    return Together(members, memory, process)
