"""Runs each step in one native call, with the GIL released."""

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu import _native
from headway.core.errors import OptionError
from headway.core.sampling import uniform
from headway.core.sequence import Sequence
from headway.core.step import Chore, Chunk, Copy, Output, StepPlan, StepResult
from headway.models.state import KvDtype

_MAX_INT32 = 2**31 - 1


def check_block_size(block_size: int) -> None:
    if block_size % _native.TILE_TOKENS:
        raise OptionError(f"--block-size must be a multiple of {_native.TILE_TOKENS} on a CPU")


class CpuExecutor:
    def __init__(
        self, model: _native.Model, pages: list[int], block_size: int, kv_dtype: KvDtype
    ) -> None:
        """`pages` is the most that there can be of each kind."""
        self._runner = _native.Runner(model, pages, block_size, kv_dtype == "int8")

    def tidy(self, chores: list[Chore]) -> None:
        for chore in chores:
            if isinstance(chore, Copy):
                self._runner.copy_slot(*chore)
            else:
                self._runner.release(int(chore.kind), chore.page)

    def run(self, plan: StepPlan) -> StepResult:
        return list(map(Output._make, self._runner.step(list(map(_native_chunk, plan)))))

    def take_profile(self, enabled: bool = True) -> dict[str, float]:
        """Seconds in each stage of a step since the last call, which switches timing on or off."""
        return self._runner.take_profile(enabled)

    def last_logits(self) -> NDArray[np.float32]:
        """The logits of the last step's scored positions, flat, if it had at most LOGIT_ROWS."""
        return np.frombuffer(self._runner.last_logits(), np.float32)


def _native_chunk(chunk: Chunk) -> _native.Chunk:
    sequence, start, end = chunk
    top_logprobs = chunk.top_logprobs
    return _native.Chunk(
        sequence.tokens[start:end],
        start,
        sequence.pages,
        chunk.targets,
        _draw(sequence, end) if chunk.draws else None,
        -1 if top_logprobs is None else top_logprobs,
        sequence.window_pages,
        sequence.window_start,
        -1 if sequence.slot is None else sequence.slot,
        tuple(sequence.snapshots.items()),
    )


def _draw(sequence: Sequence, position: int) -> _native.Draw:
    params = sequence.params
    sampling = _native.Sampling(
        params.temperature,
        min(params.top_k, _MAX_INT32),
        params.top_p,
        params.min_p,
        params.repetition_penalty,
        params.frequency_penalty,
        params.presence_penalty,
        tuple(params.logit_bias.items()),
    )
    return _native.Draw(
        sampling,
        uniform(sequence.random_key, position),
        tuple(sequence.banned_ids),
        sequence.tokens if params.has_penalties else (),
        sequence.prompt_length,
        sequence.allowed,
    )
