"""Gives sequences their pages, sharing the full ones whose tokens and prefix agree."""

from headway.cache.pool import PagePool
from headway.cache.prefix import Prefix, PrefixIndex
from headway.core.sequence import Sequence
from headway.models.state import pages_for


class CacheManager:
    def __init__(self, pages: int, block_size: int, prefix_caching: bool, reserve: int = 0) -> None:
        """`reserve` is the number of tokens that each sequence holds room for from its start."""
        self.block_size = block_size
        self.prefix_caching = prefix_caching and not reserve
        self._reserve = reserve
        self._index = PrefixIndex()
        self.pool = PagePool(pages, self._index.forget)

    def shortfall(self, sequence: Sequence, tokens: int) -> int:
        """The pages that a sequence must take to hold this many tokens."""
        return max(0, pages_for(max(tokens, self._reserve), self.block_size) - len(sequence.pages))

    def outlook(self, sequence: Sequence) -> int:
        """The pages that a sequence will soon take: for what it has, and a page's worth more."""
        soon = min(len(sequence.tokens) + self.block_size, sequence.max_length)
        return self.shortfall(sequence, soon)

    def cost_to_start(self, sequence: Sequence) -> int:
        """Pages that others already hold come free."""
        return self.outlook(sequence) - sum(map(self.pool.is_held, self.find_cached(sequence)))

    def grow(self, sequence: Sequence, pages: int) -> None:
        sequence.pages += [self.pool.take() for _ in range(pages)]

    def find_cached(self, sequence: Sequence) -> list[int]:
        """Cached pages that follow the sequence's last full one."""
        found: list[int] = []
        if not self.prefix_caching:
            return found
        size, first = self.block_size, sequence.computed // self.block_size
        prefix = self._prefix_before(sequence, first)
        for at in range(first * size, sequence.next_output - size + 1, size):
            page = self._index.find(prefix, sequence.tokens[at : at + size])
            if page is None:
                break
            found.append(page)
            prefix = self._index.prefix_through(page)
        return found

    def skip_cached(self, sequence: Sequence) -> int:
        """Moves a sequence past whatever is cached, and returns the number of tokens skipped."""
        found = self.find_cached(sequence)
        if not found:
            return 0
        self._truncate(sequence, sequence.computed // self.block_size)
        for page in found:
            self.pool.share(page)
        sequence.pages += found
        before, sequence.computed = sequence.computed, len(sequence.pages) * self.block_size
        return sequence.computed - before

    def advance(self, sequence: Sequence, end: int) -> None:
        """Records that positions up to `end` are computed, and indexes the pages that filled."""
        size = self.block_size
        first, sequence.computed = sequence.computed // size, end
        if not self.prefix_caching:
            return
        for at in range(first, end // size):
            own, tokens = sequence.pages[at], sequence.tokens[at * size : (at + 1) * size]
            indexed = self._index.add(self._prefix_before(sequence, at), tokens, own)
            if indexed != own:
                self.pool.share(indexed)
                self.pool.release(own, keep=False)
                sequence.pages[at] = indexed

    def release(self, sequence: Sequence) -> None:
        self._truncate(sequence, 0)
        sequence.computed = 0

    def _truncate(self, sequence: Sequence, pages: int) -> None:
        # From the end, so that a prefix outlives what follows it.
        while len(sequence.pages) > pages:
            page = sequence.pages.pop()
            self.pool.release(page, keep=page in self._index)

    def _prefix_before(self, sequence: Sequence, at: int) -> Prefix:
        return self._index.prefix_through(sequence.pages[at - 1]) if at else sequence.cache_salt
