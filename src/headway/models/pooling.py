"""How an encoder's rows become an embedding or a score, as its checkpoint declares."""

from dataclasses import dataclass, field, replace
from typing import Literal

from headway.core.errors import ModelError
from headway.models import ops
from headway.models.config import Config
from headway.models.decoder import matrix
from headway.models.encoder_ops import InputAttention, Pool, PoolingMode, Return
from headway.models.program import Program

POOLING = "headway_pooling"
"""The field in which a checkpoint's config carries its `Pooling`."""

Task = Literal["generate", "embed", "score"]


@dataclass(frozen=True)
class Dense:
    """A layer that follows the pooling. `name` is its module in the checkpoint."""

    name: str
    outputs: int
    bias: bool = True
    activation: ops.Activation = "identity"


@dataclass(frozen=True)
class Pooling:
    task: Task = "embed"
    mode: PoolingMode = "mean"
    dense: tuple[Dense, ...] = ()
    normalises: bool = False
    dimensions: int | None = None
    """How many of the first dimensions are kept, unless a request says otherwise."""
    sigmoid: bool = False
    """Whether a score is the sigmoid of its logit."""
    max_length: int | None = None
    lowers_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    """Texts that go before an input, by name."""
    default_prompt: str | None = None
    pools_prompt: bool = True


def pooling_of(config: Config) -> Pooling:
    """With nothing declared, sentence-transformers takes the mean."""
    declared = config.fields.get(POOLING)
    return declared if isinstance(declared, Pooling) else Pooling()


def pooled(rows: ops.Buffer, mode: PoolingMode, layers: tuple[Dense, ...]) -> list[ops.Op]:
    """The ops that end an encoder."""
    result = ops.Buffer("pooled", rows.width)
    ending: list[ops.Op] = [Pool(rows, result, mode)]
    for layer in layers:
        source, result = result, ops.Buffer(layer.name, layer.outputs)
        weights = matrix(ops.Role.POOLER, source.width, {layer.name: layer.outputs}, layer.bias)
        ending.append(ops.Linear(source, result, weights))
        ending.append(ops.Activate(result.as_heads(1), layer.activation))
    return [*ending, Return(result)]


def as_embedder(decoder: Program, pooling: Pooling) -> Program:
    """A decoder that reads whole inputs, with no cache, and pools where it would have sampled."""
    body: list[ops.Op] = []
    for op in decoder.ops:
        if isinstance(op, ops.Attention) and not op.window and not op.sinks:
            views = op.queries, op.keys, op.values
            body.append(InputAttention(*views, op.target, op.scale, causal=True))
        elif op.state or isinstance(op, ops.SharedAttention):
            raise ModelError("an embedding model must have plain, full attention in every layer")
        elif not isinstance(op, ops.SelectRows | ops.Sample):
            body.append(op)
    ending = pooled(decoder.sample.source, pooling.mode, pooling.dense)
    return replace(decoder, ops=(*body, *ending))
