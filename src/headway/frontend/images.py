"""Turns a prompt that has placeholders into tokens, and the images that fill some of them."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass

from headway.core.errors import ContextOverflow, InvalidRequest
from headway.core.request import Image
from headway.images.picture import Picture
from headway.images.sources import ImageSources
from headway.models.vision.tower import Layout, Processor, Size
from headway.scheduler.images import MAX_HELD_BYTES
from headway.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class ImageReader:
    processor: Processor
    sources: ImageSources
    row_id: int
    two_way: bool

    @property
    def token_bytes(self) -> int:
        """Of pixels."""
        return 3 * (self.processor.patch * self.processor.merge) ** 2

    def tokens(self, prompt: str, files: list[bytes], tokenizer: Tokenizer) -> Iterator[list[int]]:
        """In parts, from the pictures' headers alone."""
        layouts = [self.processor.layout(picture.size) for picture in _pictures(files)]
        return (tokens for tokens, _ in self._parts(prompt, layouts, tokenizer))

    def read(
        self, prompt: str, files: list[bytes], tokenizer: Tokenizer, context: int
    ) -> tuple[list[int], tuple[Image, ...]]:
        """Every limit is checked before any picture is decoded."""
        pictures = _pictures(files)
        layouts = [self.processor.layout(picture.size) for picture in pictures]
        tokens: list[int] = []
        places, count = [], 0
        for part, grid in self._parts(prompt, layouts, tokenizer):
            places += [(count, grid)] if grid else []
            count += len(part)
            tokens += part if count < context else ()
        if count >= context:
            raise ContextOverflow(context, f"{count} tokens", count)
        if self.token_bytes * sum(grid.width * grid.height for _, grid in places) > MAX_HELD_BYTES:
            message = f"Once resized, a request's images may take {MAX_HELD_BYTES // 2**20} MiB."
            raise InvalidRequest(message, "messages")
        tiles = (
            tile
            for picture, layout in zip(pictures, layouts, strict=True)
            for tile in picture.tiles(layout, self.processor)
        )
        images = []
        for (start, grid), pixels in zip(places, tiles, strict=True):
            digest = hashlib.sha256(pixels.data).digest() + grid.width.to_bytes(4)
            images.append(Image(start, grid.height, grid.width, pixels, digest, self.two_way))
        return tokens, tuple(images)

    def _parts(
        self, prompt: str, layouts: list[Layout], tokenizer: Tokenizer
    ) -> Iterator[tuple[list[int], Size | None]]:
        """Runs of tokens. One that a tile fills comes with its width and height in tokens."""
        text, *later = prompt.split(self.processor.placeholder)
        unit = self.processor.patch * self.processor.merge
        for layout, following in zip(layouts, later, strict=True):
            grid = Size(*(side // unit for side in layout.tile or layout.sizes[-1]))
            for before in layout.texts[:-1]:
                yield from (
                    (part, None) for part in tokenizer.encode_in_parts(text + before, False)
                )
                yield [self.row_id] * (grid.width * grid.height), grid
                text = ""
            text = layout.texts[-1] + following
        yield from ((part, None) for part in tokenizer.encode_in_parts(text, False))


def _pictures(files: list[bytes]) -> list[Picture]:
    return [Picture(file, number) for number, file in enumerate(files, 1)]
