"""Guesses with a checkpoint's own head for predicting further tokens.

The head is one layer, which takes each token with the model's hidden state at the token before. It
sees a sequence from wherever the model began to keep those states: after any cached prefix.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from headway.core.sequence import Sequence
from headway.core.step import HiddenExecutor
from headway.scheduler.plan import StepPlan
from headway.speculation.draft_model import NEAR
from headway.speculation.drafter import DraftChunk, Drafter
from headway.speculation.guesser import Proposal
from headway.speculation.model import ModelGuesser, guess_of
from headway.speculation.odds import Guess

Rows = NDArray[np.float32]


@dataclass
class _Follower:
    sequence: Sequence
    offset: int
    unread: Rows
    """The model's hidden states for the positions from `sequence.computed` on."""
    latest: Rows
    """The head's own hidden state at its last guess, which stands in for the model's."""

    @property
    def known(self) -> int:
        return self.sequence.computed + len(self.unread)


class PredictionHead(ModelGuesser):
    def __init__(self, drafter: Drafter, head: HiddenExecutor, model: HiddenExecutor) -> None:
        super().__init__(drafter.cost)
        self._drafter, self._head, self._model = drafter, head, model
        self._followers: dict[Sequence, _Follower] = {}
        self._is_kept = False

    def follow(self, last_plan: StepPlan, proposal: Proposal | None) -> None:
        if self._is_kept and proposal and last_plan:
            self._take_hidden(last_plan, proposal)
        self._is_kept = not proposal or self._is_worth_keeping(proposal)
        self._model.keep_every_row(self._is_kept)

    def must_follow(self, proposal: Proposal) -> bool:
        """The model has only its last step's hidden states."""
        return self._is_kept or self._is_worth_keeping(proposal)

    def expects_guesses(self, proposal: Proposal) -> bool:
        """It has none unless it follows every step."""
        return False

    def forget(self, sequence: Sequence) -> None:
        if follower := self._followers.pop(sequence, None):
            self._drafter.drop(follower.sequence)

    def ready(self, proposal: Proposal, streams: list[Sequence], saving: float) -> list[Sequence]:
        return [
            sequence
            for sequence in streams
            if (follower := self._followers.get(sequence))
            and len(follower.unread)
            and follower.offset + follower.known == sequence.length
            and self._drafter.reserve(follower.sequence, follower.known + proposal.room(sequence))
        ]

    def next_guesses(
        self, proposal: Proposal, made: dict[Sequence, list[Guess]]
    ) -> list[Guess | None]:
        followers = [self._followers[sequence] for sequence in made]
        chunks, hidden = [], []
        for follower, guesses in zip(followers, made.values(), strict=True):
            if guesses:
                start = follower.sequence.length + len(guesses) - 1
                chunk = DraftChunk(follower.sequence, start, [guesses[-1].token], draws=True)
                chunks.append(chunk)
                hidden.append(follower.latest)
            else:
                chunk, rows = self._take_unread(follower, len(follower.unread), draws=True)
                chunks.append(chunk)
                hidden.append(rows)
        self._head.give_hidden(np.concatenate(hidden))
        outputs, seconds = self._drafter.run(chunks)
        proposal.spent += seconds
        states = self._head.last_hidden().reshape(len(followers), 1, -1)
        for follower, state in zip(followers, states, strict=True):
            follower.latest = state
        return [guess_of(each) if each.token >= 0 else None for each in outputs]

    def _is_worth_keeping(self, proposal: Proposal) -> bool:
        """Keeping every row's state costs a prompt one more layer, and rules out overlap."""
        if proposal.odds.usual_chance(self.kind) <= proposal.least_chance:
            return False
        return not proposal.budget.pause or super().expects_guesses(proposal)

    def _take_hidden(self, plan: StepPlan, proposal: Proposal) -> None:
        hidden = self._model.last_hidden().reshape(sum(end - start for _, start, end in plan), -1)
        running = set(proposal.streams)
        for sequence, start, end in plan:
            # Those of wrong guesses are left out.
            rows, hidden = hidden[: sequence.computed - start], hidden[end - start :]
            if sequence not in running:
                continue
            follower = self._followers.get(sequence)
            if not follower or follower.offset + follower.known != start + 1:
                self.forget(sequence)
                copy = self._drafter.follow(sequence, start + 1)
                follower = self._followers[sequence] = _Follower(
                    copy, start + 1, rows[:0], rows[:0]
                )
            seen = follower.offset + follower.sequence.length
            follower.sequence.extend(sequence.tokens(seen, sequence.length).tolist())
            follower.unread = np.concatenate([follower.unread, rows])
            if len(follower.unread) > NEAR:
                self._catch_up(sequence, follower, proposal)

    def _catch_up(self, sequence: Sequence, follower: _Follower, proposal: Proposal) -> None:
        """Reads all but the last row, which the first guess needs."""
        if not self._drafter.reserve(follower.sequence, follower.known):
            self.forget(sequence)
            return
        chunk, rows = self._take_unread(follower, len(follower.unread) - 1, draws=False)
        self._head.give_hidden(rows)
        proposal.invested += self._drafter.run([chunk])[1]

    @staticmethod
    def _take_unread(follower: _Follower, count: int, draws: bool) -> tuple[DraftChunk, Rows]:
        start = follower.sequence.computed
        tokens = follower.sequence.tokens(start, start + count).tolist()
        rows, follower.unread = follower.unread[:count], follower.unread[count:].copy()
        return DraftChunk(follower.sequence, start, tokens, draws), rows
