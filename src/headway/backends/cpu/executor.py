"""Runs each step in one native call, with the GIL released."""

from itertools import repeat

import numpy as np
from numpy.typing import NDArray

from headway.backends.cpu import _native
from headway.backends.cpu.tower import CpuTower
from headway.backends.cpu.trace import Stage
from headway.core.errors import OptionError
from headway.core.step import Output, PageCopy, SlotAssignment, StepInput, StepResult
from headway.models.state import KvDtype

_MAX_INT32 = 2**31 - 1


def check_block_size(block_size: int) -> None:
    if block_size % _native.TILE_TOKENS:
        raise OptionError(f"--block-size must be a multiple of {_native.TILE_TOKENS} on a CPU")


class CpuExecutor:
    def __init__(
        self,
        model: _native.Model,
        pages: list[int],
        block_size: int,
        kv_dtype: KvDtype,
        shared_pool: bool = False,
    ) -> None:
        """`pages` is the most that each cache group can have.

        `shared_pool` says that other models draw on the same budget, and may take a page's memory.
        """
        self._runner = _native.Runner(model, pages, block_size, kv_dtype == "int8", shared_pool)
        self.tower: CpuTower | None = None

    def run(self, step: StepInput) -> StepResult:
        for op in step.page_ops:
            if isinstance(op, PageCopy):
                self._runner.copy_page(op.group, op.source, op.target)
            else:
                self._runner.release_page(op.group, op.page)
        for assignment in step.assignments:
            self._assign(assignment)
        native_step = _native.StepInput(
            step.table_changes,
            step.slots,
            step.starts,
            step.ends,
            step.tokens,
            step.snapshots,
            step.output_rows,
            step.targets,
            step.top_logprobs,
            step.masks,
            step.guesses,
        )
        if self.tower:
            self.tower.add_images(step, native_step)
        # Unlike `Output._make`, this runs no Python for each output.
        return list(map(tuple.__new__, repeat(Output), self._runner.step(native_step)))

    def keep_every_row(self, keep: bool) -> None:
        self._runner.keep_every_row(keep)

    def last_hidden(self) -> NDArray[np.float32]:
        return np.frombuffer(self._runner.last_hidden(), np.float32)

    def give_hidden(self, rows: NDArray[np.float32]) -> None:
        self._runner.give_hidden(rows)

    def take_profile(self, enabled: bool = True) -> dict[str, float]:
        """Seconds in each stage of a step since the last call, which switches timing on or off."""
        return self._runner.take_profile(enabled)

    def trace(self, step: StepInput, threads: int) -> list[Stage]:
        """Runs a step as it would be cut for `threads`, one task at a time, and times each."""
        self._runner.take_trace(threads)
        try:
            self.run(step)
        finally:
            stages = self._runner.take_trace(0)
        return [Stage(*stage) for stage in stages]

    def last_logits(self) -> NDArray[np.float32]:
        """The logits of the last step's scored positions, flat, if it had at most LOGIT_ROWS."""
        return np.frombuffer(self._runner.last_logits(), np.float32)

    def _assign(self, assignment: SlotAssignment) -> None:
        slot, request, reply = assignment
        params = request.params
        sampling = _native.Sampling(
            params.temperature,
            min(params.top_k, _MAX_INT32),
            params.top_p,
            params.min_p,
            params.repetition_penalty,
            params.frequency_penalty,
            params.presence_penalty,
            tuple(params.logit_bias.items()),
            request.random_key,
            len(request.prompt),
            min(params.min_tokens, _MAX_INT32),
            tuple(request.stop_ids),
        )
        history = [*request.prompt.tolist(), *reply] if params.has_penalties else []
        self._runner.assign(slot, sampling, history)
