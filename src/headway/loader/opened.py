"""A model whose files have been opened and checked. Its weights can be loaded again and again."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Callable
from copy import copy
from typing import NamedTuple

from headway.backends.cpu.executor import CpuExecutor
from headway.cache.pool import PagePool
from headway.config.limits import encoder_config, scheduler_config
from headway.config.options import Options
from headway.core.errors import EngineError, OptionError
from headway.core.step import Executor, ImageEncoder, StepInput, StepResult
from headway.engine.encoder import EncoderEngine, seed_encoder_cost
from headway.engine.engine import Engine
from headway.engine.warmup import seed_cost_model, time_tower
from headway.frontend.defaults import read_defaults
from headway.frontend.facts import Facts
from headway.frontend.text import load_template, load_tokenizer
from headway.loader.backend import Backend, OnLoaded
from headway.loader.cpu import CpuBackend
from headway.loader.model import AnyModel, EncoderModel, Model
from headway.loader.speculation import Speculation
from headway.loader.vision import Vision, open_vision
from headway.models.anatomy import parameters_of
from headway.models.encoder_ops import AddSegment
from headway.models.families import build_program
from headway.models.footprint import Footprint
from headway.models.pooling import pooling_of
from headway.models.program import Program
from headway.models.state import KvDtype
from headway.scheduler.accounts import Accounts
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.cost import TERMS, CostModel, LinearCost
from headway.scheduler.encoder import EncoderScheduler
from headway.scheduler.images import ImageScheduler
from headway.scheduler.scheduler import Scheduler
from headway.speculation.speculator import Speculator
from headway.text.chat.images import Placeholder
from headway.text.grammars.guide import Guides
from headway.text.infill import Infill
from headway.text.inputs import InputTokenizer
from headway.text.tools.dialect import Dialect
from headway.weights.checkpoint import Checkpoint

Meanwhile = Callable[[Guides], object]
"""The caller's own preparation, which overlaps the loading of weights."""
_Running = tuple[Program, Engine, int, KvDtype, Footprint, int]


class NoWeights:
    def run(self, step: StepInput) -> StepResult:
        raise EngineError("The model is not loaded.")


class Weights(NamedTuple):
    """What an engine lacks until its model is loaded."""

    executor: Executor
    cost: CostModel
    speculator: Speculator | None = None
    image_encoder: ImageEncoder | None = None

    def give_to(self, engine: Engine) -> None:
        engine.executor, engine.scheduler.cost, engine.speculator, engine.image_encoder = self


class Prepared(NamedTuple):
    """It holds the weights from the start of their loading, so it must not outlive them."""

    backend: Backend
    spare: int
    """The most that the pool takes unless its size is given."""
    lent: int = 0
    speculation: Speculation | None = None


class Opened(ABC):
    engine_kind, scheduler_kind = Engine, Scheduler
    vision: Vision | None = None

    def __init__(self, name: str, options: Options, checkpoint: Checkpoint, program: Program):
        self.name, self.options, self.checkpoint, self.program = name, options, checkpoint, program
        self.pooling = pooling_of(checkpoint.config)
        self.footprint = Footprint.declared(program.cache_groups, options.kv_cache_dtype)
        self.parameters = parameters_of(program)

    @abstractmethod
    def prepare(
        self, backend: Backend, on_loaded: OnLoaded = lambda weights: None, spare: int | None = None
    ) -> Prepared:
        """On a CPU this takes no memory. `spare` replaces the back end's own figure."""

    @abstractmethod
    def limits(self, prepared: Prepared) -> SchedulerConfig:
        """With the device to itself."""

    @abstractmethod
    def load(
        self, prepared: Prepared, scheduler: Scheduler, meanwhile: Meanwhile | None = None
    ) -> Weights: ...

    @abstractmethod
    def model(self, backend: Backend, engine: Engine, pool_unit: int) -> AnyModel: ...

    def new_engine(
        self,
        limits: SchedulerConfig,
        pool: PagePool | None = None,
        accounts: Accounts | None = None,
    ) -> Engine:
        """It can queue requests before it has its weights."""
        unknown = LinearCost([0.0] * len(TERMS))
        scheduler = self.scheduler_kind(limits, unknown, pool, accounts)
        if self.vision:
            scheduler.images = ImageScheduler(self.vision.cost, scheduler.budget)
        return self.engine_kind(scheduler, NoWeights())

    def _facts(self, backend: Backend, width: int) -> Facts:
        checkpoint = self.checkpoint
        return Facts(
            family=checkpoint.config.text("model_type"),
            file_format="safetensors" if checkpoint.path.is_dir() else "gguf",
            precision=" and ".join(sorted(backend.formats)),
            parameters=self.parameters.total,
            weight_bytes=backend.weight_bytes,
            width=width,
            modified_at=checkpoint.path.stat().st_mtime,
            digest=hashlib.sha256(checkpoint.identity().encode()).hexdigest(),
        )

    def _running(self, backend: Backend, engine: Engine, pool_unit: int) -> _Running:
        kv_dtype = self.options.kv_cache_dtype
        return self.program, engine, backend.weight_bytes, kv_dtype, self.footprint, pool_unit


