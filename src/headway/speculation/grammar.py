"""Holds guesses to a reply's grammar, and adds the tokens that the grammar forces."""

from concurrent.futures import wait

from headway.speculation.guesser import Guesser, Proposal
from headway.speculation.odds import Guess, GuessKind

_FORCED = GuessKind("grammar", None, 0.95)
# A stream whose masks are later than this goes without guesses.
_WAIT_SECONDS = 0.005


class GrammarGuesser(Guesser):
    """It comes last, since a guess cannot be checked without the mask that follows it."""

    def expects_guesses(self, proposal: Proposal) -> bool:
        """A step that draws for a grammar is waited for in any case."""
        return False

    def guess(self, proposal: Proposal) -> None:
        if not any(sequence.guide for sequence in proposal.streams):
            return
        worthwhile = proposal.choose().counts
        offered, looking = {}, {}
        for sequence in proposal.streams:
            if sequence.guide:
                offered[sequence] = proposal.guesses.pop(sequence, [])[: worthwhile[sequence]]
                if sequence.guide.mask and _FORCED.prior > proposal.least_chance:
                    tokens = [guess.token for guess in offered[sequence]]
                    looking[sequence] = sequence.guide.look_ahead(tokens, proposal.room(sequence))
        wait(looking.values(), _WAIT_SECONDS)
        for sequence, future in looking.items():
            if not future.done():
                continue
            draft, forced = future.result()
            proposal.masks[sequence] = draft.masks
            proposal.guesses[sequence] = [
                Guess(token, (_FORCED,)) if forced[at] else offered[sequence][at]
                for at, token in enumerate(draft.tokens)
            ]
