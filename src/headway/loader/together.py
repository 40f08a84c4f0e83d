"""Brings up several models in one process, on one pool of threads and one budget of memory."""

import logging
import math
import threading
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import psutil

from headway.backends.cpu import _native, host
from headway.cache.pool import PagePool
from headway.config.memory import REQUEST_BYTES, Claim, divide_memory
from headway.config.options import Options
from headway.core.errors import HeadwayError, OptionError
from headway.core.sizes import format_size
from headway.engine.engine import Engine
from headway.engine.rounds import Rounds
from headway.loader.backend import Backend
from headway.loader.check import device_of
from headway.loader.choose import choose_backend
from headway.loader.cpu import CpuBackend, SharedCpu, warn_of_threads
from headway.loader.load import load_alone, traces
from headway.loader.model import AnyModel
from headway.loader.opened import Meanwhile, Opened, OpenedDecoder, Weights, open_model
from headway.loader.residents import Resident, Residents
from headway.models.families import is_encoder
from headway.scheduler.accounts import Accounts
from headway.scheduler.residency import least_memory
from headway.weights.source import find_model, open_checkpoint

logger = logging.getLogger(__name__)

DEFAULT_MEMORY_SHARE = 0.8

_ONLY_FOR_TEXT = ("chat_template", "device", "draft_model", "max_model_len", "mmproj")


class Wanted(NamedTuple):
    name: str
    source: str
    own_options: Mapping[str, Any] = {}
    aliases: tuple[str, ...] = ()

    def options(self, flags: Options, is_encoder: bool) -> Options:
        """Flags are defaults for every model, but some mean nothing to an encoder."""
        unset = {name: getattr(Options, name) for name in _ONLY_FOR_TEXT if is_encoder}
        return replace(flags, **{**unset, **self.own_options})


class Device(NamedTuple):
    """Engines that one thread steps."""

    engines: list[Engine]
    step: Callable[[], bool]


@dataclass(frozen=True)
class Models:
    by_name: dict[str, AnyModel]
    devices: list[Device] = field(default_factory=list)
    residents: Residents | None = None
    memory_budget: int | None = None
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Further names, each with its model's own."""

    @staticmethod
    def alone(name: str, model: AnyModel) -> "Models":
        return Models({name: model}, [Device([model.engine], model.engine.step)])

    def resident(self, name: str) -> Resident | None:
        """None for a model that is always loaded."""
        engine = self.by_name[name].engine
        return self.residents[engine] if self.residents and engine in self.residents else None


def load_together(
    wanted: list[Wanted],
    flags: Options,
    max_memory: int | None = None,
    meanwhile: Meanwhile = lambda guides: None,
) -> Models:
    """`max_memory` is for the whole process. Models on a GPU stay loaded, and are outside it."""
    opened = {each.name: _open(each, flags) for each in wanted}
    threads = max(each.options.threads or 0 for each in opened.values()) or None
    on_gpu: dict[str, Backend] = {}
    for name, each in opened.items():
        each.options = replace(each.options, threads=threads)
        if isinstance(each, OpenedDecoder):
            meanwhile(each.guides)
            if device_of(backend := choose_backend(each.options)) == "cuda":
                on_gpu[name] = backend
    if len(on_gpu) > 1 and not all(opened[name].options.kv_cache_size for name in on_gpu):
        raise OptionError("give --kv-cache-size, since several models are to share the GPU")

    lock, accounts = threading.Lock(), Accounts()
    models = {name: load_alone(opened[name], on_gpu[name], None, accounts) for name in on_gpu}
    devices, residents = [], None
    if engines := [model.engine for model in models.values()]:
        for engine in engines:
            engine.lock = lock
        devices.append(Device(engines, Rounds(engines).step))
    if on_cpu := {name: each for name, each in opened.items() if name not in on_gpu}:
        taken = psutil.Process().memory_info().rss + REQUEST_BYTES
        max_memory = max_memory or taken + int(DEFAULT_MEMORY_SHARE * host.available_memory())
        logger.info(
            "Memory: %s, of which the process keeps %s", *map(format_size, (max_memory, taken))
        )
        more, residents = _share_cpu(on_cpu, max_memory - taken, accounts, lock)
        engines = [model.engine for model in more.values()]
        devices.append(Device(engines, Rounds(engines, residents).step))
        models |= more
    for name, model in models.items():
        model.engine.scheduler.price = opened[name].parameters.per_token / 1e9
    return Models({name: models[name] for name in opened}, devices, residents, max_memory)


def _open(wanted: Wanted, flags: Options) -> Opened:
    try:
        revision = wanted.options(flags, is_encoder=False).revision
        checkpoint = open_checkpoint(find_model(wanted.source, revision))
        options = wanted.options(flags, is_encoder(checkpoint.config))
        return open_model(wanted.source, options, checkpoint)
    except HeadwayError as error:
        raise OptionError(f"{wanted.name}: {error}") from error


def _share_cpu(
    opened: dict[str, Opened], budget: int, accounts: Accounts, lock: threading.Lock
) -> tuple[dict[str, AnyModel], Residents]:
    count = next(iter(opened.values())).options.threads or host.default_threads()
    warn_of_threads(count)
    shared = SharedCpu(_native.ThreadPool(host.places(count)))
    backends = {name: CpuBackend(each.options, shared) for name, each in opened.items()}
    guessing_spare = max(1, budget // 4)
    claims = [_claim(name, opened[name], backends[name], guessing_spare) for name in opened]
    allotments = divide_memory(claims, budget)

    needs = [allotment.needs for allotment in allotments]
    decoders = [each for each in opened.values() if not each.program.is_encoder]
    # A pool that nothing can take memory from has the faster layout.
    shared = shared._replace(shares_pool=len(decoders) > 1 or least_memory(needs) > budget)
    unit = math.gcd(*(each.footprint.unit(each.options.block_size) for each in decoders)) or 1
    pool = PagePool(max(1, min(budget, sum(each.most_pool for each in needs)) // unit))

    def load(each: Opened, engine: Engine) -> Weights:
        prepared = each.prepare(CpuBackend(each.options, shared), spare=guessing_spare)
        return each.load(prepared, engine.scheduler)

    models, residents = {}, []
    for (name, each), (own_needs, limits) in zip(opened.items(), allotments, strict=True):
        if each in decoders:
            costs = each.footprint.costs(limits.block_size, unit)
            limits = replace(limits, pages=pool.size, costs=costs)
        engine = each.new_engine(limits, pool if each in decoders else None, accounts)
        engine.lock = lock
        engine.observers += traces(each, backends[name], limits)
        models[name] = each.model(backends[name], engine, unit)
        residents.append(Resident(name, engine, own_needs, partial(load, each, engine)))
    all_residents = Residents(residents, budget, pool, unit)
    try:
        all_residents.load_those_that_fit()
    except MemoryError as error:
        raise OptionError("the system has less memory than --max-memory allows for") from error
    return models, all_residents


def _claim(name: str, opened: Opened, backend: Backend, guessing_spare: int) -> Claim:
    speculation = opened.prepare(backend, spare=guessing_spare).speculation
    guessing = speculation.pool_bytes if speculation else 0
    weights, seeing = backend.weight_bytes, opened.vision.working_bytes if opened.vision else 0
    return Claim(name, opened.options, opened.program, opened.pooling, weights, guessing + seeing)
