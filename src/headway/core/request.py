"""What was asked for. Nothing here changes, so threads and processes can share it."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from headway.core.sampling import SamplingParams

Tokens = NDArray[np.int32]
Vectors = NDArray[np.float32]
"""An encoder's row for each input."""


def pack_tokens(tokens: Sequence[int] | Tokens) -> Tokens:
    """A read-only copy, at four bytes a token."""
    packed = np.array(tokens, np.int32)
    packed.flags.writeable = False
    return packed


class Tenant(NamedTuple):
    """Whom work is charged to: a user within a named API key. Either name may be empty."""

    key: str = ""
    user: str = ""
    share: float = 1.0
    max_concurrent: int | None = None


@dataclass(frozen=True, slots=True, eq=False)
class Inputs:
    """The texts that lie end to end in a prompt, which an encoder reads one by one."""

    ends: tuple[int, ...]
    segments: Tokens
    """For each token, 1 if it belongs to the second text of a pair, and otherwise 0."""
    unpooled: int = 0
    """How many tokens at the start of each are left out of its embedding."""

    def index(self, position: int) -> int:
        return bisect_right(self.ends, position)

    def start(self, index: int) -> int:
        return self.ends[index - 1] if index else 0

    def is_between(self, position: int) -> bool:
        return position == self.start(self.index(position))


@dataclass(frozen=True, slots=True, eq=False)
class Image:
    """One input to a vision tower, a picture or a tile of one, with its place in a prompt."""

    start: int
    height: int
    width: int
    """These two count tokens."""
    pixels: NDArray[np.uint8]
    """Token by token, each of its patches in turn, a channel at a time."""
    digest: bytes
    two_way: bool = False
    """Its tokens attend to each other, so a step cannot end among them."""

    @property
    def tokens(self) -> int:
        return self.height * self.width

    @property
    def end(self) -> int:
        return self.start + self.tokens


@dataclass(frozen=True, slots=True, eq=False)
class Request:
    """Asks for one reply. The `n` choices of a prompt are `n` requests with the same array."""

    id: str
    prompt: Tokens
    max_length: int
    """Of the prompt and the reply together."""
    params: SamplingParams = field(default_factory=SamplingParams)
    stop_ids: frozenset[int] = frozenset()
    random_key: int = 0
    tenant: Tenant = field(default_factory=Tenant)
    priority: int = 0
    cache_salt: str = ""
    timeout: float | None = None
    prediction: Tokens | None = None
    """What the client expects much of the reply to be."""
    inputs: Inputs | None = None
    """If set, it asks an encoder for a row for each of these, and has no reply."""
    images: tuple[Image, ...] = ()

    def next_image(self, position: int) -> Image | None:
        """The first that ends after this position."""
        index = bisect_right(self.images, position, key=lambda image: image.end)
        return self.images[index] if index < len(self.images) else None

    def chunk_end(self, position: int) -> int:
        """The first position from this one at which a step may end."""
        image = self.next_image(position)
        return image.end if image and image.two_way and image.start < position else position
