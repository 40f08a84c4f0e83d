"""What passes between the front and a replica.

Each request is one Serve call that lasts as long as it does, so that Ray counts it, cancels it and
drains it. Its tokens travel apart from that, on a feed that carries a whole step in one message.
"""

from typing import NamedTuple

from headway.core.errors import HeadwayError
from headway.core.request import Request, Vectors
from headway.core.sequence import Finish, GuessCounts, Sequence
from headway.core.step import Output
from headway.text.grammars.grammar import Grammar

HEARTBEAT_SECONDS = 2.0
SILENCE_SECONDS = 20.0


class Progress(NamedTuple):
    """A request, and what earlier replicas have already answered."""

    request: Request
    reply: tuple[int, ...]
    next_output: int

    def resume(self) -> Sequence:
        sequence = Sequence(self.request, list(self.reply))
        sequence.next_output = self.next_output
        return sequence


class Submission(NamedTuple):
    """The requests that one HTTP request makes, which a replica takes all or none of."""

    number: int
    requests: list[Progress]
    grammar: Grammar | None


class RemoteUpdate(NamedTuple):
    """An engine's update to one of a submission's requests."""

    place: int
    scored: list[Output]
    drawn: Output | None
    finish: Finish | None
    over: bool
    """Also true after a stop string, which the engine knows nothing of."""
    cached_tokens: int
    guesses: GuessCounts
    vectors: Vectors | None = None


Message = list[tuple[int, RemoteUpdate | HeadwayError]]
"""By the numbers of their submissions. An empty one is a heartbeat."""


class Status(NamedTuple):
    replica: str
    cache_tokens: int
    token_seconds: float


class EngineLost(HeadwayError):
    """The replica's engine died, through no fault of this request."""
