"""Gives sequences their state, sharing what is cached for the prefixes that they start with."""

from headway.cache.groups import (
    FullManager,
    RecurrentManager,
    Shared,
    SlidingManager,
    group_managers,
)
from headway.cache.pool import PagePool
from headway.cache.prefix import Prefix, PrefixIndex
from headway.core.sequence import Sequence
from headway.core.step import PageOp
from headway.models.footprint import Kind, PageCosts

# A template may rewrite the last few tokens of a prompt when it becomes an earlier turn.
_UNSTABLE_TAIL = 8
_FIRST_MILESTONE = 64


class CacheManager:
    """One model's share of a pool. Amounts of memory are in the pool's units."""

    def __init__(
        self,
        pool: PagePool,
        costs: PageCosts,
        block_size: int,
        prefix_caching: bool,
        reserve: int = 0,
    ) -> None:
        """`reserve` is the number of tokens that each sequence holds room for from its start."""
        self.pool = pool
        self.block_size = block_size
        self.prefix_caching = prefix_caching and not reserve
        self.page_ops: list[PageOp] = []
        """What the executor must do, in order, before its next step."""
        self.promised_elsewhere = 0
        """Of a shared pool, what other models will soon take."""
        self._costs = costs
        self._reserve = reserve
        self._index = PrefixIndex()
        self._reached: dict[Sequence, Prefix | str] = {}
        self._branches: dict[Sequence, int] = {}
        # Each running sequence's expected growth, their sum, and those whose part is out of date.
        self._growth: dict[Sequence, int] = {}
        self._total_growth = 0
        self._outdated: set[Sequence] = set()
        shared = Shared(pool, self._index, block_size, reserve, self.page_ops)
        self.groups = group_managers(costs, shared)
        self._full = [group for group in self.groups if isinstance(group, FullManager)]
        self._sliding = [group for group in self.groups if isinstance(group, SlidingManager)]
        self._recurrent = [group for group in self.groups if isinstance(group, RecurrentManager)]
        self.slides = bool(self._sliding)
        self.recurs = bool(self._recurrent)

    @property
    def spare(self) -> int:
        """What no running sequence holds or will soon take."""
        return self.pool.available - self.promised - self.promised_elsewhere

    @property
    def promised(self) -> int:
        """What this model's running sequences will soon take."""
        for sequence in self._outdated:
            growth = self.expected_growth(sequence)
            self._total_growth += growth - self._growth.get(sequence, 0)
            self._growth[sequence] = growth
        self._outdated.clear()
        return self._total_growth

    def held_by_kind(self) -> list[int]:
        return [
            sum(group.pages.held for group in self.groups if group.cost.kind is kind)
            for kind in Kind
        ]

    def take_page_ops(self) -> tuple[PageOp, ...]:
        page_ops = tuple(self.page_ops)
        self.page_ops.clear()
        return page_ops

    def shortfall(self, sequence: Sequence, end: int) -> int:
        """What a sequence must take to compute up to `end` in one step."""
        total = 0
        for group in self.groups:
            total += group.missing(sequence, end) * group.cost.units
        return total

    def expected_growth(self, sequence: Sequence) -> int:
        """What a sequence will soon take: for the tokens that it has, and a page's worth more."""
        length = min(sequence.length + self.block_size, sequence.request.max_length)
        growth = self._costs.of(max(length, self._reserve), self.block_size)
        for group in self.groups:
            growth -= group.held(sequence) * group.cost.units
        return max(0, growth)

    def cost_to_start(self, sequence: Sequence) -> int:
        """Pages that others already hold come free. A window's soon part, so they do not."""
        cost = self.expected_growth(sequence)
        if prefixes := self._usable(sequence):
            for group in self._full:
                cost -= group.held_by_others(prefixes) * group.cost.units
        return cost

    def cached_tokens(self, sequence: Sequence) -> int:
        return len(self._usable(sequence)) * self.block_size

    def grow(self, sequence: Sequence, end: int) -> None:
        self._outdated.add(sequence)
        for group in self.groups:
            group.grow(sequence, end)

    def plan_snapshots(self, sequence: Sequence, end: int) -> None:
        """Recurrent state cannot rewind, so it is saved where a later request may resume."""
        if not self.prefix_caching or sequence.computed >= sequence.prompt_length:
            return
        cost = sum(group.cost.units for group in self._recurrent)
        for position in self._resume_points(sequence):
            if sequence.computed < position <= end and self.pool.available >= cost:
                for group in self._recurrent:
                    group.plan_snapshot(sequence, position)

    def skip_cached(self, sequence: Sequence) -> int:
        """Moves a sequence past whatever is cached, and returns the number of tokens skipped."""
        self._outdated.add(sequence)
        known = self._known(sequence)
        if not known:
            return 0
        first = sequence.computed // self.block_size
        self._branches[sequence] = (first + len(known)) * self.block_size
        prefixes = self._resumable(first, known)
        if not prefixes:
            return 0

        pinned = [group.pin(first, prefixes) for group in self.groups]
        cost = sum(group.missing_to_resume(sequence) * group.cost.units for group in self.groups)
        if cost > self.pool.available:
            for group, pages in zip(self.groups, pinned, strict=True):
                group.give_back(pages)
            return 0
        for group in (*self._recurrent, *self._full, *self._sliding):
            group.resume(sequence, first, prefixes)

        prefixes[-1].users += 1
        self._index.drop(self._reached.get(sequence, ""))
        self._reached[sequence] = prefixes[-1]
        skipped = (first + len(prefixes)) * self.block_size - sequence.computed
        sequence.computed += skipped
        return skipped

    def commit(self, sequence: Sequence, end: int) -> None:
        """Records that positions up to `end` are computed for good."""
        first = sequence.computed // self.block_size
        filled = end // self.block_size
        sequence.computed = end
        if filled > first:
            self._outdated.add(sequence)
            if self.prefix_caching:
                self._cache_pages(sequence, first, filled)
        if self.slides:
            for group in self._sliding:
                if group.slide(sequence):
                    self._outdated.add(sequence)

    def recount(self, sequence: Sequence) -> None:
        """Its length has changed since its last commit."""
        self._outdated.add(sequence)

    def evict_all(self) -> None:
        """Forgets every prefix that no sequence holds."""
        for group in self.groups:
            self.pool.evict_all(group.pages)

    def forget_memory(self) -> None:
        """The executor has gone with all its pages, of which no sequence held any."""
        self.evict_all()
        for group in self.groups:
            self.pool.release_free(group.pages)
        self.page_ops.clear()

    def release(self, sequence: Sequence) -> None:
        # What is given back first is evicted first.
        for group in (*self._sliding, *self._full, *self._recurrent):
            group.release(sequence)
        sequence.computed = 0
        self._total_growth -= self._growth.pop(sequence, 0)
        self._outdated.discard(sequence)
        self._index.drop(self._reached.pop(sequence, ""))
        self._branches.pop(sequence, None)

    def _cache_pages(self, sequence: Sequence, first: int, end: int) -> None:
        prefix = self._reached.get(sequence, sequence.request.cache_salt)
        for index, tokens in enumerate(sequence.pages(first, end, self.block_size), first):
            prefix = self._index.extend(prefix, tokens)
            for group in self.groups:
                group.cache_page(sequence, index, prefix)
        self._reached[sequence] = prefix

    def _resume_points(self, sequence: Sequence) -> list[int]:
        """Near the prompt's end, where it leaves a known prefix, and at powers of two.

        Those give a prefix that is shared for the first time at least half its length.
        """
        size = self.block_size
        length = sequence.prompt_length
        last = length - (_UNSTABLE_TAIL if length >= size + _UNSTABLE_TAIL else 1)
        points = [last, self._branches.get(sequence, 0)]
        milestone = _FIRST_MILESTONE
        while milestone <= last:
            points.append(milestone)
            milestone *= 2
        return list(dict.fromkeys(point // size * size for point in points))

    def _known(self, sequence: Sequence) -> list[Prefix]:
        """Prefixes that have been seen, beyond the sequence's last full page."""
        found: list[Prefix] = []
        if not self.prefix_caching:
            return found
        before = self._reached.get(sequence, sequence.request.cache_salt)
        size = self.block_size
        for tokens in sequence.pages(sequence.computed // size, sequence.next_output // size, size):
            prefix = self._index.find(before, tokens)
            if prefix is None:
                return found
            for group in self._full:
                if group.number not in prefix.pages:
                    return found
            found.append(prefix)
            before = prefix
        return found

    def _usable(self, sequence: Sequence) -> list[Prefix]:
        return self._resumable(sequence.computed // self.block_size, self._known(sequence))

    def _resumable(self, first: int, known: list[Prefix]) -> list[Prefix]:
        """Up to the last prefix after which every group has what it needs to resume."""
        groups = [*self._sliding, *self._recurrent]
        if not groups:
            return known
        last_gaps = dict.fromkeys(groups, -1)
        count = 0
        for index, prefix in enumerate(known, first):
            for group in groups:
                if group.number not in prefix.pages:
                    last_gaps[group] = index
            if all(gap < group.first_needed(index + 1) for group, gap in last_gaps.items()):
                count = index + 1 - first
        return known[:count]
