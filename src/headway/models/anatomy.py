"""Counts a model's state and weights: exactly from its program, or else by an estimate."""

import pickle
from dataclasses import replace
from functools import lru_cache
from math import prod

from headway.core.errors import ModelError
from headway.models import ops
from headway.models.config import Config
from headway.models.encoder_ops import AddPosition, AddSegment, InputAttention
from headway.models.estimate import estimate_footprint, estimate_parameters, reason_to_doubt
from headway.models.families import FAMILIES, UNKNOWN_WRAPPER, build_program, text_config
from headway.models.footprint import Footprint, GroupBytes, Kind
from headway.models.parameters import Parameters, Use, Weight
from headway.models.program import Program
from headway.models.state import KvDtype, KvGroup

# Types that are not served, and have the layers of one that is.
_SAME_LAYERS = {"kimi_k2": "deepseek_v3"}


@lru_cache(maxsize=4)
def _built(fields: bytes) -> Program | str:
    """The largest mixtures take most of a second, and the lab asks again at every change."""
    try:
        return build_program(Config(pickle.loads(fields)))
    except ModelError as error:
        return str(error)


class Anatomy:
    def __init__(self, config: Config) -> None:
        self._config, model_type = config, config.text("model_type", "")
        like = _SAME_LAYERS.get(model_type)
        declared = text_config(config.updated({"model_type": like})) if like else config
        built = _built(pickle.dumps(declared.with_nulls))
        self.program = built if isinstance(built, Program) else None
        self.refusal = built if isinstance(built, str) else None
        """Why no server would load it."""
        if model_type not in FAMILIES:
            self.refusal = f"the architecture {model_type!r:.60} is not supported"
        self.doubt = None if self.program else reason_to_doubt(config)
        """Why the counts may be wrong."""
        if model_type in FAMILIES and not self.program:
            self.doubt = self.refusal
        if wrapper := config.fields.get(UNKNOWN_WRAPPER):
            self.doubt = self.doubt or f"of {wrapper!r:.60}, only the text model is known"

    def footprint(
        self,
        dtype: KvDtype,
        per_token: int | None = None,
        recurrent: int | None = None,
        cards: int = 1,
    ) -> Footprint:
        """`per_token` and `recurrent` are sizes that the user gave in place of the model's."""
        if not self.program:
            return estimate_footprint(self._config, dtype, per_token, recurrent, cards)
        split = [
            replace(group, state=group.state.over(cards)) if isinstance(group, KvGroup) else group
            for group in self.program.cache_groups
        ]
        declared = Footprint.declared(split, dtype)
        recurrent = declared.recurrent if recurrent is None else recurrent
        if per_token is not None:
            return Footprint.of(per_token, recurrent=recurrent)
        groups = [group for group in declared.groups if group.kind is not Kind.RECURRENT]
        if recurrent:
            groups.append(GroupBytes(Kind.RECURRENT, recurrent))
        return Footprint(tuple(groups))

    def parameters(self) -> Parameters:
        return parameters_of(self.program) if self.program else estimate_parameters(self._config)


def parameters_of(program: Program) -> Parameters:
    weights: dict[ops.Tensor, Weight] = {}

    def add(matrix: ops.Matrix, use: Use, copies: int = 1) -> None:
        for part in matrix.parts:
            module = part.name.removesuffix(".weight")
            weights.setdefault(part, Weight(module, copies * prod(part.shape), use))

    if not program.is_encoder:
        add(program.head, Use.HEAD)
    pair_operations = {False: 0, True: 0}
    for op in program.ops:
        if isinstance(op, ops.Experts):
            for matrices in (op.gate_ups, op.downs):
                add(matrices[0], Use.EXPERTS, len(matrices))
        else:
            for matrix in op.find(ops.Matrix):
                is_table = isinstance(op, ops.Embed | AddPosition | AddSegment)
                add(matrix, Use.TABLE if is_table else Use.DENSE)
        if isinstance(op, InputAttention):
            pair_operations[False] += 4 * op.queries.width
        if isinstance(op, ops.Attention | ops.LatentAttention | ops.SharedAttention):
            state = op.shared if isinstance(op, ops.SharedAttention) else op.state
            pair_operations[state.window > 0] += 4 * op.queries.width
    return Parameters(
        tuple(weights.values()), program.routed_share, pair_operations[False], pair_operations[True]
    )
