"""Sends a request where it adds up to least: the work already there, and its own uncached prompt.

It knows only what it has sent and what has come back, so it asks replicas nothing.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile
from typing import Generic, Literal, TypeVar

Routing = Literal["prefix", "round-robin"]
Name = TypeVar("Name", bound=Hashable)

_BLOCK_TOKENS = 32
# Recomputing a token costs this request its wait, and the fleet the work and a second copy.
_MISS_WEIGHT = 4
# Token limits are often the whole context, which few replies reach.
_LONGEST_EXPECTED_REPLY = 256


class Prompt:
    def __init__(self, tokens: Sequence[int], salt: str = "") -> None:
        self.length = len(tokens)
        self.blocks: list[int] = []
        """Each stands for all the tokens up to its end. A collision would only cost a hit."""
        name = hash(salt) if salt else 0
        for end in range(_BLOCK_TOKENS, len(tokens) + 1, _BLOCK_TOKENS):
            name = hash((name, *tokens[end - _BLOCK_TOKENS : end]))
            self.blocks.append(name)


@dataclass
class _Replica:
    cache_tokens: int
    token_seconds: float
    work: int = 0
    last_turn: int = 0
    blocks: OrderedDict[int, None] = field(default_factory=OrderedDict)

    def uncached(self, prompt: Prompt) -> int:
        known = sum(1 for _ in takewhile(self.blocks.__contains__, prompt.blocks))
        return prompt.length - known * _BLOCK_TOKENS

    def remember(self, blocks: list[int]) -> None:
        # Backwards, so that a prefix outlasts what follows it, as in the engine's cache.
        for block in reversed(blocks):
            self.blocks[block] = None
            self.blocks.move_to_end(block)
        while len(self.blocks) * _BLOCK_TOKENS > self.cache_tokens:
            self.blocks.popitem(last=False)


class Ticket:
    """A request's part in a replica's outstanding work."""

    def __init__(self, replica: _Replica, prompt: Prompt, reply: int) -> None:
        self._replica, self._prompt, self._reply = replica, replica.uncached(prompt), reply
        self._guessed = [block for block in prompt.blocks if block not in replica.blocks]
        replica.work += self._prompt + reply
        replica.remember(prompt.blocks)

    def prompt_read(self) -> None:
        self._replica.work -= self._prompt
        self._prompt, self._guessed = 0, []

    def close(self) -> None:
        """If the prompt was never read, the replica is not taken to have it."""
        for block in self._guessed:
            self._replica.blocks.pop(block, None)
        self._replica.work -= self._prompt + self._reply
        self._prompt = self._reply = 0


class Router(Generic[Name]):
    def __init__(self, routing: Routing = "prefix") -> None:
        self.replicas: dict[Name, _Replica] = {}
        self._routing, self._turns = routing, count(1)

    def update(self, name: Name, cache_tokens: int, token_seconds: float = 1.0) -> None:
        """Only the ratio of `token_seconds` between replicas matters."""
        replica = self.replicas.setdefault(name, _Replica(cache_tokens, token_seconds))
        replica.token_seconds = token_seconds

    def remove(self, name: Name) -> None:
        self.replicas.pop(name, None)

    def choose(self, prompt: Prompt, without: Collection[Name] = ()) -> Name | None:
        # A miss costs the same everywhere. Otherwise a replica that was timed in a busy moment
        # would get no work even when idle, and so never be timed again.
        fastest = min((each.token_seconds for each in self.replicas.values()), default=0)

        def cost(name: Name) -> tuple[float, int]:
            replica = self.replicas[name]
            if self._routing == "round-robin":
                return 0, replica.last_turn
            miss = _MISS_WEIGHT * replica.uncached(prompt) * fastest
            return replica.work * replica.token_seconds + miss, replica.last_turn

        return min((name for name in self.replicas if name not in without), key=cost, default=None)

    def send(self, name: Name, prompt: Prompt, most_tokens: Sequence[int]) -> Ticket:
        """`most_tokens` has the limit of each reply that the request wants."""
        replica = self.replicas[name]
        replica.last_turn = next(self._turns)
        expected = sum(min(most, _LONGEST_EXPECTED_REPLY) for most in most_tokens)
        return Ticket(replica, prompt, expected)
