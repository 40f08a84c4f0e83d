"""What the engine tells those who watch it."""

from typing import NamedTuple

from headway.core.errors import Overloaded
from headway.core.sequence import Finish, Sequence
from headway.core.step import ImagePiece, Output, StepInput
from headway.scheduler.cost import Work
from headway.scheduler.plan import StepPlan


class Update(NamedTuple):
    """Prompt tokens that were scored, a new token, a sequence's end, or several of these.

    A step that yields several tokens for a sequence gives an update for each.
    """

    sequence: Sequence
    scored: list[Output]
    drawn: Output | None
    finish: Finish | None


class ScheduledStep(NamedTuple):
    """A step that the executor has yet to finish."""

    plan: StepPlan
    input: StepInput
    work: Work
    planned_at: float
    started_at: float
    predicted: float
    drafting: float = 0.0
    queued: float = 0.0
    """The seconds that it waited on the device for the step before it, until `started_at`."""
    image_piece: tuple[Sequence, ImagePiece] | None = None
    encoding: float = 0.0


class Step(NamedTuple):
    plan: StepPlan
    """Without the sequences that ended before its result was read. `work` counts their rows."""
    work: Work
    started_at: float
    ended_at: float
    predicted: float
    running: int
    waiting: int
    held_pages: int
    guessed: int = 0
    """How many of its rows are guesses."""
    drafting: float = 0.0
    """The seconds that a model took to make them, before the step started."""
    waited: float = 0.0
    """The seconds that other models had the device, since this one's last step."""
    encoding: float = 0.0
    """The seconds that the vision tower took before it started. The plan may then be empty."""


class Observer:
    """Called with the engine's lock held, so each method must be quick."""

    def on_step(self, step: Step) -> None:
        """Called before the step's tokens are added to their sequences."""

    def on_guesses(self, sequence: Sequence, guessed: int, kept: int) -> None:
        """Each guess that is kept gives one more token than `on_step` saw."""

    def on_finish(self, sequence: Sequence) -> None:
        pass

    def on_refusal(self, request: list[Sequence], error: Overloaded) -> None:
        """Called for a request that was never queued."""
