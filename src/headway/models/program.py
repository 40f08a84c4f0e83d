"""A whole model, as a flat list of ops."""

from dataclasses import dataclass

from headway.models.ops import Embed, GatedLinear, Linear, Matrix, Op, RmsNorm, Sample, Tensor
from headway.models.state import KvState


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    kv: KvState
    vocab_size: int
    max_context: int

    @property
    def matrices(self) -> list[Matrix]:
        """Each matrix once, in order of first use."""
        found: dict[Matrix, None] = {}
        for op in self.ops:
            match op:
                case Embed(table=matrix) | Sample(head=matrix):
                    found[matrix] = None
                case Linear(matrix=matrix) | GatedLinear(matrix=matrix):
                    found[matrix] = None
        return list(found)

    @property
    def head(self) -> Matrix:
        return next(op.head for op in reversed(self.ops) if isinstance(op, Sample))

    @property
    def tensors(self) -> list[Tensor]:
        gains = [op.gain for op in self.ops if isinstance(op, RmsNorm)]
        return gains + [tensor for m in self.matrices for tensor in (*m.parts, *m.biases)]
