"""What a simulation runs on: a profile, a device's published figures, or unit steps."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from headway.config.limits import scheduler_config
from headway.config.options import CALIBRATED_OPTIONS, Options
from headway.core.errors import OptionError
from headway.core.files import read_json_object
from headway.core.options import flag_of
from headway.core.sizes import format_size, parse_size
from headway.models.footprint import Footprint
from headway.models.pooling import Task
from headway.scheduler.config import SchedulerConfig
from headway.scheduler.cost import TERMS, CostModel, LinearCost, Work
from headway.simulator.profile import Profile, read_profile
from headway.sizing.describe import Holding, read_spec
from headway.sizing.estimate import ESTIMATE_SPREAD, step_estimate
from headway.sizing.hardware import CUSTOM, DEVICE_NAMES, DeviceOptions, Hardware, find_hardware
from headway.sizing.model_spec import ModelSpec
from headway.weights.gguf.names import is_gguf_file
from headway.workloads.guessing import Guessing
from headway.workloads.workload import Workload

UNIT = "unit"

# The share of a device's memory that is kept for activations and the rest.
_RESERVE = 0.1
_UNLIMITED = 2**30


@dataclass(frozen=True)
class Formula:
    """A cost model that has nothing to learn."""

    seconds: Callable[[Work], float]

    def predict(self, work: Work) -> float:
        return self.seconds(work)

    def observe(self, work: Work, seconds: float) -> None:
        pass


@dataclass(frozen=True)
class _Slowed:
    cost: CostModel
    factor: float

    def predict(self, work: Work) -> float:
        return self.factor * self.cost.predict(work)

    def observe(self, work: Work, seconds: float) -> None:
        self.cost.observe(work, seconds / self.factor)


@dataclass(frozen=True, kw_only=True)
class Machine:
    name: str
    basis: str = "simulated"
    make_cost: Callable[[], CostModel]
    footprint: Footprint
    task: Task = "generate"
    weight_bytes: int = 0
    """If they come out of the same memory as the pool."""
    max_context: int | None = None
    pool_bytes: int | None = None
    """None if memory, and the queue, are unlimited."""
    noise: Sequence[float] = ()
    longer_noise: Sequence[tuple[float, Sequence[float]]] = ()
    between_steps: tuple[float, float] = (0.0, 0.0)
    """Seconds for the step, and for each of its sequences."""
    request_seconds: float = 0.0
    speed_spread: float = 0.0
    profile: Profile | None = None
    guessing: Guessing | None = None
    guess_seconds: float = 0.0
    is_gpu: bool = False
    hardware: Hardware | None = None
    """If it is estimated from a device's figures."""
    doubts: tuple[str, ...] = ()
    obstacles: tuple[str, ...] = ()

    def guessing_at(
        self, acceptance: float | None, workload: Workload, options: Options
    ) -> "Machine":
        """The operator's rate comes first, then the trace's, then the profile's."""
        if acceptance is not None and not options.speculation:
            raise OptionError("--acceptance-rate needs speculation")
        if not options.speculation:
            return replace(self, guessing=None)
        if acceptance is not None:
            return replace(self, guessing=Guessing(acceptance))
        # Only a calibration shows that this machine guesses at all, and at what price.
        return replace(self, guessing=self.guessing and (workload.guessing or self.guessing))

    def slowed(self, factor: float) -> "Machine":
        """Its scheduler knows of it, as a real one would have learned."""
        if factor == 1:
            return self
        return replace(self, make_cost=lambda: _Slowed(self.make_cost(), factor))

    def limits(self, options: Options, workload: Workload) -> SchedulerConfig:
        if self.task != "generate":
            raise OptionError("an encoder cannot be simulated; `headway plan` gives its capacity")
        lengths = (request.prompt + request.reply for request in workload.requests)
        context = self.max_context or options.max_model_len or max(lengths)
        if self.pool_bytes is not None:
            return scheduler_config(options, self.footprint, context, self.pool_bytes)
        queue = _UNLIMITED if options.max_queue is None else options.max_queue
        return scheduler_config(replace(options, max_queue=queue), self.footprint, context, 2**62)