class OpenedDecoder(Opened):
    def __init__(self, name: str, options: Options, checkpoint: Checkpoint, program: Program):
        super().__init__(name, options, checkpoint, program)
        self._tokenizer = load_tokenizer(checkpoint)
        self._template = load_template(checkpoint, self._tokenizer, options.chat_template)
        self._defaults = read_defaults(checkpoint, self._tokenizer, program.vocab_size)
        self.guides = Guides(self._tokenizer, program.vocab_size, self._defaults.end_ids)
        self._speculation = Speculation(options, checkpoint)
        found = open_vision(checkpoint, self._tokenizer, program.vocab_size, options)
        self.vision, self._why_blind = (None, found) if isinstance(found, str) else (found, "")

    def prepare(
        self, backend: Backend, on_loaded: OnLoaded = lambda weights: None, spare: int | None = None
    ) -> Prepared:
        if self.vision and isinstance(backend, CpuBackend):
            tower, files, _ = self.vision
            own_spare = backend.prepare(tower.seen_by(self.program), self.checkpoint, on_loaded)
            backend.add_tower(tower, files)
        else:
            own_spare = backend.prepare(self.program, self.checkpoint, on_loaded)
            if self.vision:
                self.vision, self._why_blind = None, "it is served on a GPU"
        spare, speculation = spare or own_spare, copy(self._speculation)
        speculation.prepare(backend)
        lent = speculation.take_share(self.program, self.footprint, spare)
        return Prepared(backend, spare, lent, speculation)

    def limits(self, prepared: Prepared) -> SchedulerConfig:
        context = self.program.max_context
        return scheduler_config(
            self.options, self.footprint, context, prepared.spare, prepared.lent
        )

    def load(
        self, prepared: Prepared, scheduler: Scheduler, meanwhile: Meanwhile | None = None
    ) -> Weights:
        limits = scheduler.config
        pool = limits.pages * self.footprint.unit(limits.block_size)

        def prepare_guides() -> None:
            if meanwhile:
                meanwhile(self.guides)

        executor = prepared.backend.start(limits, pool, prepare_guides)
        cost = seed_cost_model(executor, limits, self.program)
        assert prepared.speculation
        speculator = prepared.speculation.start(scheduler, executor, self.program)
        if not self.vision:
            return Weights(executor, cost, speculator)
        assert isinstance(prepared.backend, CpuBackend) and isinstance(executor, CpuExecutor)
        assert scheduler.images
        tower = executor.tower = prepared.backend.start_tower(self.vision.tower)
        scheduler.images.reset(time_tower(tower, self.vision.cost, self.vision.reader.token_bytes))
        return Weights(executor, cost, speculator, tower)

    def model(self, backend: Backend, engine: Engine, pool_unit: int) -> Model:
        images: Placeholder | str = self._why_blind
        if self.vision:
            processor = self.vision.tower.processor
            images = Placeholder(processor.placeholder, processor.in_text)
        return Model(
            self._tokenizer,
            self._template,
            Dialect(self._template, images),
            self.guides,
            self._defaults,
            self.program.vocab_size,
            engine.scheduler.config.max_model_len,
            Infill.of(self._tokenizer),
            self.vision.reader if self.vision else None,
            self._facts(backend, self.program.head.inputs),
            *self._running(backend, engine, pool_unit),
        )


class OpenedEncoder(Opened):
    engine_kind, scheduler_kind = EncoderEngine, EncoderScheduler

    def __init__(self, name: str, options: Options, checkpoint: Checkpoint, program: Program):
        super().__init__(name, options, checkpoint, program)
        if options.device == "cuda":
            raise OptionError(f"--device cuda: {name} is an encoder, and those run only on a CPU")
        if options.draft_model or options.chat_template:
            raise OptionError(f"{name} generates no text, so it takes no draft model or template")
        pairs = self.pooling.task == "score"
        self._tokenizer = InputTokenizer(checkpoint.tokenizer(), self.pooling.lowers_case, pairs)

    def prepare(
        self, backend: Backend, on_loaded: OnLoaded = lambda weights: None, spare: int | None = None
    ) -> Prepared:
        return Prepared(backend, backend.prepare(self.program, self.checkpoint, on_loaded))

    def limits(self, prepared: Prepared) -> SchedulerConfig:
        return encoder_config(self.options, self.program, self.pooling)

    def load(
        self, prepared: Prepared, scheduler: Scheduler, meanwhile: Meanwhile | None = None
    ) -> Weights:
        assert isinstance(prepared.backend, CpuBackend)
        executor = prepared.backend.start_encoder()
        return Weights(executor, seed_encoder_cost(executor, scheduler.config.max_model_len))

    def model(self, backend: Backend, engine: Engine, pool_unit: int) -> EncoderModel:
        tables = [op.table for op in self.program.ops if isinstance(op, AddSegment)]
        return EncoderModel(
            self._tokenizer,
            self.pooling,
            self.program.vocab_size,
            tables[0].outputs if tables else 1,
            engine.scheduler.config.max_model_len,
            self._facts(backend, self.program.result_width),
            *self._running(backend, engine, pool_unit),
        )


def open_model(name: str, options: Options, checkpoint: Checkpoint) -> Opened:
    program = build_program(checkpoint.config, options.max_model_len)
    checkpoint.check(program.tensors)
    kind = OpenedEncoder if program.is_encoder else OpenedDecoder
    return kind(name, options, checkpoint, program)
