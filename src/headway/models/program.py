"""A whole model, as a flat list of ops."""

from dataclasses import dataclass

from headway.models import ops
from headway.models.encoder_ops import Return
from headway.models.ops import Matrix, Op, Sample, Tensor
from headway.models.state import CacheGroup, group_states


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    vocab_size: int
    max_context: int

    @property
    def cache_groups(self) -> tuple[CacheGroup, ...]:
        return group_states(op.state for op in self.ops if op.state is not None)

    @property
    def matrices(self) -> list[Matrix]:
        """Each matrix once, in order of first use."""
        return list(dict.fromkeys(matrix for op in self.ops for matrix in op.find(Matrix)))

    @property
    def routed_share(self) -> float:
        """The share of a layer's experts that one token chooses; 0 without experts."""
        mixtures = (op for op in self.ops if isinstance(op, ops.Experts))
        return max((op.choices.width / len(op.downs) for op in mixtures), default=0.0)

    @property
    def is_encoder(self) -> bool:
        """Whether it gives a row of numbers for each input, rather than tokens."""
        return isinstance(self.ops[-1], Return)

    @property
    def result_width(self) -> int:
        """Of an encoder's row."""
        return self.ops[-1].find(ops.Buffer)[0].width

    @property
    def sample(self) -> Sample:
        return next(op for op in reversed(self.ops) if isinstance(op, Sample))

    @property
    def head(self) -> Matrix:
        return self.sample.head

    @property
    def tensors(self) -> list[Tensor]:
        """Each tensor once, in order of first use."""
        return list(dict.fromkeys(tensor for op in self.ops for tensor in op.find(Tensor)))
