"""Runs a vision tower, and tells each step of its language model what the images put there."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu import _native
from headway.core.request import Vectors
from headway.core.step import ImagePiece, StepInput
from headway.models.program import Program
from headway.models.state import KvGroup
from headway.models.vision.tower import Tower

Positions = NDArray[np.int64]


class _Place(NamedTuple):
    """An image without its pixels, since a slot remembers it after its request has ended."""

    start: int
    end: int
    width: int
    digest: bytes


class CpuTower:
    def __init__(self, model: _native.Model, tower: Tower, language: Program) -> None:
        self._encoder, self._stages = _native.Encoder(model), tower.stages
        self._has_axes = bool(tower.sections)
        self._two_way_groups = [
            number
            for number, group in enumerate(language.cache_groups)
            if isinstance(group, KvGroup)
            and (tower.two_way == "always" or (tower.two_way == "sliding" and group.state.window))
        ]
        self._embeddings: dict[bytes, Vectors] = {}
        self._slots: dict[int, list[_Place]] = {}

    def encode(self, piece: ImagePiece) -> None:
        image = piece.image
        if not piece.start:
            self._embeddings = {digest: self._embeddings[digest] for digest in piece.kept}
            self._encoder.start_image(image.pixels, image.height, image.width)
        self._encoder.advance_stages(piece.end)
        if piece.end == self._stages * image.tokens:
            rows = np.frombuffer(self._encoder.result(), np.float32)
            self._embeddings[image.digest] = rows.reshape(image.tokens, -1)

    def take_profile(self, enabled: bool = True) -> dict[str, float]:
        return self._encoder.take_profile(enabled)

    def add_images(self, step: StepInput, native_step: _native.StepInput) -> None:
        for slot, request, _ in step.assignments:
            self._slots[slot] = [_Place(i.start, i.end, i.width, i.digest) for i in request.images]
        if not any(map(self._slots.get, step.slots)):
            return
        rows: list[int] = []
        values: list[Vectors] = []
        ends: list[int] = []
        coordinates: list[int] = []
        for slot, start, end in zip(step.slots, step.starts, step.ends, strict=True):
            first_row = len(ends) - start
            ends += range(start + 1, end + 1)
            for image in self._slots[slot]:
                first, last = max(start, image.start), min(end, image.end)
                if first < last:
                    rows += range(first_row + first, first_row + last)
                    embedding = self._embeddings[image.digest]
                    values.append(embedding[first - image.start : last - image.start])
                    ends[first_row + first : first_row + last] = [image.end] * (last - first)
            if self._has_axes:
                coordinates += _coordinates(self._slots[slot], start, end).ravel().tolist()
        joined = np.concatenate(values) if values else np.zeros(0, np.float32)
        groups = self._two_way_groups
        native_step.add_images(rows, joined, coordinates, ends if groups else [], groups)


def _coordinates(images: list[_Place], start: int, end: int) -> Positions:
    """Each token's time, height and width. An image takes as many positions as its longer side."""
    positions = np.arange(start, end)
    coordinates, saved = positions.repeat(3).reshape(-1, 3), 0
    for image in images:
        tokens = image.end - image.start
        if image.start < end and start < image.end:
            inside = (image.start <= positions) & (positions < image.end)
            down, across = np.divmod(positions[inside] - image.start, image.width)
            coordinates[inside] = image.start - saved + np.stack([0 * down, down, across], axis=1)
        own = tokens - max(image.width, tokens // image.width)
        coordinates[max(0, image.end - start) :] -= own
        saved += own
    return coordinates
