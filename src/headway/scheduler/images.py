"""Encodes images in the time that streams can spare, and remembers which ones are encoded."""

from bisect import bisect_right
from collections.abc import Collection, Iterable
from typing import NamedTuple

from headway.core.request import Image, Request
from headway.core.sequence import Sequence
from headway.core.step import ImagePiece
from headway.scheduler.budget import StepBudget
from headway.scheduler.cost import Work
from headway.scheduler.plan import StepPlan

MAX_HELD_BYTES = 256 * 2**20
"""For the images of all the requests that a model has admitted."""
CACHE_BYTES = 128 * 2**20
"""For the embeddings that no request is reading."""

_LEAST_PIECE = 2
_DRIFT_RATE = 0.25


class TowerCost(NamedTuple):
    stages: tuple[tuple[float, float], ...]
    """Each one's operations for a token, and for a pair of tokens."""
    token_bytes: int
    """Of an embedding."""

    def units(self, image: Image) -> int:
        return len(self.stages) * image.tokens

    def operations(self, image: Image, end: int) -> float:
        """Of the first so many units."""
        tokens = image.tokens
        return sum(
            min(tokens, max(0, end - index * tokens)) * (token + pair * tokens)
            for index, (token, pair) in enumerate(self.stages)
        )

    def held_bytes(self, request: Request) -> int:
        """Its pixels stay, in case it is preempted. It reads one embedding at a time."""
        largest = max((image.tokens for image in request.images), default=0)
        return sum(image.pixels.nbytes for image in request.images) + largest * self.token_bytes


class ImageScheduler:
    def __init__(self, cost: TowerCost, budget: StepBudget) -> None:
        self.cost, self._budget = cost, budget
        self.planned: tuple[Sequence, ImagePiece] | None = None
        """What must run before the step that was last planned, and for whom."""
        self.reset(0.0)

    def reset(self, seconds_per_operation: float) -> None:
        """For a tower that has just been loaded."""
        self._rate = seconds_per_operation
        # Each one's bytes by its digest, least recently used first.
        self._encoded: dict[bytes, int] = {}
        self._under_way: ImagePiece | None = None
        self._encoded_last = False

    def prompt_chunks(
        self, streams: Work, prompts: list[Sequence], running: Collection[Sequence]
    ) -> StepPlan:
        """A step's spare time goes either to the tower, or to prompts that need not wait for it.

        While the first prompt does wait, the others have every other step.
        """
        ready = {sequence: self._ready_until(sequence) for sequence in prompts}
        able = [sequence for sequence in prompts if ready[sequence] > sequence.computed]
        self._encoded_last = not able or (able[0] is not prompts[0] and not self._encoded_last)
        if self._encoded_last:
            self._plan_piece(streams, [each for each in prompts if each not in able], running)
            return []
        chunks: StepPlan = []
        may_overrun = True
        for sequence, start, end in self._budget.prompt_chunks(streams, able):
            end = min(end, ready[sequence])
            image = sequence.request.next_image(end)
            if image and sequence.request.chunk_end(end) > end:
                overruns = may_overrun and image.start <= start
                end, may_overrun = (image.end, False) if overruns else (image.start, may_overrun)
            if end > start:
                chunks.append((sequence, start, end))
        return chunks

    def commit(self, piece: ImagePiece, seconds: float) -> None:
        image = piece.image
        surprise = min(max(seconds / self.predict(piece), 0.5), 2.0)
        self._rate *= surprise**_DRIFT_RATE
        self._under_way = piece if piece.end < self.cost.units(image) else None
        if not self._under_way:
            self._encoded[image.digest] = image.tokens * self.cost.token_bytes

    def abandon(self) -> None:
        self._under_way = None

    def predict(self, piece: ImagePiece) -> float:
        done, wanted = (self.cost.operations(piece.image, at) for at in (piece.start, piece.end))
        return max(1e-9, self._rate * (wanted - done))

    def seconds_left(self, sequences: Iterable[Sequence]) -> float:
        """To encode what these still need, with the device to themselves."""
        wanted = {
            image.digest: image
            for sequence in sequences
            for image in sequence.request.images
            if image.end > sequence.computed and image.digest not in self._encoded
        }
        return sum(
            self.predict(ImagePiece(each, 0, self.cost.units(each))) for each in wanted.values()
        )

    def _ready_until(self, sequence: Sequence) -> int:
        position = sequence.computed
        while image := sequence.request.next_image(position):
            if image.digest not in self._encoded:
                return image.start
            self._encoded[image.digest] = self._encoded.pop(image.digest)
            position = image.end
        return sequence.length

    def _plan_piece(
        self, streams: Work, blocked: list[Sequence], running: Collection[Sequence]
    ) -> None:
        """An image that is under way is finished first, unless nobody wants it any more."""
        wanted = [(each, image) for each in blocked if (image := _next_image(each))]
        digest = self._under_way and self._under_way.image.digest
        sequence, image = next((each for each in wanted if each[1].digest == digest), wanted[0])
        if image.digest != digest:
            self._under_way = None
        start = self._under_way.end if self._under_way else 0
        budget = self._budget
        spare = budget.step_seconds(streams) - (
            budget.cost.predict(streams) if streams.tokens else 0
        )
        ends = range(start + 1, self.cost.units(image) + 1)
        fitting = bisect_right(
            ends, spare, key=lambda end: self.predict(ImagePiece(image, start, end))
        )
        end = start + min(max(fitting, _LEAST_PIECE), len(ends))
        kept = frozenset() if start else self._make_room(image, running)
        self.planned = sequence, ImagePiece(image, start, end, kept)

    def _make_room(self, image: Image, running: Collection[Sequence]) -> frozenset[bytes]:
        in_use = {each.digest for each in map(_next_image, running) if each}
        excess = sum(self._encoded.values()) + image.tokens * self.cost.token_bytes - CACHE_BYTES
        for digest in [each for each in self._encoded if each not in in_use]:
            if excess > 0:
                excess -= self._encoded.pop(digest)
        return frozenset(self._encoded)


def _next_image(sequence: Sequence) -> Image | None:
    return sequence.request.next_image(sequence.computed)
