"""The ops that only a vision tower has. Its rows are an image's patches, and then its tokens."""

from dataclasses import dataclass

from headway.models.ops import Buffer, Matrix, Op, Tensor

DOWN, ACROSS = 1, 2
"""An image's axes. Axis 0 is time."""


@dataclass(frozen=True)
class Patches(Op):
    """Each patch's pixels, a channel at a time, as (value / 255 - mean) / deviation."""

    target: Buffer
    means: tuple[float, ...]
    deviations: tuple[float, ...]


@dataclass(frozen=True)
class AddGridPosition(Op):
    """Adds a square table of positions, stretched bilinearly over the image."""

    table: Matrix
    target: Buffer


@dataclass(frozen=True)
class AddAxisPosition(Op):
    """Adds the table's row for each patch's position on one axis."""

    table: Matrix
    target: Buffer
    axis: int


@dataclass(frozen=True)
class Clamp(Op):
    source: Buffer
    target: Buffer
    least: Tensor
    most: Tensor


@dataclass(frozen=True)
class MergePatches(Op):
    """Leaves one row for each square of patches: their mean, or else all of them end to end."""

    source: Buffer
    target: Buffer
    side: int
    averages: bool


@dataclass(frozen=True)
class Standardize(Op):
    """(value - mean) * factor, for each column."""

    buffer: Buffer
    means: Tensor
    factors: Tensor
