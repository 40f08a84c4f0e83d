"""Gives sequences their state, sharing what is cached for the prefixes that they start with."""

from headway.cache.pool import PagePool
from headway.cache.prefix import Prefix, PrefixIndex
from headway.core.sequence import Sequence
from headway.core.step import Copy, Kind
from headway.models.state import PageCosts, pages_for

FULL, WINDOW, SLOT = Kind

# A template may rewrite the last few tokens of a prompt when it becomes an earlier turn.
_UNSTABLE_TAIL = 8
_FIRST_MILESTONE = 64


class CacheManager:
    def __init__(
        self, size: int, costs: PageCosts, block_size: int, prefix_caching: bool, reserve: int = 0
    ) -> None:
        """`reserve` is the number of tokens that each sequence holds room for from its start."""
        self.block_size = block_size
        self.prefix_caching = prefix_caching and not reserve
        self._costs = costs
        self._reserve = reserve
        self._index = PrefixIndex()
        self._reached: dict[Sequence, Prefix | str] = {}
        self._branches: dict[Sequence, int] = {}
        self.pool = PagePool(size, costs[:3], self._index.forget)

    def shortfall(self, sequence: Sequence, end: int) -> int:
        """What a sequence must take to compute up to `end` in one step."""
        full, window, slot = self._missing(sequence, end)
        return full * self._costs.full + window * self._costs.sliding + slot * self._costs.slot

    def outlook(self, sequence: Sequence) -> int:
        """What a sequence will soon take: for the tokens that it has, and a page's worth more."""
        costs = self._costs
        soon = min(len(sequence.tokens) + self.block_size, sequence.max_length)
        held = len(sequence.pages) * costs.full + len(sequence.window_pages) * costs.sliding
        held += costs.slot * (sequence.slot is not None)
        return max(0, costs.of(max(soon, self._reserve), self.block_size) - held)

    def cost_to_start(self, sequence: Sequence) -> int:
        """Pages that others already hold come free. A window's soon part, so they do not."""
        shared, holders = self._usable(sequence), self.pool.shelves[FULL].holders
        free = sum(prefix.pages.get(FULL) in holders for prefix in shared)
        return self.outlook(sequence) - free * self._costs.full

    def cached_tokens(self, sequence: Sequence) -> int:
        return len(self._usable(sequence)) * self.block_size

    def grow(self, sequence: Sequence, end: int) -> None:
        full, window, slot = self._missing(sequence, end)
        sequence.pages += [self.pool.take(FULL) for _ in range(full)]
        sequence.window_pages += [self.pool.take(WINDOW) for _ in range(window)]
        if slot:
            sequence.slot = self.pool.take(SLOT)

    def plan_snapshots(self, sequence: Sequence, end: int) -> None:
        """Recurrent state cannot rewind, so it is saved where a later request may resume.

        That is near the prompt's end, where it leaves a known prefix, and at powers of two, which
        give a prefix that is shared for the first time at least half its length.
        """
        length, size = sequence.prompt_length, self.block_size
        if not (self._costs.slot and self.prefix_caching and sequence.computed < length):
            return
        last = length - (_UNSTABLE_TAIL if length >= size + _UNSTABLE_TAIL else 1)
        milestones = [_FIRST_MILESTONE << i for i in range((last // _FIRST_MILESTONE).bit_length())]
        wanted = [at // size * size for at in (last, self._branches.get(sequence, 0), *milestones)]
        for position in dict.fromkeys(wanted):
            if sequence.computed < position <= end and self.pool.available >= self._costs.slot:
                sequence.snapshots[position] = self.pool.take(SLOT)

    def skip_cached(self, sequence: Sequence) -> int:
        """Moves a sequence past whatever is cached, and returns the number of tokens skipped."""
        known = self._known(sequence)
        if not known:
            return 0
        size, pool, before = self.block_size, self.pool, sequence.computed
        first = before // size
        self._branches[sequence] = (first + len(known)) * size
        found = self._resumable(first, known)
        if not found:
            return 0
        end, old_window_start = (first + len(found)) * size, sequence.window_start
        full = [prefix.pages[FULL] for prefix in found if self._costs.full]
        window_start = self._first_in_window(end)
        in_window = found[max(0, window_start - first) :] if self._costs.sliding else []
        window = [prefix.pages[WINDOW] for prefix in in_window]
        snapshot = [found[-1].pages[SLOT]] if self._costs.slot else []
        for kind, pages in zip(Kind, (full, window, snapshot), strict=True):
            for page in pages:
                pool.share(kind, page)
        if snapshot and sequence.slot is None:
            if pool.available < self._costs.slot:
                for kind, pages in zip(Kind, (full, window, snapshot), strict=True):
                    self._let_go(kind, pages)
                return 0
            sequence.slot = pool.take(SLOT)
        if sequence.slot is not None:
            pool.chores.append(Copy(snapshot[0], sequence.slot))
            self._let_go(SLOT, snapshot)
        self._let_go(FULL, sequence.pages[first:])
        sequence.pages[first:] = full
        if self._costs.sliding:
            self._slide(sequence, min(first, window_start))
            own = first - max(old_window_start, min(first, window_start))
            self._let_go(WINDOW, sequence.window_pages[own:])
            sequence.window_pages[own:], sequence.window_start = window, window_start
        found[-1].users += 1
        self._index.drop(self._reached.get(sequence, ""))
        self._reached[sequence], sequence.computed = found[-1], end
        return end - before

    def advance(self, sequence: Sequence, end: int) -> None:
        """Records that positions up to `end` are computed, and indexes the pages that filled."""
        size, index = self.block_size, self._index
        first, sequence.computed = sequence.computed // size, end
        for at in range(first, end // size if self.prefix_caching else 0):
            before = self._reached.get(sequence, sequence.cache_salt)
            prefix = index.extend(before, sequence.tokens[at * size : (at + 1) * size])
            self._reached[sequence] = prefix
            if self._costs.full:
                own = sequence.pages[at]
                if (cached := index.attach(prefix, FULL, own)) != own:
                    self.pool.share(FULL, cached)
                    self.pool.release(FULL, own, keep=False)
                    sequence.pages[at] = cached
            if self._costs.sliding:
                index.attach(prefix, WINDOW, sequence.window_pages[at - sequence.window_start])
            if (snapshot := sequence.snapshots.pop((at + 1) * size, None)) is not None:
                index.attach(prefix, SLOT, snapshot)
                self._let_go(SLOT, [snapshot])
        if self._costs.sliding:
            self._slide(sequence, self._first_in_window(end))

    def release(self, sequence: Sequence) -> None:
        self._let_go(WINDOW, sequence.window_pages)
        self._let_go(FULL, sequence.pages)
        self._let_go(SLOT, [] if sequence.slot is None else [sequence.slot])
        sequence.pages, sequence.window_pages, sequence.slot = [], [], None
        sequence.computed = sequence.window_start = 0
        self._index.drop(self._reached.pop(sequence, ""))
        self._branches.pop(sequence, None)

    def _missing(self, sequence: Sequence, end: int) -> tuple[int, int, int]:
        costs, size = self._costs, self.block_size
        full = pages_for(max(end, self._reserve), size) - len(sequence.pages)
        window = pages_for(end, size) - sequence.window_start - len(sequence.window_pages)
        slot = int(costs.slot > 0 and sequence.slot is None)
        return max(0, full) if costs.full else 0, max(0, window) if costs.sliding else 0, slot

    def _first_in_window(self, position: int) -> int:
        return max(0, position - self._costs.window + 1) // self.block_size

    def _slide(self, sequence: Sequence, first_page: int) -> None:
        if (left := first_page - sequence.window_start) > 0:
            self._let_go(WINDOW, sequence.window_pages[:left])
            del sequence.window_pages[:left]
            sequence.window_start = first_page

    def _let_go(self, kind: Kind, pages: list[int]) -> None:
        # From the end, so that a prefix outlives what follows it.
        for page in reversed(pages):
            self.pool.release(kind, page, keep=page in self._index.owners[kind])

    def _known(self, sequence: Sequence) -> list[Prefix]:
        """Prefixes that have been seen, beyond the sequence's last full page."""
        found: list[Prefix] = []
        if not self.prefix_caching:
            return found
        size, before = self.block_size, self._reached.get(sequence, sequence.cache_salt)
        for at in range(sequence.computed // size * size, sequence.next_output - size + 1, size):
            prefix = self._index.find(before, sequence.tokens[at : at + size])
            if prefix is None or (self._costs.full and FULL not in prefix.pages):
                break
            found.append(before := prefix)
        return found

    def _usable(self, sequence: Sequence) -> list[Prefix]:
        return self._resumable(sequence.computed // self.block_size, self._known(sequence))

    def _resumable(self, first: int, known: list[Prefix]) -> list[Prefix]:
        """Up to the last prefix that has its whole window and its snapshot."""
        costs, best, last_gap = self._costs, 0, -1
        if not (costs.sliding or costs.slot):
            return known
        for at, prefix in enumerate(known, first):
            if costs.sliding and WINDOW not in prefix.pages:
                last_gap = at
            has_window = last_gap < self._first_in_window((at + 1) * self.block_size)
            if has_window and (SLOT in prefix.pages or not costs.slot):
                best = at + 1 - first
        return known[:best]
