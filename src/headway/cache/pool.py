"""Reference-counted pages of any number of cache groups, within one budget."""

from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field


@dataclass(slots=True, eq=False)
class GroupPages:
    """One cache group's pages. Each is held, cached, free or released.

    A cached page keeps its contents, and a free one only its memory. A released one costs nothing.
    """

    cost: int
    on_evict: Callable[[int], None]
    on_release: Callable[[int], None]
    holders: dict[int, int] = field(default_factory=dict)
    free: list[int] = field(default_factory=list)
    released: list[int] = field(default_factory=list)
    numbered: int = 0

    @property
    def held(self) -> int:
        return len(self.holders) * self.cost


class PagePool:
    """Sizes are in units, of which a page of each group costs a whole number.

    The groups may belong to several models, which then share the budget and one order of eviction.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.held = 0
        self.resident = 0
        self.groups: list[GroupPages] = []
        self._cached: OrderedDict[tuple[GroupPages, int], None] = OrderedDict()

    @property
    def available(self) -> int:
        return self.size - self.held

    def take(self, group: GroupPages) -> int:
        while not group.free and self.resident + group.cost > self.size:
            self._make_room()
        if group.free:
            page = group.free.pop()
        elif group.released:
            page = group.released.pop()
            self.resident += group.cost
        else:
            page = group.numbered
            group.numbered += 1
            self.resident += group.cost
        group.holders[page] = 1
        self.held += group.cost
        return page

    def share(self, group: GroupPages, page: int) -> None:
        if page not in group.holders:
            del self._cached[group, page]
            self.held += group.cost
        group.holders[page] = group.holders.get(page, 0) + 1

    def give_back(self, group: GroupPages, page: int, cached: bool) -> None:
        if group.holders[page] > 1:
            group.holders[page] -= 1
            return
        del group.holders[page]
        self.held -= group.cost
        if cached:
            self._cached[group, page] = None
        else:
            group.free.append(page)

    def evict_all(self, group: GroupPages) -> None:
        for page in [page for owner, page in self._cached if owner is group]:
            self._evict(group, page)

    def release_free(self, group: GroupPages) -> None:
        while group.free:
            self._release(group)

    def resize(self, size: int) -> None:
        """No less than what is held."""
        self.size = size
        while self.resident > size:
            self._make_room()

    def _make_room(self) -> None:
        """Releases a free page's memory, or else frees the least recently used cached page."""
        for group in self.groups:
            if group.free:
                self._release(group)
                return
        self._evict(*next(iter(self._cached)))

    def _release(self, group: GroupPages) -> None:
        page = group.free.pop()
        group.released.append(page)
        self.resident -= group.cost
        group.on_release(page)

    def _evict(self, group: GroupPages, page: int) -> None:
        del self._cached[group, page]
        group.on_evict(page)
        group.free.append(page)
