"""A whole model, as a flat list of ops."""

from dataclasses import dataclass

from headway.models import ops
from headway.models.ops import Matrix, Op, Tensor


@dataclass(frozen=True)
class Program:
    ops: tuple[Op, ...]
    kv_heads: int
    head_dim: int
    window: int
    vocab_size: int
    max_context: int

    @property
    def matrices(self) -> list[Matrix]:
        """Each matrix once, in order of first use."""
        found: dict[Matrix, None] = {}
        for op in self.ops:
            match op:
                case ops.Embed(table=matrix) | ops.Sample(head=matrix):
                    found[matrix] = None
                case ops.Linear(matrix=matrix) | ops.GatedLinear(matrix=matrix):
                    found[matrix] = None
                case ops.Experts():
                    found.update((matrix, None) for pair in op.experts for matrix in pair)
        return list(found)

    @property
    def head(self) -> Matrix:
        return next(op.head for op in reversed(self.ops) if isinstance(op, ops.Sample))

    @property
    def tensors(self) -> list[Tensor]:
        found = [tensor for m in self.matrices for tensor in (*m.parts, *m.biases)]
        for op in self.ops:
            found += op.gains if isinstance(op, ops.Attention) else ()
            found += [value for value in vars(op).values() if isinstance(value, Tensor)]
        return found