def from_profile(profile: Profile, options: Options) -> Machine:
    for name in CALIBRATED_OPTIONS:
        given, calibrated = getattr(options, name), getattr(profile, name)
        if given not in (getattr(Options, name), calibrated):
            raise OptionError(
                f"the profile was not calibrated with {flag_of(name)} {given}; calibrate again"
            )
    weights = [getattr(profile.step_seconds, term) for term in TERMS]
    guesses = profile.guesses
    return Machine(
        name=f"{profile.model} on {profile.machine}",
        make_cost=lambda: LinearCost(weights, profile.knee, profile.routed_share),
        footprint=profile.state_bytes.footprint(),
        task=profile.task,
        max_context=profile.max_context,
        pool_bytes=profile.pool_bytes,
        noise=profile.noise,
        longer_noise=profile.longer_noise,
        between_steps=(profile.between_steps, profile.between_steps_per_sequence),
        request_seconds=profile.request_seconds,
        speed_spread=profile.speed_spread,
        profile=profile,
        guessing=Guessing(guesses.acceptance, guesses.coverage) if guesses else None,
        guess_seconds=guesses.seconds if guesses else 0.0,
        is_gpu=profile.device == "cuda",
    )


def _from_hardware(hardware: Hardware, spec: ModelSpec, options: Options) -> Machine:
    seconds = step_estimate(hardware, spec, options.quantization != "none")
    pool = int((hardware.memory or 0) * (1 - _RESERVE)) - spec.weight_bytes
    asked = parse_size(str(options.kv_cache_size or 0))
    if not hardware.memory and not asked:
        raise OptionError(f"{hardware.name} has no fixed memory; give --memory or --kv-cache-size")
    if hardware.memory and (spec.weight_bytes + asked > hardware.memory if asked else pool <= 0):
        raise OptionError(
            f"{hardware.name} has {format_size(hardware.memory)}, which leaves no room for "
            f"{format_size(asked) if asked else 'a cache'} beside {format_size(spec.weight_bytes)} "
            "of weights; see --quantization, --kv-cache-size and --tensor-parallel-size"
        )
    return Machine(
        name=f"{spec.name} on {hardware.name}",
        basis="simulated, from an estimated profile",
        make_cost=lambda: Formula(seconds),
        footprint=spec.footprint,
        task=spec.task,
        weight_bytes=spec.weight_bytes,
        max_context=spec.max_context,
        pool_bytes=max(0, pool),
        speed_spread=ESTIMATE_SPREAD,
        is_gpu=hardware.platform != "cpu",
        hardware=hardware,
        doubts=spec.doubts,
        obstacles=spec.obstacles,
    )


def is_device(name: str) -> bool:
    return name.lower() in DEVICE_NAMES


def is_profile(name: str) -> bool:
    """Rather than a model's name, or its config."""
    path = Path(name)
    if not path.is_file() or is_gguf_file(path):
        return False
    return read_json_object(path, OptionError).get("format") == "headway-profile"


def find_machine(
    name: str, model: str | None, options: Options, device: DeviceOptions | None = None
) -> Machine:
    """`name` is a profile's file, a device or `unit`."""
    device = device or DeviceOptions()
    if not is_device(name) and device != DeviceOptions():
        raise OptionError(f"--profile {name} is not a device, so flags cannot change its figures")
    if name != UNIT and not is_device(name):
        if not Path(name).exists():
            raise OptionError(
                f"--profile {name} is not a file, nor one of {UNIT}, {', '.join(DEVICE_NAMES)}"
            )
        return from_profile(read_profile(Path(name)), options)
    if options.draft_model:
        raise OptionError("--draft-model needs a profile from `headway calibrate` with that flag")
    holding = Holding(quantization=options.quantization, kv_dtype=options.kv_cache_dtype)
    if name == UNIT:
        spec = read_spec(model, holding, options.revision) if model else None
        return Machine(
            name="steps of 1 ms",
            make_cost=lambda: Formula(lambda work: 0.001),
            footprint=spec.footprint if spec else Footprint.of(1),
            task=spec.task if spec else "generate",
        )
    if not model:
        raise OptionError(f"--profile {name} is a device, so --model must say what runs on it")
    if name == CUSTOM and not (device.bandwidth and device.tflops):
        raise OptionError("a device that flags describe needs --bandwidth and --tflops")
    hardware = find_hardware(name.lower(), device)
    spec = read_spec(model, replace(holding, hardware=hardware), options.revision)
    return _from_hardware(hardware, spec, options)
