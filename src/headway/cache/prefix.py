"""A tree of the prefixes seen, a page of tokens at a time, with what is cached for each."""

from dataclasses import dataclass, field

from headway.core.step import Kind


@dataclass(slots=True, eq=False)
class Prefix:
    """Its key holds the tokens themselves, so a hit is never a collision of hashes."""

    key: "tuple[Prefix | str, tuple[int, ...]]"
    """The prefix before it, or else the salt; and its own tokens."""
    pages: dict[Kind, int] = field(default_factory=dict)
    """The keys and values of its own tokens, and the recurrent state after them."""
    users: int = 0
    """Its pages, longer prefixes, and sequences that have reached it."""


class PrefixIndex:
    def __init__(self) -> None:
        self._prefixes: dict[tuple[Prefix | str, tuple[int, ...]], Prefix] = {}
        self.owners: list[dict[int, Prefix]] = [{} for _ in Kind]

    def __len__(self) -> int:
        return len(self._prefixes)

    def find(self, before: Prefix | str, tokens: list[int]) -> Prefix | None:
        return self._prefixes.get((before, tuple(tokens)))

    def extend(self, before: Prefix | str, tokens: list[int]) -> Prefix:
        """Moves a sequence's hold from `before` to the prefix that these tokens add to it."""
        key = (before, tuple(tokens))
        prefix = self._prefixes.get(key)
        if prefix is None:
            # The new prefix takes over the sequence's hold on the one before.
            prefix = self._prefixes[key] = Prefix(key, {}, 1)
        else:
            prefix.users += 1
            self.drop(before)
        return prefix

    def attach(self, prefix: Prefix, kind: Kind, page: int) -> int:
        """Returns the page now cached there: an earlier one, if there was one."""
        if kind not in prefix.pages:
            prefix.pages[kind], self.owners[kind][page] = page, prefix
            prefix.users += 1
        return prefix.pages[kind]

    def forget(self, kind: Kind, page: int) -> None:
        prefix = self.owners[kind].pop(page)
        del prefix.pages[kind]
        self.drop(prefix)

    def drop(self, prefix: Prefix | str) -> None:
        while isinstance(prefix, Prefix):
            prefix.users -= 1
            if prefix.users:
                return
            del self._prefixes[prefix.key]
            prefix = prefix.key[0]
