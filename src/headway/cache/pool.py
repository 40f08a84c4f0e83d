"""Reference-counted pages, some of which keep their contents after their last holder leaves."""

from collections import OrderedDict
from collections.abc import Callable


class PagePool:
    def __init__(self, size: int, on_evict: Callable[[int], None]) -> None:
        self.size = size
        self.touched = 0
        """Pages that have ever been used, and so cost memory."""
        self._on_evict = on_evict
        self._holders: dict[int, int] = {}
        self._blank: list[int] = []
        self._kept: OrderedDict[int, None] = OrderedDict()

    @property
    def held(self) -> int:
        return len(self._holders)

    @property
    def kept(self) -> int:
        return len(self._kept)

    @property
    def available(self) -> int:
        return self.size - len(self._holders)

    def is_held(self, page: int) -> bool:
        return page in self._holders

    def take(self) -> int:
        """A blank page if there is one, else the kept page that was least recently used."""
        if self._blank:
            page = self._blank.pop()
        elif self.touched < self.size:
            page = self.touched
            self.touched += 1
        else:
            page, _ = self._kept.popitem(last=False)
            self._on_evict(page)
        self._holders[page] = 1
        return page

    def share(self, page: int) -> None:
        self._kept.pop(page, None)
        self._holders[page] = self._holders.get(page, 0) + 1

    def release(self, page: int, keep: bool) -> None:
        if self._holders[page] > 1:
            self._holders[page] -= 1
            return
        del self._holders[page]
        if keep:
            self._kept[page] = None
        else:
            self._blank.append(page)
