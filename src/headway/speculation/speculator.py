"""Gathers guesses before each step, and gives the streams those that are worth their rows."""

from collections.abc import Sequence as Many

from headway.core.sequence import NO_DRAFT, Draft, Sequence
from headway.scheduler.guesses import GuessBudget
from headway.scheduler.plan import StepPlan
from headway.scheduler.scheduler import Scheduler
from headway.speculation.guesser import Guesser, Proposal
from headway.speculation.odds import Guess, Odds


class Speculator:
    """It runs on the engine's thread, between steps, and changes only the sequences' drafts."""

    def __init__(self, scheduler: Scheduler, guessers: Many[Guesser]) -> None:
        self.guessers = guessers
        self._scheduler, self._odds = scheduler, Odds()
        # The sequences that guessers may know of, with how often each has been preempted.
        self._followed: dict[Sequence, int] = {}
        # What was guessed for each stream, and how long its reply then was.
        self._guessed: dict[Sequence, tuple[list[Guess], int]] = {}

    def propose(self, last_plan: StepPlan, pause: float = 0.0) -> float:
        """`last_plan` is the step that has just ended. Returns the seconds that models took.

        Where steps can overlap, `pause` is how long the device idles after one that has guesses.
        """
        scheduler = self._scheduler
        self._learn()
        self._follow_running()
        proposal = self._proposal(pause)
        for guesser in self.guessers:
            guesser.follow(last_plan, proposal)
        if not proposal:
            return 0.0
        if proposal.least_chance < 1 and scheduler.is_only_streaming:
            for guesser in self.guessers:
                guesser.guess(proposal)
            self._give_drafts(proposal)
        return proposal.spent + proposal.invested

    def is_worth_waiting(self, pause: float) -> bool:
        """Whether to wait for the running step's tokens, which guesses need, and not plan ahead."""
        running = self._scheduler.running
        untested = {
            sequence: (guesses, length)
            for sequence, (guesses, length) in self._guessed.items()
            if len(sequence.reply) == length and sequence in running
        }
        self._learn()
        self._follow_running()
        self._guessed = untested
        # The device would idle both before and after the step with guesses.
        proposal = self._proposal(2 * pause)
        if not proposal:
            return False
        if any(guesser.must_follow(proposal) for guesser in self.guessers):
            return True
        if proposal.least_chance >= 1 or not self._scheduler.is_only_streaming:
            return False
        return any(self._expects_guesses(guesser, proposal) for guesser in self.guessers)

    def would_guess(self, chance: float) -> bool:
        """Whether a guess this likely could be worth a row beside the running streams."""
        proposal = self._proposal()
        return proposal is not None and proposal.least_chance < chance

    def _expects_guesses(self, guesser: Guesser, proposal: Proposal) -> bool:
        expects = guesser.expects_guesses(proposal)
        for sequence, guesses in proposal.guesses.items():
            self._guessed.setdefault(sequence, (guesses, len(sequence.reply)))
        proposal.guesses = {}
        return expects

    def _proposal(self, pause: float = 0.0) -> Proposal | None:
        streams = list(self._scheduler.running)
        if not streams:
            return None
        if pause and any(sequence.guide for sequence in streams):
            pause = 0.0  # A grammar's masks rule out overlap, so guesses lose none.
        return Proposal(streams, GuessBudget(self._scheduler, streams, pause), self._odds)

    def _learn(self) -> None:
        for sequence, (guesses, length) in self._guessed.items():
            sequence.draft = NO_DRAFT
            self._odds.learn(sequence, guesses, sequence.reply[length:])
        self._guessed = {}

    def _follow_running(self) -> None:
        running = {sequence: sequence.preemptions for sequence in self._scheduler.running}
        if running != self._followed:
            for sequence, _ in self._followed.items() - running.items():
                self._odds.forget(sequence)
                for guesser in self.guessers:
                    guesser.forget(sequence)
            self._followed = running

    def _give_drafts(self, proposal: Proposal) -> None:
        for sequence, guesses in proposal.guesses.items():
            self._guessed[sequence] = guesses, len(sequence.reply)
        if not proposal.guesses:
            return
        for sequence, count in proposal.choose().counts.items():
            tokens = tuple(guess.token for guess in proposal.guesses[sequence][:count])
            sequence.draft = Draft(tokens, proposal.masks.get(sequence, ())[:count])
