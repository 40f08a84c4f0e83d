"""The scheduler's limits. Times are in seconds."""

from dataclasses import dataclass
from typing import Literal

from headway.models.state import PageCosts

Policy = Literal["fair", "fcfs"]
Batching = Literal["continuous", "static"]
KvLayout = Literal["paged", "contiguous"]


@dataclass(frozen=True, kw_only=True)
class SchedulerConfig:
    pages: int
    """The pool's size, in the units of `costs`."""
    costs: PageCosts = PageCosts()  # noqa: RUF009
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
        """Of each kind, if it had the pool to itself."""
        return [
            cost and min(self.pages // cost, 2**30 // self.block_size) for cost in self.costs[:3]
        ]

    @property
    def cache_tokens(self) -> int:
        """About how many tokens of prefixes the pool can keep."""
        return self.pages // max(1, self.costs.full + self.costs.sliding) * self.block_size

    @property
    def slots(self) -> int:
        """Each stream needs a token of every step."""
        return min(self.max_num_seqs, self.max_num_batched_tokens)
