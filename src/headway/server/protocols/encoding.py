"""One request to an encoder, and its answer. Each protocol is a subclass."""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Generic, Self, TypeVar

import msgspec

from headway.core.errors import InvalidRequest
from headway.core.request import Vectors
from headway.frontend.encoder import MAX_INPUTS, Encoded, EncoderFrontend
from headway.models.pooling import Task
from headway.server.bodies import Catalogue, ScheduledBody
from headway.server.gateway import Generator
from headway.server.keys import Caller
from headway.server.protocols.exchange import naming_timeout, scheduling_of
from headway.server.response import Answer

BodyType = TypeVar("BodyType", bound=ScheduledBody)

# Writing this many numbers holds the event loop for about a millisecond.
_NUMBERS_AT_ONCE = 8192


def check_count(inputs: list[Any], param: str) -> None:
    if not 0 < len(inputs) <= MAX_INPUTS:
        raise InvalidRequest(f"{param} must have from 1 to {MAX_INPUTS} entries.", param)


def in_batches(rows: Vectors) -> Iterator[tuple[int, Vectors]]:
    """Each with the index of its first row."""
    count = max(1, _NUMBERS_AT_ONCE // rows.shape[1])
    return ((first, rows[first : first + count]) for first in range(0, len(rows), count))


def items_json(items: list[Any]) -> str:
    """Without the brackets. This encoder writes floats ten times as fast as Python's own."""
    return msgspec.json.encode(items)[1:-1].decode()


class Encoding(ABC, Generic[BodyType]):
    """Made and prepared on a worker's thread, and then used on the event loop."""

    id_prefix: ClassVar[str]
    task: ClassVar[Task]
    schema: type[BodyType]

    def __init__(self, models: Catalogue, given: object, request_id: str) -> None:
        self.body = self.schema.read(given)
        self.name = self.body.chosen_among(models, self.task)
        model = models[self.name]
        assert isinstance(model, EncoderFrontend)
        self.model, self.id = model, self.id_prefix + request_id

    @abstractmethod
    def read(self) -> Encoded: ...

    @abstractmethod
    def whole(self, rows: Vectors) -> Iterator[str]:
        """The answer's JSON, in parts."""

    def prepare(self) -> Self:
        self._encoded = self.read()
        self.tokens = len(self._encoded.tokens)
        return self

    def make_sequence(self, caller: Caller, timeout: float | None, elapsed: float) -> None:
        self._timeout = timeout or self.body.timeout
        scheduling = scheduling_of(self.body, caller, self._timeout, elapsed)
        self.sequences = [self._encoded.sequence(self.id, scheduling)]

    async def write_whole(self, generator: Generator, answer: Answer) -> None:
        with naming_timeout(self._timeout):
            rows = await generator.encode(self.sequences[0])
        for part in self.whole(rows):
            answer.body.write(part)
            if len(rows) > 1:
                await asyncio.sleep(0)
