"""How a reply's tokens are chosen, and when it ends."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral, Real
from typing import Any

from headway.core.errors import InvalidRequest

GREEDY_BELOW = 1e-5
MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_LISTED_TOKENS = 1024

_STRIDE = 0x9E3779B97F4A7C15
_UINT64 = 2**64 - 1
_ANY_COUNT = 2**63 - 1
_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, MAX_CHOICES),
    "temperature": (Real, 0, 100),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, _ANY_COUNT),
    "min_p": (Real, 0, 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 0.01, 100),
    "seed": (Integral, -(2**63), _UINT64),
    "max_tokens": (Integral, 0, _ANY_COUNT),
    "min_tokens": (Integral, 0, _ANY_COUNT),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
}
_OPTIONAL = {"seed", "max_tokens", "logprobs", "prompt_logprobs"}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """Settings for one request, named as vLLM's are.

    `max_tokens=None` lets a reply fill the context. `top_k` of 0 or -1 keeps every token.
    `logprobs` and `prompt_logprobs` count the alternatives listed beside each token.
    `structured_outputs` has one of the keys `json`, `json_object`, `regex`, `choice` and `grammar`.
    """

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        # Copies, so that the caller's later edits cannot reach a running request.
        stop = (self.stop,) if isinstance(self.stop, str) else self.stop or ()
        object.__setattr__(self, "stop", tuple(filter(None, stop)))
        object.__setattr__(self, "stop_token_ids", tuple(self.stop_token_ids or ()))
        object.__setattr__(self, "logit_bias", dict(self.logit_bias or {}))
        for name, (kind, low, high) in _RANGES.items():
            value = getattr(self, name)
            if value is not None or name not in _OPTIONAL:
                _check_range(name, value, kind, low, high)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise InvalidRequest("min_tokens must not exceed max_tokens.", "min_tokens")
        for name, most in (
            ("stop", MAX_STOP_STRINGS),
            ("stop_token_ids", MAX_LISTED_TOKENS),
            ("logit_bias", MAX_LISTED_TOKENS),
        ):
            if len(getattr(self, name)) > most:
                raise InvalidRequest(f"{name} may have at most {most} entries.", name)
        if any(not isinstance(text, str) or len(text) > MAX_STOP_LENGTH for text in self.stop):
            raise InvalidRequest(
                f"Each stop must be a string of at most {MAX_STOP_LENGTH} characters.", "stop"
            )
        for bias in self.logit_bias.values():
            _check_range("logit_bias", bias, Real, -100, 100)

    @property
    def has_penalties(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _check_range(name: str, value: float, kind: type, low: float, high: float) -> None:
    if not (isinstance(value, kind) and low <= value <= high):
        noun = "an integer" if kind is Integral else "a number"
        span = f"of at least {low}" if high == _ANY_COUNT else f"from {low} to {high}"
        raise InvalidRequest(f"{name} must be {noun} {span}, not {value!r:.40}.", name)


def _scramble(value: int) -> int:
    """SplitMix64's output function."""
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 & _UINT64
    value = (value ^ value >> 27) * 0x94D049BB133111EB & _UINT64
    return value ^ value >> 31


def random_key(seed: int, choice: int) -> int:
    return _scramble(_scramble(int(seed) & _UINT64) + choice + 1 & _UINT64)


def shifted_key(key: int, positions: int) -> int:
    """A key that gives each position the random number of the one this far after it."""
    return key + positions * _STRIDE & _UINT64


def uniform(key: int, position: int) -> float:
    """The random number for a position. There is no stream, so batching cannot change it."""
    return (_scramble(shifted_key(key, position)) >> 11) / 2**53
