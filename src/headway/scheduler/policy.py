"""The policies: who starts next, whose prompt advances first, and who gives way."""

import heapq
from collections import OrderedDict
from itertools import count
from typing import Protocol

from headway.core.sequence import Sequence
from headway.scheduler.accounts import Account, Accounts

# Each wait of this many seconds is worth one level of priority.
AGING_SECONDS = 10.0


class SchedulingPolicy(Protocol):
    def add(self, sequence: Sequence, now: float) -> None: ...

    def remove(self, sequence: Sequence) -> None: ...

    def first(self) -> Sequence: ...

    def take(self, sequence: Sequence, now: float) -> None:
        """Removes the first sequence, which has been given a slot."""

    def ahead_of(self, sequence: Sequence) -> int:
        """About how many waiting sequences would start before a newcomer."""

    def displaceable(self, sequence: Sequence, places: int) -> list[Sequence]:
        """Waiting sequences that should leave a full queue for a newcomer: `places`, or none."""

    def rank_prompts(self, prompts: list[Sequence], now: float) -> list[Sequence]: ...

    def victim(self, running: list[Sequence]) -> Sequence:
        """The sequence to preempt. `running` is in the order in which they got their slots."""


class FirstCome:
    def __init__(self) -> None:
        self.sequences: OrderedDict[Sequence, None] = OrderedDict()

    def __len__(self) -> int:
        return len(self.sequences)

    def add(self, sequence: Sequence, now: float) -> None:
        self.sequences[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        del self.sequences[sequence]

    def first(self) -> Sequence:
        return next(iter(self.sequences))

    def take(self, sequence: Sequence, now: float) -> None:
        self.remove(sequence)

    def ahead_of(self, sequence: Sequence) -> int:
        return len(self.sequences)

    def displaceable(self, sequence: Sequence, places: int) -> list[Sequence]:
        return []

    def rank_prompts(self, prompts: list[Sequence], now: float) -> list[Sequence]:
        return prompts

    def victim(self, running: list[Sequence]) -> Sequence:
        return running[-1]


class _Lanes:
    """One lane for each account at a depth: keys, or a key's users. The least served goes first."""

    def __init__(self, accounts: Accounts, depth: int) -> None:
        self._accounts = accounts
        self._depth = depth
        self._size = 0
        self._lanes: dict[Account, _Lanes | FirstCome] = {}
        self._heap: list[tuple[float, int, Account, _Lanes | FirstCome]] = []
        self._ties = count()

    def __len__(self) -> int:
        return self._size

    def add(self, sequence: Sequence, now: float) -> None:
        account = self._account(sequence)
        if account not in self._lanes:
            lane = self._lanes[account] = FirstCome() if self._depth else _Lanes(self._accounts, 1)
            heapq.heappush(self._heap, (account.committed, next(self._ties), account, lane))
        self._lanes[account].add(sequence, now)
        self._size += 1

    def remove(self, sequence: Sequence) -> None:
        account = self._account(sequence)
        self._lanes[account].remove(sequence)
        self._size -= 1
        if not self._lanes[account]:
            del self._lanes[account]
            if len(self._heap) > 2 * len(self._lanes):
                self._heap = sorted(entry for entry in self._heap if entry[-1])

    def first(self) -> Sequence:
        # Counts grow while entries sit in the heap, so each is refreshed as it reaches the top.
        while True:
            committed, _, account, lane = self._heap[0]
            if not lane:
                heapq.heappop(self._heap)
            elif account.committed > committed:
                heapq.heapreplace(self._heap, (account.committed, next(self._ties), account, lane))
            else:
                return lane.first()

    def ahead_of(self, sequence: Sequence) -> int:
        own = self._lanes.get(self._account(sequence))
        if own is None:
            return min(self._size, len(self._lanes))
        turns = own.ahead_of(sequence)
        return turns + min(self._size - len(own), (turns + 1) * (len(self._lanes) - 1))

    def _account(self, sequence: Sequence) -> Account:
        return self._accounts.path(sequence.tenant)[self._depth]


class Fair:
    """Priority levels take turns by how long each has gone unserved; within one, tenants do."""

    def __init__(self, accounts: Accounts) -> None:
        self._accounts = accounts
        self._levels: dict[int, _Lanes] = {}
        self._due: dict[int, float] = {}
        self._queued: dict[Account, dict[Account, FirstCome]] = {}

    def add(self, sequence: Sequence, now: float) -> None:
        level = sequence.request.priority
        if level not in self._levels:
            self._levels[level] = _Lanes(self._accounts, 0)
            self._due[level] = now + level * AGING_SECONDS
        self._levels[level].add(sequence, now)
        key, user = self._accounts.path(sequence.tenant)
        self._queued.setdefault(key, {}).setdefault(user, FirstCome()).add(sequence, now)

    def remove(self, sequence: Sequence) -> None:
        level = sequence.request.priority
        self._levels[level].remove(sequence)
        if not self._levels[level]:
            del self._levels[level], self._due[level]
        key, user = self._accounts.path(sequence.tenant)
        self._queued[key][user].remove(sequence)
        if not self._queued[key][user]:
            del self._queued[key][user]

    def first(self) -> Sequence:
        return self._levels[min(self._due, key=self._due.__getitem__)].first()

    def take(self, sequence: Sequence, now: float) -> None:
        level = sequence.request.priority
        self._due[level] = now + level * AGING_SECONDS
        self.remove(sequence)

    def ahead_of(self, sequence: Sequence) -> int:
        priority = sequence.request.priority
        own = self._levels.get(priority)
        better = (len(lanes) for level, lanes in self._levels.items() if level < priority)
        return sum(better) + (own.ahead_of(sequence) if own else 0)

    def displaceable(self, sequence: Sequence, places: int) -> list[Sequence]:
        """The newest of the tenant that fills most of the queue, if it would still hold most."""
        key, user = self._accounts.path(sequence.tenant)

        # An account's own count of its waiting takes in other models' queues.
        def queued(account: Account) -> int:
            return sum(map(len, self._queued.get(account, {}).values()))

        def outweighs(rival: int, own: int, ratio_of_shares: float = 1.0) -> bool:
            return rival - places >= (own + places) * ratio_of_shares

        rival_key = max(self._queued, key=lambda each: queued(each) / each.share, default=key)
        key_gives_way = outweighs(queued(rival_key), queued(key), rival_key.share / key.share)
        users = self._queued.get(rival_key if key_gives_way else key)
        if not users:
            return []
        rival = max(users, key=lambda account: len(users[account]))
        held = len(users[rival])
        if held < places or not (key_gives_way or outweighs(held, len(users.get(user, ())))):
            return []
        newest = reversed(users[rival].sequences)
        return [next(newest) for _ in range(places)]

    def rank_prompts(self, prompts: list[Sequence], now: float) -> list[Sequence]:
        """By the count that each one's user, then its key, will have reached when it is done."""
        for depth in (1, 0):
            reached: dict[Account, float] = {}
            tags: dict[Sequence, float] = {}
            for sequence in prompts:
                account = self._accounts.path(sequence.tenant)[depth]
                owed = sequence.uncomputed * sequence.price / account.share
                tag = reached.get(account, account.served) + owed
                tags[sequence] = reached[account] = tag
            prompts = sorted(prompts, key=tags.__getitem__)
        best = min(sequence.request.priority for sequence in prompts)

        def aged_priority(sequence: Sequence) -> float:
            levels_gained = (now - sequence.arrived_at) // AGING_SECONDS
            return max(best, sequence.request.priority - levels_gained)

        return sorted(prompts, key=aged_priority)

    def victim(self, running: list[Sequence]) -> Sequence:
        return max(reversed(running), key=lambda sequence: sequence.request.priority)
