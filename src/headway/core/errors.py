"""Errors whose message is meant for a person."""

from enum import StrEnum
from typing import Any


class HeadwayError(Exception):
    """Bad input, or a limit that was met. The message names the cause."""

    @property
    def summary(self) -> str:
        """The message, without any part that may quote a prompt."""
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        # Errors travel between a fleet's processes, and subclasses take other arguments.
        return Exception.__new__, (type(self), *self.args), self.__dict__


class ModelError(HeadwayError):
    """A checkpoint is missing, damaged or unsupported."""


class OptionError(HeadwayError, ValueError):
    """An option, or a file that an option names, is wrong."""


class InvalidRequest(HeadwayError, ValueError):
    """A request that would fail however often it was sent."""

    def __init__(
        self, message: str, param: str | None = None, code: str | None = None, quoting: str = ""
    ) -> None:
        """`quoting` ends the message, and may hold the client's text, so it is never logged."""
        super().__init__(f"{message}: {quoting}" if quoting else message)
        self.param = param
        self.code = code
        self._summary = message

    @property
    def summary(self) -> str:
        return self._summary


class ContextOverflow(InvalidRequest):
    def __init__(self, limit: int, prompt_size: str, tokens: int) -> None:
        """The prompt has at least this many `tokens`."""
        # Clients recognise an overflow by the first sentence.
        super().__init__(
            f"This model's maximum context length is {limit} tokens. However, the prompt has "
            f"{prompt_size}, which leaves no room for a reply. Please shorten it.",
            code="context_length_exceeded",
        )
        self.limit, self.tokens = limit, tokens


class Limit(StrEnum):
    """The four things that a server can run out of."""

    MEMORY = "memory"
    SLOTS = "slots"
    QUEUE = "queue"
    LATENCY = "latency"


class Overloaded(HeadwayError):
    """A request that may succeed later."""

    def __init__(self, limit: Limit, reason: str, retry_after: float) -> None:
        super().__init__(f"The {limit} limit binds: {reason}.")
        self.limit = limit
        self.retry_after = retry_after


class QueueTimeout(Overloaded):
    """A request waited too long to start."""


class KeyLimitReached(Overloaded):
    """An API key has its `max_concurrent` requests. The server itself may be idle."""

    def __init__(self, max_concurrent: int, retry_after: float) -> None:
        message = f"This API key may have {max_concurrent} requests at once (its max_concurrent)."
        HeadwayError.__init__(self, message)
        self.limit = Limit.SLOTS
        self.retry_after = retry_after


class RequestTimeout(HeadwayError):
    """A request ran out of time."""


class EngineError(HeadwayError):
    """The engine is dead or stuck, or the model gave no usable logits."""
