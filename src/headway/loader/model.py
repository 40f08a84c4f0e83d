"""A model that this process serves."""

from dataclasses import dataclass, fields

from headway.engine.engine import Engine
from headway.frontend.encoder import EncoderFrontend
from headway.frontend.frontend import Frontend
from headway.models.footprint import Footprint
from headway.models.program import Program
from headway.models.state import KvDtype


@dataclass(frozen=True)
class Running:
    program: Program
    engine: Engine
    weight_bytes: int
    kv_dtype: KvDtype
    footprint: Footprint
    pool_unit: int
    """The bytes in a unit of its pool."""


@dataclass(frozen=True)
class Model(Running, Frontend):
    def without_engine(self) -> Frontend:
        return Frontend(*(getattr(self, each.name) for each in fields(Frontend)))


@dataclass(frozen=True)
class EncoderModel(Running, EncoderFrontend):
    def without_engine(self) -> EncoderFrontend:
        return EncoderFrontend(*(getattr(self, each.name) for each in fields(EncoderFrontend)))


AnyModel = Model | EncoderModel
