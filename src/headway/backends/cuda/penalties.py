"""Penalties, from counts that stay on the device, so that a step sends only its new tokens."""

import numpy as np
import torch
from torch import Tensor

from headway.backends.cuda.device import Device
from headway.backends.cuda.draws import LastDraws
from headway.backends.slots import OutputRow, Slot


class Penalties:
    def __init__(self, device: Device, vocabulary: int, last_draws: LastDraws) -> None:
        self._device, self._last_draws = device, last_draws
        # By slot and token: 1 if the prompt has it, plus 2 for each use in the reply.
        self._counts = torch.zeros(0, vocabulary, dtype=torch.int32, device=device.place)
        # By slot: whose tokens the counts are of, and how many of them.
        self._counted: dict[int, tuple[Slot, int]] = {}

    def count(self, draws: list[OutputRow]) -> None:
        """Brings each slot up to its first draw. Tokens past that are guesses, and may not last."""
        firsts: dict[Slot, int] = {}
        for draw in draws:
            if draw.slot.request.params.has_penalties:
                firsts.setdefault(draw.slot, draw.position)
        if not firsts:
            return
        self._make_room(max(slot.number for slot in firsts) + 1)
        slots: list[int] = []
        tokens: list[int] = []
        for slot, position in firsts.items():
            owner, counted = self._counted.get(slot.number, (None, 0))
            if owner is not slot:
                counted = self._start(slot)
            slots += [slot.number] * (position - counted)
            tokens += slot.tokens[counted:position]
            self._counted[slot.number] = slot, position
        self._add_uses(self._counts, slots, tokens)

    def apply(self, scores: Tensor, draws: dict[int, OutputRow]) -> None:
        """`draws` are by their rows in `scores`, and have been counted."""
        draws = {row: d for row, d in draws.items() if d.slot.request.params.has_penalties}
        if not draws:
            return
        places = [(row, draw.slot.number) for row, draw in draws.items()]
        rows, slots = self._device.upload(places, torch.int64).T
        counts = self._counts[slots]
        guessed_rows: list[int] = []
        guesses: list[int] = []
        settings = []
        for index, draw in enumerate(draws.values()):
            _, counted = self._counted[draw.slot.number]
            guessed_rows += [index] * (draw.position - counted)
            guesses += draw.slot.tokens[counted : draw.position]
            params = draw.slot.request.params
            settings.append(
                (params.repetition_penalty, params.frequency_penalty, params.presence_penalty)
            )
        self._add_uses(counts, guessed_rows, guesses)

        repetition, frequency, presence = self._device.upload(settings, torch.float64).T[:, :, None]
        divisors = torch.where(counts > 0, repetition.float(), 1)
        uses = counts >> 1
        penalties = (uses * frequency).add_(presence).float().masked_fill_(uses == 0, 0)
        before = scores[rows]
        scores[rows] = torch.where(before > 0, before / divisors, before * divisors) - penalties

    def _make_room(self, slots: int) -> None:
        missing = slots - len(self._counts)
        if missing > 0:
            self._counts = torch.nn.functional.pad(self._counts, (0, 0, 0, missing))

    def _start(self, slot: Slot) -> int:
        """Counts a new request's prompt, and returns its length."""
        prompt = self._device.upload(np.array(slot.request.prompt), torch.int64)
        self._counts[slot.number].zero_().index_fill_(0, prompt, 1)
        return len(prompt)

    def _add_uses(self, counts: Tensor, rows: list[int], tokens: list[int]) -> None:
        if rows:
            row_index, token_index = self._device.upload([rows, tokens], torch.int32)
            self._last_draws.fill_in(token_index)
            places = row_index.long() * counts.shape[1] + token_index
            counts.view(-1).index_add_(0, places, torch.full_like(places, 2, dtype=counts.dtype))
