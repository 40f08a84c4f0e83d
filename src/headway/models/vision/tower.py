"""A vision tower: its program, how it takes a picture, and how its language model takes that."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Literal, NamedTuple

from headway.models import ops
from headway.models.config import Config
from headway.models.encoder_ops import InputAttention
from headway.models.program import Program
from headway.models.stored import StoredTensor, StoredTensors

LANCZOS, BILINEAR, BICUBIC = 1, 2, 3
"""Pillow's numbers for its filters, which processors' configs use too."""


class Size(NamedTuple):
    width: int
    height: int


class Layout(NamedTuple):
    """What becomes of one picture."""

    sizes: list[Size]
    """It is resized to each of these in turn."""
    texts: list[str]
    """What stands in the prompt before each tile, and after the last."""
    tile: Size | None = None
    """If set, it is cut into such tiles, and the whole is shrunk to make one more."""


@dataclass(frozen=True, kw_only=True)
class Processor(ABC):
    """Follows the family's image processor in transformers."""

    placeholder: ClassVar[str]
    """What a chat template writes for an image."""
    in_text: ClassVar[str] = "{}"
    """With whatever the template puts around it."""
    row_token: ClassVar[str]
    """The token in each position that an image fills."""

    patch: int
    merge: int
    """A token stands for a square of this many patches each way."""
    resample: int
    most_tokens: int
    """Of one tile."""

    @abstractmethod
    def layout(self, size: Size) -> Layout: ...


@dataclass(frozen=True)
class Tower:
    program: Program
    processor: Processor
    two_way: Literal["never", "sliding", "always"] = "never"
    """The language model's layers in which an image's tokens all see each other."""
    sections: tuple[int, ...] = ()
    """If the language model rotates by three axes, how many frequencies follow each."""
    filler: int | None = None
    """The token that its other tables of embeddings look up for an image."""

    @property
    def stages(self) -> int:
        return 1 + sum(isinstance(op, InputAttention) for op in self.program.ops)

    def seen_by(self, language: Program) -> Program:
        """The language model's program, with a place for images."""
        embed, *rest = language.ops
        assert isinstance(embed, ops.Embed)
        return replace(
            language, ops=(embed, ops.PlaceImages(embed.target), *map(self._adapt, rest))
        )

    def _adapt(self, op: ops.Op) -> ops.Op:
        if isinstance(op, ops.Embed):
            return replace(op, for_images=self.filler)
        if not (self.sections and isinstance(op, ops.Rotate)):
            return op
        # The axes take turns, until the height and the width have had their share.
        pairs = range(len(op.rotary.frequencies))
        axes = tuple(i % 3 if i // 3 < self.sections[i % 3] else 0 for i in pairs)
        return replace(op, rotary=replace(op.rotary, axes=axes))


class Settings(NamedTuple):
    """Under transformers' names, whichever format they were read from."""

    model: Config
    """The whole multimodal model's."""
    processor: Config
    text: Config
    most_tokens: int
    """The operator's limit on one picture."""

    @property
    def vision(self) -> Config:
        return self.model.section("vision_config")


def _as_it_is(tensor: StoredTensor, wanted: str) -> StoredTensor:
    return tensor


@dataclass(frozen=True, kw_only=True)
class TowerFamily:
    """A tower's program names its tensors as GGUF does."""

    model_types: tuple[str, ...]
    text_types: tuple[str, ...]
    projector_type: str
    """GGUF's name for it."""
    build: Callable[[Settings], Tower]
    processor: type[Processor]
    spellings: Mapping[str, str]
    """For the start of each name, with N for a layer's number, what transformers calls it."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """For tensors that are parts of another, its name."""
    read_gguf: Callable[[Config, StoredTensors, Config], dict[str, Any]]
    """From the file's metadata, its tensors and the text model's config, to the model's fields.

    Under `vision_config`, `processor` and `text` they add to the usual fields of those.
    """
    from_safetensors: Callable[[StoredTensor, str], StoredTensor] = _as_it_is
    from_either: Callable[[StoredTensor, str], StoredTensor] = _as_it_is
    """These rearrange a stored tensor as the one that is wanted by this name."""
    unused: tuple[str, ...] = ()
    """Parts of the names of tensors that are known to have no effect."""
