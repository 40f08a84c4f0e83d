"""Decides what each step computes. It has no tensors, no I/O and no clock of its own."""

import heapq
import math

from headway.cache.manager import CacheManager
from headway.cache.pool import PagePool
from headway.core.errors import HeadwayError, Limit
from headway.core.sequence import NO_SLOT, Finish, Sequence
from headway.core.step import ImagePiece, PageRelease, StepInput
from headway.scheduler.accounts import Accounts
from headway.scheduler.budget import StepBudget, decode_work
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.cost import CostModel, Work
from headway.scheduler.images import ImageScheduler
from headway.scheduler.plan import StepPlan, step_input
from headway.scheduler.policy import Fair, FirstCome, SchedulingPolicy

_USUAL_CHUNK = Work().plus_chunk(0, 64, 0)


def is_streaming(sequence: Sequence) -> bool:
    return sequence.computed >= sequence.length - 1 >= sequence.prompt_length


class Scheduler:
    """A sequence is waiting, running (it holds a slot) or preempted, until it is finished."""

    budget_kind = StepBudget

    def __init__(
        self,
        config: SchedulerConfig,
        cost: CostModel,
        pool: PagePool | None = None,
        accounts: Accounts | None = None,
    ) -> None:
        """`pool` and `accounts` are those that other models' schedulers use too."""
        self.config = config
        self.budget = self.budget_kind(config, cost)
        self.images: ImageScheduler | None = None
        """Set if the model has a vision tower."""
        self.price = 1.0
        """Of one of this model's tokens, beside those other models'."""
        self.open_until = math.inf
        """What arrives later must wait, because the model is leaving memory or is not in it."""
        reserve = config.max_model_len if config.kv_layout == "contiguous" else 0
        self.cache = CacheManager(
            pool or PagePool(config.pages),
            config.costs,
            config.block_size,
            config.prefix_caching,
            reserve,
        )
        self.accounts = accounts or Accounts()
        self.policy: SchedulingPolicy = (
            Fair(self.accounts) if config.policy == "fair" else FirstCome()
        )
        self.waiting: dict[Sequence, None] = {}
        self.running: dict[Sequence, None] = {}
        self.preempted: list[Sequence] = []
        self.waiting_tokens = 0
        self.waiting_pages = 0
        self.preemptions = 0
        self.binding: Limit | None = None
        """What kept sequences from starting at the last step."""
        # A heap, so that executors only ever see as many slots as have been needed at once.
        self._free_slots: list[int] = []
        # Running sequences that the executor has not yet been told of.
        self._started: dict[Sequence, None] = {}

    @property
    def cost(self) -> CostModel:
        return self.budget.cost

    @cost.setter
    def cost(self, cost: CostModel) -> None:
        self.budget.cost = cost

    @property
    def next_to_start(self) -> Sequence | None:
        if self.preempted:
            return self.preempted[-1]
        first = self.policy.first() if self.waiting else None
        return first if first and first.arrived_at <= self.open_until else None

    @property
    def live(self) -> int:
        return len(self.waiting) + len(self.running) + len(self.preempted)

    @property
    def is_only_streaming(self) -> bool:
        """Whether the next step will have no prompt, as far as is known before it is planned."""
        is_about_to_start = (self.waiting or self.preempted) and not self.binding
        return not is_about_to_start and all(map(is_streaming, self.running))

    def add(self, sequence: Sequence, now: float) -> None:
        sequence.arrived_at, sequence.price = now, self.price
        self.accounts.arrive(sequence)
        self.policy.add(sequence, now)
        self.waiting[sequence] = None
        self.waiting_tokens += sequence.length
        self.waiting_pages += self.cache.expected_growth(sequence)

    def schedule(self, now: float) -> StepPlan:
        self._fill_slots(now)
        while wanted := self._plan(now, with_drafts=True):
            if plan := self._allocate(wanted, now):
                return plan
        return []

    def schedule_ahead(self, now: float) -> StepPlan:
        """The step after one that is committed, and whose draws are not yet known.

        There is none if pages are short, since those draws may end a sequence and so free some.
        """
        self._fill_slots(now)
        wanted = self._plan(now, with_drafts=False)
        return self._allocate(wanted, now) if self._fits(self._growing(wanted)) else []

    def step_input(self, plan: StepPlan) -> StepInput:
        """What an executor needs to run a plan, if it has had every earlier step."""
        started = list(self._started)
        self._started.clear()
        return step_input(plan, started, self.cache)

    def work_of(self, plan: StepPlan, step: StepInput) -> Work:
        return Work.of(step)

    def commit(self, sequence: Sequence, end: int, rows: int) -> None:
        """A step spent `rows` on a sequence, whose positions up to `end` are now final."""
        self.cache.commit(sequence, end)
        self.accounts.charge(sequence, rows)

    def take_image_piece(self, now: float) -> tuple[Sequence, ImagePiece] | None:
        """The tower's part in the step that has just been planned."""
        if not self.images or not (planned := self.images.planned):
            return None
        self.images.planned, sequence = None, planned[0]
        if sequence not in self.running:
            return None
        sequence.started_at = sequence.started_at or now
        return planned

    def commit_image_piece(self, sequence: Sequence, piece: ImagePiece, seconds: float) -> None:
        """Its tenant pays for as many tokens of a prompt as would have taken that long."""
        assert self.images
        self.images.commit(piece, seconds)
        token_seconds = self.cost.predict(_USUAL_CHUNK) / _USUAL_CHUNK.tokens
        self.accounts.charge(sequence, math.ceil(seconds / token_seconds))

    def recount(self, sequence: Sequence, end: int, rows: int) -> None:
        """Takes the place of `commit` for a step that was committed before its result was known."""
        self.cache.recount(sequence)

    def abandon(self, step: StepInput) -> None:
        """Nobody knows how much of this step its executor took in, so every slot starts again."""
        self.cache.page_ops[:0] = [op for op in step.page_ops if isinstance(op, PageRelease)]
        if self.images:
            self.images.abandon()
        for sequence in reversed(list(self.running)):
            self._preempt(sequence)

    def finish(
        self, sequence: Sequence, finish: Finish, now: float, error: HeadwayError | None = None
    ) -> None:
        if sequence in self.waiting:
            self.policy.remove(sequence)
            self._stop_waiting(sequence)
        elif sequence in self.running:
            self._leave_slot(sequence)
        else:
            self.preempted.remove(sequence)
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
        spare = self.cache.spare
        streams = decode_work(self.running)
        while sequence := self.next_to_start:
            length = sequence.length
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
        if self.waiting:
            self.binding = Limit.MEMORY

    def _start(self, sequence: Sequence, now: float) -> None:
        sequence.slot = heapq.heappop(self._free_slots) if self._free_slots else len(self.running)
        self.running[sequence] = None
        self._started[sequence] = None
        if sequence in self.waiting:
            self.policy.take(sequence, now)
            self._stop_waiting(sequence)
            self._skip_cached(sequence)
            self.accounts.start(sequence)
        else:
            self.preempted.pop()
            self._skip_cached(sequence)

    def _leave_slot(self, sequence: Sequence) -> None:
        self.cache.release(sequence)
        del self.running[sequence]
        self._started.pop(sequence, None)
        heapq.heappush(self._free_slots, sequence.slot)
        sequence.slot = NO_SLOT

    def _preempt(self, sequence: Sequence) -> None:
        self._leave_slot(sequence)
        self.preempted.append(sequence)
        sequence.preemptions += 1
        self.preemptions += 1

    def _stop_waiting(self, sequence: Sequence) -> None:
        del self.waiting[sequence]
        self.waiting_tokens -= sequence.length
        self.waiting_pages -= self.cache.expected_growth(sequence)

    def _skip_cached(self, sequence: Sequence) -> None:
        skipped = self.cache.skip_cached(sequence)
        if sequence.first_token_at is None and not sequence.preemptions:
            sequence.cached_tokens += skipped

    def _plan(self, now: float, with_drafts: bool) -> StepPlan:
        plan: StepPlan = []
        prompts: list[Sequence] = []
        drafted = False
        if self.images:
            self.images.planned = None
        for sequence in self.running:
            if sequence.guide and sequence.guide.mask is None:
                continue
            if sequence.reply and sequence.computed + 1 == sequence.length:
                plan.append((sequence, sequence.computed, sequence.length))
                if sequence.draft.tokens:
                    drafted = True
            elif sequence.computed == sequence.length:
                # Its next token is being drawn, and needs a row unless it is the last.
                if sequence.length + 1 < sequence.request.max_length:
                    plan.append((sequence, sequence.length, sequence.length + 1))
            elif not self._awaits_leader(sequence):
                # Another request may have computed more of this prompt since the last step.
                self._skip_cached(sequence)
                prompts.append(sequence)
        if prompts:
            streams = decode_work([sequence for sequence, _, _ in plan])
            ranked = self.policy.rank_prompts(prompts, now)
            if self.images:
                plan += self.images.prompt_chunks(streams, ranked, self.running)
            else:
                plan += self.budget.prompt_chunks(streams, ranked)
        elif drafted and with_drafts:
            self._add_drafts(plan)
        return plan

    def _add_drafts(self, plan: StepPlan) -> None:
        """Gives drafts the rows that are left in a step with no prompt."""
        room = self.config.max_num_batched_tokens - sum(end - start for _, start, end in plan)
        for index, (sequence, start, end) in enumerate(plan):
            count = min(len(sequence.draft.tokens), room, sequence.request.max_length - end - 1)
            plan[index] = (sequence, start, end + count)
            room -= count

    def _awaits_leader(self, sequence: Sequence) -> bool:
        leader = sequence.leader
        if leader not in self.running or leader is None or not self.cache.prefix_caching:
            return False
        if sequence.started_at is None:
            sequence.started_at = leader.started_at
        return leader.computed < leader.prompt_length and not sequence.reply_length

    def _allocate(self, plan: StepPlan, now: float) -> StepPlan:
        """Gives a plan its pages, preempting until they are there."""
        cache = self.cache
        growing = self._growing(plan)
        if not self._fits(growing):
            plan = self._shortened(plan)
            growing = self._growing(plan)
            while not self._fits(growing):
                victim = self.policy.victim(list(self.running))
                self._preempt(victim)
                self.binding = Limit.MEMORY
                plan = [chunk for chunk in plan if chunk[0] is not victim]
                growing = self._growing(plan)
        for sequence, _, end in growing:
            cache.grow(sequence, end)
        if cache.recurs:
            for sequence, _, end in plan:
                cache.plan_snapshots(sequence, end)
        for sequence, _, _ in plan:
            if sequence.started_at is None:
                sequence.started_at = now
        return plan

    def _growing(self, plan: StepPlan) -> StepPlan:
        """A chunk that stays within a page that it has begun needs nothing."""
        size = self.config.block_size
        return [
            (sequence, start, end)
            for sequence, start, end in plan
            if (start - 1) // size != (end - 1) // size
        ]

    def _fits(self, plan: StepPlan) -> bool:
        needed = sum([self.cache.shortfall(sequence, end) for sequence, _, end in plan])
        return needed <= self.cache.pool.available

    def _shortened(self, plan: StepPlan) -> StepPlan:
        """Without what can wait: drafts, and chunks so long that they hold more than a window."""
        size = self.config.block_size
        shortened = []
        for sequence, start, end in plan:
            end = min(end, sequence.length)
            if self.cache.slides:
                end = sequence.request.chunk_end(min(end, start // size * size + size))
            shortened.append((sequence, start, end))
        return shortened
