"""The scheduler's limits. Times are in seconds."""

from dataclasses import dataclass, field
from typing import Literal

from headway.models.footprint import Kind, PageCosts

Policy = Literal["fair", "fcfs"]
Batching = Literal["continuous", "static"]
KvLayout = Literal["paged", "contiguous"]

MAX_POOL_TOKENS = 2**30


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    pages: int
    """The pool's size, in the units of `costs`."""
    costs: PageCosts = field(default_factory=PageCosts)
    block_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    max_queue: int
    queue_timeout: float | None = None
    request_timeout: float | None = None
    itl_budget: float | None = None
    ttft_budget: float | None = None
    policy: Policy = "fair"
    batching: Batching = "continuous"
    kv_layout: KvLayout = "paged"
    prefix_caching: bool = True

    @property
    def most_pages(self) -> list[int]:
        """Of each cache group, if it had the pool to itself."""
        most = MAX_POOL_TOKENS // self.block_size
        return [min(self.pages // max(1, group.units), most) for group in self.costs.groups]

    @property
    def cache_tokens(self) -> int:
        """About how many tokens of prefixes the pool can keep."""
        units = self.costs.units(Kind.FULL, Kind.SLIDING)
        return self.pages // max(1, units) * self.block_size if self.costs.groups else 0

    @property
    def slots(self) -> int:
        """Each stream needs a token of every step."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)
