"""Lets a step use the last step's draws before the host has seen them."""

import torch
from torch import Tensor

from headway.backends.cuda.kernels.rowwise import fill_in
from headway.backends.slots import OutputRow, SlotChunk
from headway.core.step import DRAW, PENDING, Output


class LastDraws:
    """Until it is read, the token of output i stands in its slot as -1 - i."""

    def __init__(self) -> None:
        self._tokens = torch.empty(0)
        self._outputs: list[OutputRow] = []
        self._are_needed = False

    def remember(self, tokens: Tensor, outputs: list[OutputRow]) -> None:
        self._tokens, self._outputs = tokens, outputs

    def refer(self, chunks: list[SlotChunk]) -> None:
        """Points the step's pending tokens at the outputs that they come from."""
        pending = [chunk for chunk in chunks if chunk.slot.tokens[chunk.start] == PENDING]
        self._are_needed = bool(pending)
        numbers = {output.slot: i for i, output in enumerate(self._outputs)} if pending else {}
        for chunk in pending:
            chunk.slot.tokens[chunk.start] = -1 - numbers[chunk.slot]

    def fill_in(self, tokens: Tensor) -> None:
        if self._are_needed:
            fill_in(tokens, self._tokens)

    @staticmethod
    def settle(outputs: list[OutputRow], results: list[Output]) -> None:
        """Gives the slots the tokens that the next step has referred to."""
        for output, result in zip(outputs, results, strict=True):
            tokens, position = output.slot.tokens, output.position
            if output.target == DRAW and position < len(tokens) and tokens[position] < 0:
                tokens[position] = max(0, result.token)
