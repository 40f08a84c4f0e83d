"""Reference-counted pages of each kind, within one budget."""

from collections import OrderedDict
from collections.abc import Callable

from headway.core.step import Chore, Kind, Release


class Shelf:
    """The pages of one kind. Each is held, kept, blank or vacant; only vacant ones cost nothing."""

    def __init__(self, kind: Kind, cost: int) -> None:
        self.kind = kind
        self.cost = cost
        self.holders: dict[int, int] = {}
        self.blank: list[int] = []
        self.vacant: list[int] = []
        self.numbered = 0


class PagePool:
    """Sizes are in units, of which a page of each kind costs a whole number."""

    def __init__(
        self, size: int, costs: tuple[int, int, int], on_evict: Callable[[Kind, int], None]
    ) -> None:
        self.size = size
        self.held = 0
        self.resident = 0
        self.shelves = [Shelf(kind, costs[kind]) for kind in Kind]
        self.chores: list[Chore] = []
        """What the executor must do, in order, before its next step."""
        self._on_evict = on_evict
        self._kept: OrderedDict[tuple[Kind, int], None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.size - self.held

    def take(self, kind: Kind) -> int:
        shelf = self.shelves[kind]
        while not shelf.blank and self.resident + shelf.cost > self.size:
            self._make_room()
        if shelf.blank:
            page = shelf.blank.pop()
        else:
            self.resident += shelf.cost
            page = shelf.vacant.pop() if shelf.vacant else shelf.numbered
            shelf.numbered = max(shelf.numbered, page + 1)
        shelf.holders[page] = 1
        self.held += shelf.cost
        return page

    def share(self, kind: Kind, page: int) -> None:
        shelf = self.shelves[kind]
        if page not in shelf.holders:
            del self._kept[kind, page]
            self.held += shelf.cost
        shelf.holders[page] = shelf.holders.get(page, 0) + 1

    def release(self, kind: Kind, page: int, keep: bool) -> None:
        shelf = self.shelves[kind]
        if shelf.holders[page] > 1:
            shelf.holders[page] -= 1
            return
        del shelf.holders[page]
        self.held -= shelf.cost
        if keep:
            self._kept[kind, page] = None
        else:
            shelf.blank.append(page)

    def _make_room(self) -> None:
        """Gives up a blank page's memory, or else blanks the least recently used."""
        for shelf in self.shelves:
            if shelf.blank:
                shelf.vacant.append(shelf.blank.pop())
                self.resident -= shelf.cost
                self.chores.append(Release(shelf.kind, shelf.vacant[-1]))
                return
        (kind, page), _ = self._kept.popitem(last=False)
        self._on_evict(kind, page)
        self.shelves[kind].blank.append(page)
