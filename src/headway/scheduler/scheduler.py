"""Decides what each step computes. It has no tensors, no I/O and no clock of its own."""

from headway.cache.manager import CacheManager
from headway.core.errors import HeadwayError, Limit
from headway.core.sequence import Finish, Sequence
from headway.core.step import Chunk, StepPlan
from headway.scheduler.accounts import Accounts
from headway.scheduler.budget import StepBudget, decode_work
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.cost import CostModel
from headway.scheduler.order import Fair, FirstCome, Order


def is_streaming(sequence: Sequence) -> bool:
    return sequence.computed == len(sequence.tokens) - 1 >= sequence.prompt_length


class Scheduler:
    """A sequence is waiting, running (it holds a slot) or preempted, until it is finished."""

    def __init__(self, config: SchedulerConfig, cost: CostModel) -> None:
        self.config = config
        self.cost = cost
        self.budget = StepBudget(config, cost)
        reserve = config.max_model_len if config.kv_layout == "contiguous" else 0
        self.cache = CacheManager(
            config.pages, config.costs, config.block_size, config.prefix_caching, reserve
        )
        self.accounts = Accounts()
        self.order: Order = Fair(self.accounts) if config.policy == "fair" else FirstCome()
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        self.preempted: list[Sequence] = []
        self.waiting_tokens = 0
        self.waiting_pages = 0
        self.preemptions = 0
        self.binding: Limit | None = None
        """What kept sequences from starting at the last step."""

    @property
    def live(self) -> int:
        return len(self.waiting) + len(self.running) + len(self.preempted)

    @property
    def spare_pages(self) -> int:
        """Pages that no running sequence holds or will soon take."""
        return self.cache.pool.available - sum(map(self.cache.outlook, self.running))

    def add(self, sequence: Sequence, now: float) -> None:
        sequence.arrived_at = now
        self.accounts.arrive(sequence)
        self.order.add(sequence, now)
        self.waiting[sequence] = None
        self.waiting_tokens += len(sequence.tokens)
        self.waiting_pages += self.cache.outlook(sequence)

    def schedule(self, now: float) -> StepPlan:
        self._fill_slots(now)
        while wanted := self._plan(now):
            if plan := self._allocate(wanted):
                for sequence, _, _ in plan:
                    if sequence.started_at is None:
                        sequence.started_at = now
                return plan
        return []

    def advance(self, chunk: Chunk) -> None:
        sequence, start, end = chunk
        self.cache.advance(sequence, end)
        self.accounts.charge(sequence, end - start)
        if end > sequence.next_output:
            sequence.next_output = end

    def steady_steps(self, most: int) -> int:
        """For how many steps, up to `most`, the plan can only be one token for each stream.

        It holds until something arrives, is cancelled or runs out of time.
        """
        closed = self.config.batching == "static" or len(self.running) >= self.config.slots
        if self.preempted or (self.waiting and not closed):
            return 0
        for sequence in self.running:
            if not is_streaming(sequence):
                return 0
            most = min(most, sequence.max_length - len(sequence.tokens) - 1)
        shortfall, available = self.cache.shortfall, self.cache.pool.available
        while most and sum(shortfall(s, s.computed + most) for s in self.running) > available:
            most //= 2
        return most

    def finish(
        self, sequence: Sequence, finish: Finish, now: float, error: HeadwayError | None = None
    ) -> None:
        if sequence in self.waiting:
            self.order.remove(sequence)
            self._stop_waiting(sequence)
        elif sequence in self.running:
            del self.running[sequence]
        else:
            self.preempted.remove(sequence)
        self.cache.release(sequence)
        self.accounts.leave(sequence)
        sequence.finish, sequence.finished_at, sequence.error = finish, now, error
        if not self.waiting and not self.preempted:
            self.binding = None

    def _fill_slots(self, now: float) -> None:
        """Starts sequences in order until one does not fit. Nothing overtakes a preempted one."""
        self.binding = None
        if not self.waiting and not self.preempted:
            return
        batch_is_closed = self.config.batching == "static" and self.running and not self.preempted
        if batch_is_closed or len(self.running) >= self.config.slots:
            self.binding = Limit.SLOTS
            return
        spare, streams = self.spare_pages, decode_work(list(self.running))
        while self.preempted or self.waiting:
            sequence = self.preempted[-1] if self.preempted else self.order.first()
            length = len(sequence.tokens)
            spare -= self.cache.cost_to_start(sequence)
            streams = streams.plus_chunk(length - 1, length, 1)
            if len(self.running) >= self.config.slots:
                self.binding = Limit.SLOTS
            elif spare < 0:
                self.binding = Limit.MEMORY
            elif not self.budget.sustains(streams):
                self.binding = Limit.LATENCY
            if self.binding:
                return
            self._start(sequence, now)

    def _start(self, sequence: Sequence, now: float) -> None:
        self.running[sequence] = None
        if sequence in self.waiting:
            self.order.take(sequence, now)
            self._stop_waiting(sequence)
            self._skip_cached(sequence)
            self.accounts.start(sequence)
        else:
            self.preempted.pop()
            self._skip_cached(sequence)

    def _stop_waiting(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self.waiting_tokens -= len(sequence.tokens)
        self.waiting_pages -= self.cache.outlook(sequence)

    def _skip_cached(self, sequence: Sequence) -> None:
        skipped = self.cache.skip_cached(sequence)
        if sequence.first_token_at is None and not sequence.preemptions:
            sequence.cached_tokens += skipped

    def _plan(self, now: float) -> StepPlan:
        streams: list[Sequence] = []
        prompts: list[Sequence] = []
        for sequence in self.running:
            if sequence.guide and sequence.guide.mask is None:
                continue
            if is_streaming(sequence):
                streams.append(sequence)
            elif not self._awaits_leader(sequence):
                # Another request may have computed more of this prompt since the last step.
                self._skip_cached(sequence)
                prompts.append(sequence)
        plan = [Chunk(s, s.computed, s.computed + 1) for s in streams]
        if prompts:
            prompts = self.order.rank_prompts(prompts, now)
            plan += self.budget.prompt_chunks(decode_work(streams), prompts)
        return plan

    def _awaits_leader(self, sequence: Sequence) -> bool:
        leader = sequence.leader
        if leader not in self.running or leader is None or not self.cache.prefix_caching:
            return False
        if sequence.started_at is None:
            sequence.started_at = leader.started_at
        return leader.computed < leader.prompt_length and not sequence.reply_length

    def _allocate(self, plan: StepPlan) -> StepPlan:
        """Gives a plan its pages, preempting until they are there."""
        cache, size = self.cache, self.config.block_size

        def needs() -> dict[Chunk, int]:
            # A chunk that stays within a page that it has begun needs nothing.
            return {
                chunk: cache.shortfall(chunk.sequence, chunk.end)
                for chunk in plan
                if (chunk.start - 1) // size != (chunk.end - 1) // size
            }

        growing = needs()
        if self.config.costs.sliding and sum(growing.values()) > cache.pool.available:
            # A long chunk holds more than a window, which shorter ones avoid.
            plan = [
                Chunk(s, start, min(end, start // size * size + size)) for s, start, end in plan
            ]
            growing = needs()
        while sum(growing.values()) > cache.pool.available:
            victim = self.order.victim(list(self.running))
            del self.running[victim]
            self.preempted.append(victim)
            self.cache.release(victim)
            victim.preemptions += 1
            self.preemptions += 1
            self.binding = Limit.MEMORY
            plan = [chunk for chunk in plan if chunk.sequence is not victim]
            growing = needs()
        for sequence, _, end in growing:
            cache.grow(sequence, end)
        for sequence, _, end in plan if self.config.costs.slot else ():
            cache.plan_snapshots(sequence, end)
        return plan
