"""Counts the tokens that each API key, and each user within a key, has been served."""

from collections import OrderedDict
from dataclasses import dataclass

from headway.core.request import Tenant
from headway.core.sequence import Sequence

# Idle accounts are remembered for a while, so that pausing does not clear a debt.
_IDLE_ACCOUNTS = 4096


@dataclass(slots=True, eq=False)
class Account:
    """Token counts are multiplied by their price and divided by the share."""

    share: float = 1.0
    served: float = 0.0
    promised: float = 0.0
    """Prompt tokens that have a slot and are not yet computed."""
    live: int = 0
    waiting: int = 0
    clock: float = 0.0
    """Where a child starts when it joins the queue: time away earns no credit."""
    live_shares: float = 0.0

    @property
    def committed(self) -> float:
        return self.served + self.promised


Path = tuple[Account, Account]
"""A tenant's key account and user account."""


class Accounts:
    def __init__(self) -> None:
        self._root = Account()
        self._keys: dict[str, Account] = {}
        self._paths: dict[Tenant, Path] = {}
        self._idle: OrderedDict[Tenant, None] = OrderedDict()
        self._started: dict[Sequence, Path] = {}
        self._promises: dict[Sequence, int] = {}

    def path(self, tenant: Tenant) -> Path:
        if tenant not in self._paths:
            key = self._keys.setdefault(tenant.key, Account(tenant.share))
            self._paths[tenant] = (key, Account())
            self._retire(tenant)
        return self._paths[tenant]

    def arrive(self, sequence: Sequence) -> None:
        self._set_share(self.path(sequence.tenant)[0], sequence.tenant.share)
        for parent, account in self._links(sequence):
            if not account.waiting:
                account.served = max(account.served, parent.clock)
            if not account.live:
                parent.live_shares += account.share
            account.live += 1
            account.waiting += 1
        self._idle.pop(sequence.tenant, None)

    def start(self, sequence: Sequence) -> None:
        self._started[sequence] = self.path(sequence.tenant)
        self._promises[sequence] = sequence.uncomputed
        for parent, account in self._links(sequence):
            parent.clock = max(parent.clock, account.served)
            account.promised += sequence.uncomputed * sequence.price / account.share
            account.waiting -= 1

    def charge(self, sequence: Sequence, tokens: int) -> None:
        key, user = self._started[sequence]
        owed = tokens * sequence.price
        user.served += owed
        key.served += owed / key.share
        # The clocks must move, or a stream of new users would starve an old one.
        key.clock += owed / key.live_shares
        self._root.clock += owed / self._root.live_shares
        if sequence in self._promises:
            # The cache may have supplied part of what was promised.
            prompt_is_done = sequence.first_token_at is not None
            self._redeem(sequence, self._promises[sequence] if prompt_is_done else tokens)

    def leave(self, sequence: Sequence) -> None:
        if sequence in self._promises:
            self._redeem(sequence, self._promises[sequence])
        started = self._started.pop(sequence, None) is not None
        for parent, account in self._links(sequence):
            account.waiting -= not started
            account.live -= 1
            if not account.live:
                parent.live_shares -= account.share
        if not self._paths[sequence.tenant][1].live:
            self._retire(sequence.tenant)

    def _set_share(self, key: Account, share: float) -> None:
        """An operator may change it while the key has requests."""
        if key.live:
            self._root.live_shares += share - key.share
        key.promised *= key.share / share
        key.share = share

    def _redeem(self, sequence: Sequence, tokens: int) -> None:
        tokens = min(tokens, self._promises[sequence])
        self._promises[sequence] -= tokens
        if not self._promises[sequence]:
            del self._promises[sequence]
        for account in self._started[sequence]:
            account.promised -= tokens * sequence.price / account.share

    def _links(self, sequence: Sequence) -> tuple[Path, Path]:
        key, user = self.path(sequence.tenant)
        return (self._root, key), (key, user)

    def _retire(self, tenant: Tenant) -> None:
        self._idle[tenant] = None
        if len(self._idle) > _IDLE_ACCOUNTS:
            del self._paths[self._idle.popitem(last=False)[0]]
