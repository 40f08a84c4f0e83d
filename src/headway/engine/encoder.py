"""An encoder's engine, whose requests end with a row for each of their inputs."""

import time

import numpy as np

from headway.core.cancellation import checkpoint
from headway.core.errors import EngineError
from headway.core.request import Inputs, Request, pack_tokens
from headway.core.sequence import Finish
from headway.core.step import EncoderExecutor, SlotAssignment, StepInput, StepResult
from headway.engine.engine import Engine
from headway.engine.events import Update
from headway.scheduler.cost import FittedCost, Work
from headway.scheduler.encoder import plus_inputs
from headway.scheduler.plan import StepPlan

# Inputs, and the tokens in each. These tell the cost of a step, of a token and of attention apart.
_SHAPES = [(1, 4), (1, 4), (1, 16), (4, 12), (1, 64), (8, 16)]


class EncoderEngine(Engine):
    def _commit(self, plan: StepPlan, result: StepResult, now: float) -> list[Update]:
        executor, updates = self.executor, []
        assert isinstance(executor, EncoderExecutor)
        for sequence, start, end in plan:
            self.scheduler.commit(sequence, end, end - start)
            if end < sequence.length:
                continue
            sequence.vectors, sequence.first_token_at = executor.take_vectors(sequence.slot), now
            finish = Finish.STOP if np.isfinite(sequence.vectors).all() else Finish.ERROR
            error = None if finish is Finish.STOP else EngineError("The result is not finite.")
            self.scheduler.finish(sequence, finish, now, error)
            self._record_finish(sequence)
            updates.append(Update(sequence, [], None, finish))
        return updates


def time_inputs(executor: EncoderExecutor, count: int, length: int) -> tuple[Work, float]:
    total = count * length
    zeros = pack_tokens([0] * total)
    inputs = Inputs(tuple(range(length, total + 1, length)), zeros)
    assignment = SlotAssignment(0, Request("", zeros, total, inputs=inputs))
    checkpoint()
    started = time.perf_counter()
    executor.run(StepInput(assignments=(assignment,), slots=(0,), starts=(0,), ends=(total,)))
    return plus_inputs(Work(), inputs, 0, total), time.perf_counter() - started


def seed_encoder_cost(executor: EncoderExecutor, max_model_len: int) -> FittedCost:
    return FittedCost(time_inputs(executor, n, min(size, max_model_len)) for n, size in _SHAPES)
