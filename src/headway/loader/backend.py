"""What the loader asks of each device."""

import logging
from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Protocol

from headway.core.sizes import format_size
from headway.core.step import HiddenExecutor
from headway.models.program import Program
from headway.scheduler.config import SchedulerConfig
from headway.weights.checkpoint import Checkpoint
from headway.weights.precision import Quantization

logger = logging.getLogger(__name__)

OnLoaded = Callable[[int], None]
"""Is told the number of weights in each piece as it is done."""

INSTALL_CUDA = (
    'install torch for CUDA and Triton, with `pip install ".[cuda]"` in the source folder'
)


class Companion(NamedTuple):
    """A model that runs beside the served one, to make guesses."""

    weight_bytes: int
    start: Callable[[SchedulerConfig], HiddenExecutor]
    """It is called after the served model's."""


class Backend(Protocol):
    """Its methods are called in this order, at most once each. Any may raise MemoryError."""

    machine: str
    kernels: str
    formats: set[str]
    weight_bytes: int

    def prepare(self, program: Program, checkpoint: Checkpoint, on_loaded: OnLoaded) -> int:
        """Returns the most that the pool takes unless its size is given."""

    def beside(
        self, program: Program, checkpoint: Checkpoint, quantization: Quantization
    ) -> Companion: ...

    def start(
        self, limits: SchedulerConfig, pool_bytes: int, meanwhile: Callable[[], None]
    ) -> HiddenExecutor:
        """`meanwhile` is other work in Python, which is done at a moment when it delays least."""


def warn_of_rounding(weights_by_type: Counter[str]) -> None:
    if weights_by_type:
        logger.warning(
            "No kernel multiplies these %s weights as they are stored, so they are rounded again "
            "to int8. They take %s, a byte each, and int8's error adds to the file's.",
            " and ".join(sorted(weights_by_type)),
            format_size(weights_by_type.total()),
        )
