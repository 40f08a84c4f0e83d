"""Cuts a program into blocks, such as attention or an MLP, and keeps one of each kind."""

from collections.abc import Iterator

from headway.models import ops
from headway.models.program import Program
from headway.weights.checkpoint import Checkpoint

Block = list[ops.Op]


def one_block_of_each_kind(program: Program, checkpoint: Checkpoint) -> list[ops.Op]:
    """Blocks with state come first, so that a token's choice of experts affects no other token."""
    every = [op for op in program.ops if not isinstance(op, ops.SelectRows)]
    last_embedding = max(at for at, op in enumerate(every) if isinstance(op, ops.Embed))
    embedding, rest = every[: last_embedding + 1], every[last_embedding + 1 :]
    lasting = tuple(dict.fromkeys(op.target for op in embedding if isinstance(op, ops.Embed)))
    *blocks, head = _blocks(rest, set(lasting))

    seen: set[str] = set()
    stateful: list[ops.Op] = []
    others: list[ops.Op] = []
    for block in blocks:
        if new := set(kinds_in(block, checkpoint)) - seen:
            seen |= new
            (stateful if any(op.state for op in block) else others).extend(block)
    # As in the whole model, only the rows that yield an output meet the last projection.
    place, projection = [(at, op) for at, op in enumerate(stateful) if isinstance(op, ops.Linear)][
        -1
    ]
    stateful.insert(place, ops.SelectRows((*lasting, projection.source)))
    return [*embedding, *stateful, *others, *head]


def kinds_in(block: Block, checkpoint: Checkpoint) -> Iterator[str]:
    """The order of its ops, which decides how they are fused, and its products' formats."""
    yield repr([(type(op).__name__, op.state, getattr(op, "shared", None)) for op in block])
    for op in block:
        # A layer's experts are stored alike.
        is_mixture = isinstance(op, ops.Experts)
        matrices = (op.gate_ups[0], op.downs[0]) if isinstance(op, ops.Experts) else None
        for matrix in matrices or op.find(ops.Matrix):
            formats = {checkpoint.tensor(part).encoding.name for part in matrix.parts}
            yield repr((is_mixture, sorted(formats)))


def written_by(op: ops.Op) -> list[ops.Buffer]:
    if isinstance(op, ops.Route):
        return [op.choices, op.weights]
    return [op.target] if hasattr(op, "target") else []


def _blocks(program: list[ops.Op], lasting: set[ops.Buffer]) -> list[Block]:
    """A block starts wherever no buffer is needed but those that last through the whole model."""
    blocks: list[Block] = []
    needed: set[ops.Buffer] = set()
    for op in reversed(program):
        if needed <= lasting:
            blocks.insert(0, [])
        blocks[0].insert(0, op)
        read = op.find(ops.Buffer)
        for buffer in () if getattr(op, "accumulate", False) else written_by(op):
            needed.discard(buffer)
            read.remove(buffer)
        needed.update(read)
    return blocks
