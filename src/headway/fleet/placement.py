"""What each replica needs, by the server's own formula, and whether the nodes have it."""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from headway.config.limits import encoder_config, scheduler_config
from headway.config.options import Options
from headway.core.errors import HeadwayError, OptionError
from headway.core.sizes import format_size
from headway.fleet.file import Entry, Fleet
from headway.models.families import build_program
from headway.models.pooling import pooling_of
from headway.scheduler.config import SchedulerConfig
from headway.sizing.describe import Holding, read_spec
from headway.sizing.hardware import Hardware
from headway.weights.source import find_config

_RESERVE_SHARE = 0.1
_PROCESS_BYTES = 400 * 2**20
_GPU_PROCESS_BYTES = 3 * 2**30
_SMALLEST_DEFAULT_POOL = 2**30


class Node(NamedTuple):
    name: str
    resources: Mapping[str, float]
    """In Ray's names: CPU, GPU, memory, and any of the operator's own."""


@dataclass
class Demand:
    """One model's replicas. All get the same pool and context, so that any can take over."""

    entry: Entry
    limits: SchedulerConfig
    weights: int
    pool: int
    cores: float = 0
    nodes: list[str] = field(default_factory=list)

    @property
    def on_gpu(self) -> bool:
        return self.entry.resources.gpu_memory is not None

    @property
    def reserve(self) -> int:
        return round(_RESERVE_SHARE * (self.weights + self.pool)) + _PROCESS_BYTES

    @property
    def total(self) -> int:
        return self.weights + self.pool + self.reserve

    @property
    def resources(self) -> dict[str, float]:
        memory = {"GPU": 1, "memory": _GPU_PROCESS_BYTES} if self.on_gpu else {"memory": self.total}
        return {"CPU": self.cores, **memory, **self.entry.resources.custom}

    @property
    def options(self) -> Options:
        given = self.entry.options
        return replace(
            given,
            device="cuda" if self.on_gpu else "cpu",
            threads=given.threads or max(1, int(self.cores)),
            kv_cache_size=str(self.pool) if self.pool else None,
            max_model_len=self.limits.max_model_len,
        )

    def at_once(self, tokens: int) -> int:
        """Requests of this length that one replica runs with no waiting or preemption."""
        limits = self.limits
        if not self.pool:
            return limits.slots
        if limits.kv_layout == "contiguous":
            tokens = limits.max_model_len
        return min(limits.slots, limits.pages // limits.costs.of(tokens, limits.block_size))

    @property
    def in_words(self) -> str:
        weights, reserve, pool = map(format_size, (self.weights, self.reserve, self.pool))
        return f"{weights} of weights, a reserve of {reserve} and a pool of {pool}"


def size_replicas(fleet: Fleet) -> list[Demand]:
    """Reads configs, and no weights."""
    demands = []
    for index, entry in enumerate(fleet.models):
        try:
            demands.append(_size(entry))
        except HeadwayError as error:
            raise OptionError(f"models[{index}] ({entry.name}): {error}") from error
    return demands


def _size(entry: Entry) -> Demand:
    options, card = entry.options, entry.resources.gpu_memory
    if options.device not in ("auto", "cpu" if card is None else "cuda"):
        raise OptionError("options.device: a replica has a GPU if it has resources.gpu_memory")
    config = find_config(entry.model, options.revision)
    program = build_program(config)
    if program.is_encoder and card is not None:
        raise OptionError("resources.gpu_memory: an encoder runs only on a CPU")
    hardware = Hardware("a replica's device", platform="cpu" if card is None else "cuda")
    holding = Holding(
        hardware=hardware, quantization=options.quantization, kv_dtype=options.kv_cache_dtype
    )
    spec = read_spec(entry.model, holding, options.revision)
    weights = spec.weight_bytes
    if program.is_encoder:
        return Demand(entry, encoder_config(options, program, pooling_of(config)), weights, 0)
    if options.draft_model:
        if card is not None:
            raise OptionError("options.draft_model needs a replica on a CPU")
        weights += read_spec(options.draft_model, Holding(quantization="int8")).weight_bytes
    spare = max(_SMALLEST_DEFAULT_POOL, spec.weight_bytes)
    if card is not None:
        spare = int((card - _PROCESS_BYTES) / (1 + _RESERVE_SHARE)) - spec.weight_bytes
        if spare <= 0:
            raise OptionError(f"resources.gpu_memory cannot hold {format_size(spec.weight_bytes)}")
    limits = scheduler_config(options, spec.footprint, program.max_context, spare)
    pool = limits.pages * spec.footprint.unit(limits.block_size)
    demand = Demand(entry, limits, weights, pool)
    if card is not None and pool > spare:
        raise OptionError(f"resources.gpu_memory cannot hold {demand.in_words}")
    return demand


def place(demands: list[Demand], nodes: list[Node]) -> None:
    """Fills in cores and nodes. The fewest replicas must fit; autoscaling's others may not.

    Replicas that ask for no number of cores all get the largest that leaves out no more of them.
    """

    def placed_with(cores: int) -> int:
        try:
            _spread(demands, nodes, cores)
        except OptionError:
            return 0
        return sum(len(demand.nodes) for demand in demands)

    most = placed_with(1)
    choices = range(1, int(max(node.resources.get("CPU", 0) for node in nodes)) + 1)
    cores = bisect_left(choices, True, key=lambda cores: placed_with(cores) < max(1, most))
    _spread(demands, nodes, max(1, cores))


def _spread(demands: list[Demand], nodes: list[Node], cores: int) -> None:
    """The largest first, each on the node with most cores to spare."""
    for demand in demands:
        demand.cores = demand.entry.resources.cores or demand.entry.options.threads or cores
        demand.nodes = []
    free = {node.name: Counter(node.resources) for node in nodes}
    for optional in (False, True):
        for demand in sorted(demands, key=lambda each: -each.total):
            replicas, needs = demand.entry.replicas, demand.resources
            while len(demand.nodes) < (replicas.max if optional else replicas.min):
                roomy = [name for name in free if not _lacking(needs, free[name])]
                if not roomy and optional:
                    break
                if not roomy:
                    raise OptionError(_no_room(demands.index(demand), demand, free))
                demand.nodes.append(max(roomy, key=lambda name: free[name]["CPU"]))
                free[demand.nodes[-1]].subtract(needs)


def _lacking(needs: Mapping[str, float], free: Mapping[str, float]) -> list[str]:
    return [name for name, amount in needs.items() if amount > free.get(name, 0) + 1e-6]


def _no_room(index: int, demand: Demand, free: Mapping[str, Mapping[str, float]]) -> str:
    def amount(name: str, value: float) -> str:
        if name == "memory":
            return f"{format_size(value)} of memory"
        return f"{value:g} {'cores' if name == 'CPU' else name}"

    needs = demand.resources
    shortages = [
        f"{node} has {' and '.join(amount(n, left.get(n, 0)) for n in _lacking(needs, left))} left"
        for node, left in free.items()
    ]
    return (
        f"models[{index}] ({demand.entry.name}): replica {len(demand.nodes) + 1} fits no node. It "
        f"needs {' and '.join(amount(*each) for each in needs.items())}, for {demand.in_words}; "
        f"{'; '.join(shortages[:8])}"
    )
