"""A model that runs all the kernels of another, on a small part of its weights."""

from dataclasses import replace

import tokenizers

from headway.check.blocks import one_block_of_each_kind
from headway.models import ops
from headway.models.config import Config
from headway.models.program import Program
from headway.models.stored import StoredTensor
from headway.weights.checkpoint import Checkpoint

CONTEXT = 256

_VOCABULARY = 2048
# So that a short text reaches past it.
_WINDOW = 128


class Shortened(Checkpoint):
    """Its `program` has one block of each kind, a small vocabulary and few experts."""

    def __init__(self, program: Program, whole: Checkpoint) -> None:
        super().__init__(whole.path, [], whole.config, whole._stored)
        self._whole = whole
        self._cut_from: dict[ops.Tensor, ops.Tensor] = {}
        self._vocabulary = min(program.vocab_size, _VOCABULARY)
        kept = one_block_of_each_kind(program, whole)
        self._routes = {op.scores: op for op in kept if isinstance(op, ops.Route)}
        self.program = Program(tuple(map(self._smaller, kept)), self._vocabulary, CONTEXT)

    def tensor(self, wanted: ops.Tensor) -> StoredTensor:
        if wanted not in self._cut_from:
            return self._whole.tensor(wanted)
        return self._whole.tensor(self._cut_from[wanted]).slice(0, wanted.shape[0])

    def tokenizer(self) -> tokenizers.Tokenizer:
        return self._whole.tokenizer()

    def named_tokens(self) -> dict[str, str]:
        return self._whole.named_tokens()

    def chat_templates(self) -> dict[str, str]:
        return self._whole.chat_templates()

    def generation_config(self) -> Config:
        return self._whole.generation_config()

    def identity(self) -> str:
        return f"part of {self._whole.identity()}"

    def _is_skipped(self, name: str) -> bool:
        return True

    def _smaller(self, op: ops.Op) -> ops.Op:
        match op:
            case ops.Embed():
                return replace(op, table=self._first_outputs(op.table, self._vocabulary))
            case ops.Sample():
                return replace(op, head=self._first_outputs(op.head, self._vocabulary))
            case ops.Attention():
                return replace(op, window=min(op.window, _WINDOW))
            case ops.SharedAttention():
                return replace(op, shared=replace(op.shared, window=min(op.shared.window, _WINDOW)))
            case ops.Linear() if op.target in self._routes:
                count = _experts_kept(self._routes[op.target])
                scores = replace(op.target, width=count)
                return replace(op, target=scores, matrix=self._first_outputs(op.matrix, count))
            case ops.Route() if (count := _experts_kept(op)) < op.scores.width:
                return replace(
                    op,
                    scores=replace(op.scores, width=count),
                    bias=op.bias and self._first_rows(op.bias, count),
                    expert_scales=op.expert_scales and self._first_rows(op.expert_scales, count),
                    groups=min(op.groups, 2),
                    chosen_groups=1,
                )
            case ops.Experts():
                route = next(each for each in self._routes.values() if each.choices == op.choices)
                count = _experts_kept(route)
                return replace(op, gate_ups=op.gate_ups[:count], downs=op.downs[:count])
        return op

    def _first_outputs(self, matrix: ops.Matrix, count: int) -> ops.Matrix:
        (part,) = matrix.parts
        biases = tuple(self._first_rows(bias, count) for bias in matrix.biases)
        return replace(matrix, parts=(self._first_rows(part, count),), biases=biases)

    def _first_rows(self, tensor: ops.Tensor, count: int) -> ops.Tensor:
        cut = replace(tensor, shape=(count, *tensor.shape[1:]))
        if cut != tensor:
            self._cut_from[cut] = tensor
        return cut


def _experts_kept(route: ops.Route) -> int:
    """Enough to leave a choice, even within one of two groups."""
    return min(route.scores.width, 2 * route.choices.width + 2)
