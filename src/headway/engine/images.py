"""Runs a piece of an image, and stops early if the machine is slower than was predicted."""

from itertools import pairwise

from headway.core.step import Clock, ImageEncoder, ImagePiece
from headway.scheduler.images import ImageScheduler

_PARTS = 3
_LEAST_PART = 2
_TOLERANCE = 1.05


def encode_in_time(
    encoder: ImageEncoder, images: ImageScheduler, piece: ImagePiece, clock: Clock
) -> ImagePiece:
    """Returns as much of the piece as was done."""
    size, started = piece.end - piece.start, clock()
    parts = max(1, min(_PARTS, size // _LEAST_PART))
    ends = [piece.start + size * part // parts for part in range(parts + 1)]
    for start, end in pairwise(ends):
        if start > piece.start:
            done = piece._replace(end=start)
            slowness = (clock() - started) / images.predict(done)
            expected = slowness * images.predict(piece._replace(end=end))
            if expected > _TOLERANCE * images.predict(piece):
                return done
        encoder.encode(piece._replace(start=start, end=end))
    return piece
