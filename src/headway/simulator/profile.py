"""A calibrated machine and model, as a file."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
)

from headway.config.options import Device
from headway.core.errors import OptionError
from headway.core.files import read_json_object
from headway.models.footprint import Footprint, GroupBytes, Kind
from headway.models.pooling import Task
from headway.models.state import KvDtype
from headway.weights.precision import Quantization

# Version 1 has no term for experts, nothing of guesses, and one noise for steps of any length.
PROFILE_VERSIONS = (1, 2)

_Seconds = Annotated[float, Field(ge=0, le=3600)]
_Share = Annotated[float, Field(ge=0, le=1)]
_Ratio = Annotated[float, Field(gt=0, le=1000)]
_Count = Annotated[int, Field(ge=0, le=2**60)]


class _Part(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False, frozen=True)


class StepSeconds(_Part):
    """The cost model's terms."""

    step: _Seconds
    token_past_knee: _Seconds
    token: _Seconds
    output: _Seconds
    context: _Seconds
    pair: _Seconds
    all_experts: _Seconds = 0.0


class StateBytes(_Part):
    full_per_token: _Count
    sliding_per_token: _Count = 0
    window: _Count = 0
    recurrent: _Count = 0
    groups: list[tuple[Kind, _Count, _Count]] = []
    """Each cache group's kind, bytes and window, where the totals do not already say them."""

    @staticmethod
    def of(footprint: Footprint) -> "StateBytes":
        totals = StateBytes(
            full_per_token=footprint.full_per_token,
            sliding_per_token=footprint.sliding_per_token,
            window=footprint.window,
            recurrent=footprint.recurrent,
        )
        if totals.footprint() == footprint:
            return totals
        return totals.model_copy(update={"groups": list(map(tuple, footprint.groups))})

    def footprint(self) -> Footprint:
        if self.groups:
            return Footprint(tuple(map(GroupBytes._make, self.groups)))
        return Footprint.of(
            self.full_per_token, self.sliding_per_token, self.window, self.recurrent
        )

    @model_serializer(mode="wrap")
    def _without_empty_groups(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        return {name: value for name, value in serialize(self).items() if value != []}


class FitError(_Part):
    """Relative error on steps that were left out of the fit."""

    steps: _Count
    median: float
    p90: float


class Guesses(_Part):
    """How speculation fared on real text, for one user."""

    acceptance: _Share
    coverage: _Share
    seconds: _Seconds
    """That a draft model or a prediction head takes for each guess."""


class Profile(_Part):
    format: Literal["headway-profile"] = "headway-profile"
    version: Literal[1, 2] = 2
    model: str
    task: Task = "generate"
    machine: str
    device: Device = "auto"
    enforce_eager: bool = False
    quantization: Quantization
    kv_cache_dtype: KvDtype
    threads: int | None
    draft_model: str | None = None
    max_context: Annotated[int, Field(ge=2, le=2**30)]
    pool_bytes: _Count
    state_bytes: StateBytes
    knee: _Count
    routed_share: _Share = 0.0
    """The share of a mixture's experts that one token chooses."""
    step_seconds: StepSeconds
    between_steps: _Seconds
    between_steps_per_sequence: _Seconds
    request_seconds: _Seconds
    """From a client's send to admission, plus from a first token to its client."""
    speed_spread: Annotated[float, Field(ge=0, le=0.9)]
    """How far the machine's speed wandered during calibration."""
    guesses: Guesses | None = None
    error: FitError
    noise: list[_Ratio]
    """Consecutive steps' times as multiples of the fit, which a simulation replays."""
    longer_noise: list[tuple[_Seconds, Annotated[list[_Ratio], Field(min_length=1)]]] = []
    """The same for steps that are predicted to last at least so many seconds."""


def read_profile(path: Path) -> Profile:
    return check_profile(read_json_object(path, OptionError), path)


def check_profile(fields: dict[str, Any], path: Path | str) -> Profile:
    if fields.get("format") != "headway-profile":
        raise OptionError(f"{path} is not a profile; `headway calibrate` writes one")
    if fields.get("version") not in PROFILE_VERSIONS:
        raise OptionError(
            f"{path} has version {fields.get('version')!r:.20}, and this Headway reads "
            f"up to {PROFILE_VERSIONS[-1]}"
        )
    try:
        return Profile.model_validate(fields)
    except ValidationError as error:
        problem = error.errors()[0]
        name = ".".join(map(str, problem["loc"]))
        raise OptionError(f"{path} is damaged: {name}: {problem['msg']}") from error
