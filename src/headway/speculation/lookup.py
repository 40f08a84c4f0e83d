"""Guesses that a reply goes on as it did where its last tokens came before."""

from array import array
from collections.abc import Callable

from headway.core.sequence import Sequence
from headway.speculation.guesser import Guesser, Proposal
from headway.speculation.odds import Guess, GuessKind

_SIZE = array("i").itemsize
# Matches of these lengths are sought, and each has this chance of going on until more is known.
_PRIORS = {1: 0.15, 2: 0.3, 3: 0.45, 4: 0.6, 6: 0.7, 9: 0.8, 14: 0.9}
_LONGEST = max(_PRIORS)


def _kinds(source: str) -> list[GuessKind]:
    """For each length of match, from 1."""
    sought = [max(n for n in _PRIORS if n <= length) for length in range(1, _LONGEST + 1)]
    return [GuessKind(source, length, _PRIORS[length]) for length in sought]


_IN_CONTEXT, _IN_PREDICTION = _kinds("lookup"), _kinds("prediction")


def _find_last(text: bytearray, tokens: bytearray) -> int:
    """The last place where the tokens stand and are followed by another, or -1."""
    at = text.rfind(tokens, 0, len(text) - _SIZE)
    while at > 0 and at % _SIZE:
        at = text.rfind(tokens, 0, at + len(tokens) - 1)
    return at


def _find_next(text: bytes, tokens: bytearray, start: int) -> int:
    at = text.find(tokens, max(0, start), len(text) - _SIZE)
    while at > 0 and at % _SIZE:
        at = text.find(tokens, at + 1, len(text) - _SIZE)
    return at


class _Texts:
    """Tokens are held as bytes, which Python searches at the speed of C with no index to keep."""

    def __init__(self, sequence: Sequence) -> None:
        prediction = sequence.request.prediction
        self.context = bytearray()
        self.prediction = b"" if prediction is None else prediction.tobytes()
        self.reached = 0
        """Where in the prediction the last match ended."""

    def find_in_prediction(self, tokens: bytearray) -> int:
        """A reply follows its prediction forwards, so a match ahead is the likelier one."""
        ahead = _find_next(self.prediction, tokens, self.reached - len(tokens))
        return ahead if ahead >= 0 else _find_next(self.prediction, tokens, 0)

    def longest_match(self, find: Callable[[bytearray], int]) -> tuple[int, int]:
        """Its length in tokens, and the byte at which it ends."""
        best = 0, 0
        for length in _PRIORS:
            tail = self.context[-length * _SIZE :]
            if len(tail) < length * _SIZE or (at := find(tail)) < 0:
                break
            best = length, at + len(tail)
        return best


class Lookup(Guesser):
    """Searches the request's own prompt and reply, and the prediction that came with it."""

    def __init__(self) -> None:
        self._texts: dict[Sequence, _Texts] = {}

    def guess(self, proposal: Proposal) -> None:
        for sequence in proposal.streams:
            if guesses := self._continuation(sequence, proposal.room(sequence)):
                proposal.guesses[sequence] = guesses

    def expects_guesses(self, proposal: Proposal) -> bool:
        """The first guess is at the token being drawn, and the others stand only if it is right."""
        self.guess(proposal)
        later = {}
        for sequence in proposal.guesses:
            drawn, *rest = proposal.chances(sequence)
            if rest and drawn * rest[0] > proposal.least_chance:
                later[sequence] = [drawn * rest[0], *rest[1:]]
        return bool(later and proposal.budget.choose(later, 0.0).counts)

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)

    def _continuation(self, sequence: Sequence, most: int) -> list[Guess]:
        texts = self._texts.get(sequence) or self._texts.setdefault(sequence, _Texts(sequence))
        context = texts.context
        context += sequence.tokens(len(context) // _SIZE, sequence.length).tobytes()
        matched, end = texts.longest_match(lambda tokens: _find_last(context, tokens))
        # A match near the end is a repeating pattern, which goes on with the same period.
        repeated = context[end : end + most * _SIZE] * most
        kinds, following = _IN_CONTEXT, repeated[: most * _SIZE]
        predicted, end = texts.longest_match(texts.find_in_prediction)
        if predicted >= max(1, matched):
            matched, texts.reached = predicted, end
            kinds, following = _IN_PREDICTION, bytearray(texts.prediction[end : end + most * _SIZE])
        if not matched:
            return []
        return [
            Guess(token, (kinds[min(length, _LONGEST) - 1],))
            for length, token in enumerate(array("i", following), matched)
        ]
