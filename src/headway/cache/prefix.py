"""Finds the page that holds given tokens after a given prefix."""

from itertools import count

Prefix = int | str
"""Names everything before a page: the serial number of the previous page, or else the salt."""


class PrefixIndex:
    """Keys hold the tokens themselves, so a hit is never a collision of hashes.

    Serial numbers are not reused, so a page that is overwritten orphans its successors.
    """

    def __init__(self) -> None:
        self._pages: dict[tuple[Prefix, tuple[int, ...]], int] = {}
        self._entries: dict[int, tuple[int, tuple[Prefix, tuple[int, ...]]]] = {}
        self._serials = count()

    def __contains__(self, page: int) -> bool:
        return page in self._entries

    def prefix_through(self, page: int) -> Prefix:
        return self._entries[page][0]

    def find(self, prefix: Prefix, tokens: list[int]) -> int | None:
        return self._pages.get((prefix, tuple(tokens)))

    def add(self, prefix: Prefix, tokens: list[int], page: int) -> int:
        """Returns the page now indexed for these tokens: an earlier one, if there was one."""
        key = (prefix, tuple(tokens))
        indexed = self._pages.setdefault(key, page)
        if indexed == page:
            self._entries[page] = (next(self._serials), key)
        return indexed

    def forget(self, page: int) -> None:
        del self._pages[self._entries.pop(page)[1]]
