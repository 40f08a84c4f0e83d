"""Lets products share a job with a later op, so that the threads join fewer times in each layer."""

from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple, TypeGuard

from headway.backends.fusion import FusedConvolution, GatedLinear
from headway.models import ops

_ROW_OPS = (ops.Activate, ops.Gate, ops.ScaleRows)


class Grouped(NamedTuple):
    op: ops.Op
    deferred: bool = False
    """The op is a product, which runs within the next product, convolution or mixture."""


def group_ops(program: Sequence[ops.Op]) -> list[Grouped]:
    grouped: list[Grouped] = []
    while len(grouped) < len(program):
        rest = program[len(grouped) :]
        grouped += _with_shared_expert(rest) or [Grouped(rest[0], _feeds_convolution(rest))]
    return grouped


def _feeds_convolution(program: Sequence[ops.Op]) -> bool:
    match program[:2]:
        case [ops.Linear() as product, FusedConvolution() as convolution]:
            return product.target == convolution.source.buffer
    return False


def _with_shared_expert(program: Sequence[ops.Op]) -> list[Grouped]:
    """A shared expert's first products join the router's, and its last joins the routed experts'.

    Returns nothing unless the program starts with a mixture and an MLP that is independent of it.
    """
    match program[:3]:
        case [ops.Linear() as router, ops.Route() as route, ops.Experts() as experts]:
            source, target = experts.source, experts.target
        case _:
            return []

    def reads_source(op: ops.Op) -> TypeGuard[ops.Linear | GatedLinear]:
        return isinstance(op, ops.Linear | GatedLinear) and op.source == source

    firsts = list(filter(reads_source, takewhile(reads_source, program[3:])))
    middle = list(takewhile(lambda op: isinstance(op, _ROW_OPS), program[3 + len(firsts) :]))
    last = program[3 + len(firsts) + len(middle)]
    if not (firsts and isinstance(last, ops.Linear) and last.target == target):
        return []
    written = {op.target for op in firsts}
    own = written.union([last.source], *(op.find(ops.Buffer) for op in middle))
    mixtures = {source, target, experts.choices, experts.weights, *route.find(ops.Buffer)}
    is_independent = len(written) == len(firsts) and own.isdisjoint(mixtures)
    is_plain = router.source == source != router.target == route.scores
    if not (is_independent and is_plain and experts.accumulate and last.accumulate):
        return []
    return [
        *(Grouped(op, deferred=True) for op in firsts),
        *map(Grouped, (router, *middle, route)),
        Grouped(last, deferred=True),
        Grouped(experts),
    ]
