"""What an executor written in Python remembers between steps. native/slots.h is its like."""

from array import array
from collections.abc import Iterator
from typing import NamedTuple

from headway.core.request import Request
from headway.core.sampling import uniform
from headway.core.step import Ints, SlotAssignment, StepInput

NO_PAGE = -1


class Slot:
    def __init__(self, assignment: SlotAssignment, groups: int) -> None:
        self.number = assignment.slot
        self.request: Request = assignment.request
        self.tokens = array("i", self.request.prompt.tobytes())
        self.tokens.extend(assignment.reply)
        self.tables = [array("i") for _ in range(groups)]
        """The page table of each cache group."""
        self.guessed = range(0)
        """The positions of its last chunk's guesses."""

    def set_page(self, group: int, index: int, page: int) -> None:
        table = self.tables[group]
        table.extend([NO_PAGE] * (index + 1 - len(table)))
        table[index] = page


class SlotChunk(NamedTuple):
    """Positions `start` to `end` of a slot, whose first is in the step's row `first_row`."""

    slot: Slot
    start: int
    end: int
    first_row: int
    outputs: list[int]
    """Its rows that yield an output, counted from its first."""
    snapshots: dict[int, dict[int, int]]
    """By cache group and then by position, the pages in which to save its state."""
    guesses: int = 0
    replayed: int = 0
    """How many right guesses come before it, which recurrent state has yet to take in."""

    @property
    def first_run(self) -> int:
        return self.start - self.replayed


class OutputRow(NamedTuple):
    slot: Slot
    position: int
    """Of the token that is scored or drawn."""
    target: int
    top_logprobs: int
    mask: bytes = b""
    """Empty if any token may be drawn."""

    @property
    def banned_ids(self) -> frozenset[int]:
        request = self.slot.request
        too_soon = self.position < len(request.prompt) + request.params.min_tokens
        return request.stop_ids if too_soon else frozenset()

    @property
    def uniform(self) -> float:
        return uniform(self.slot.request.random_key, self.position)


def triples(values: Ints) -> Iterator[tuple[int, int, int]]:
    return zip(values[::3], values[1::3], values[2::3], strict=True)


class Slots:
    def __init__(self, replays: bool = False) -> None:
        self._replays = replays
        self._slots: dict[int, Slot] = {}

    def apply(self, step: StepInput) -> tuple[list[SlotChunk], list[OutputRow]]:
        """Takes in a step's changes, and returns its work."""
        for assignment in step.assignments:
            self._slots[assignment.slot] = Slot(assignment, len(step.table_changes))
        for group, changes in enumerate(step.table_changes):
            for number, index, page in triples(changes):
                self._slots[number].set_page(group, index, page)
        chunks = self._chunks(step)
        return chunks, self._outputs(step, chunks)

    def _chunks(self, step: StepInput) -> list[SlotChunk]:
        snapshots: dict[int, dict[int, dict[int, int]]] = {}
        for group, planned in enumerate(step.snapshots):
            for number, position, page in triples(planned):
                snapshots.setdefault(number, {}).setdefault(group, {})[position] = page
        chunks = []
        row = 0
        guesses = step.guesses or (0,) * len(step.slots)
        for number, start, end, guessed in zip(
            step.slots, step.starts, step.ends, guesses, strict=True
        ):
            slot = self._slots[number]
            slot.tokens[start:end] = array("i", step.tokens[row : row + end - start])
            right = range(slot.guessed.start, min(start, slot.guessed.stop))
            saved, replayed = snapshots.get(number, {}), len(right) if self._replays else 0
            chunks.append(SlotChunk(slot, start, end, row, [], saved, guessed, replayed))
            slot.guessed = range(end - guessed, end)
            row += end - start
        return chunks

    @staticmethod
    def _outputs(step: StepInput, chunks: list[SlotChunk]) -> list[OutputRow]:
        masks = dict(step.masks)
        outputs = []
        owner = 0
        for index, row in enumerate(step.output_rows):
            while owner + 1 < len(chunks) and chunks[owner + 1].first_row <= row:
                owner += 1
            chunk = chunks[owner]
            offset = row - chunk.first_row
            chunk.outputs.append(offset)
            position = chunk.start + offset + 1
            target, listed = step.targets[index], step.top_logprobs[index]
            outputs.append(OutputRow(chunk.slot, position, target, listed, masks.get(index, b"")))
        return outputs
