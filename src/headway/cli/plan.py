"""`headway plan`."""

import logging
import math
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from headway.cli.bench import measure_with_progress
from headway.cli.calibrate import DEFAULT_SECONDS, calibrate_with_progress
from headway.cli.flags import flags_for
from headway.cli.output import Output, check_writable, write_text
from headway.config.options import Options
from headway.core.errors import HeadwayError, ModelError, OptionError
from headway.core.options import check_options, option
from headway.loader.load import progress_bar
from headway.models.families import is_encoder
from headway.sizing.hardware import CUSTOM, DeviceOptions
from headway.web.sheet import Sheet
from headway.weights.source import find_config
from headway.workloads.options import WorkloadOptions

if TYPE_CHECKING:
    from headway.planner.plan import Plan
    from headway.planner.sharing import Beside, Share
    from headway.planner.traffic import Traffic
    from headway.simulator.machine import Machine

logger = logging.getLogger(__name__)

_VERIFYING_REQUESTS = 200


@dataclass(frozen=True)
class PlanOptions:
    profile: list[str] | None = option(
        None,
        "Plan",
        "A file from `calibrate`, or a device such as h100. Repeat it to compare several. "
        "Default: calibrate now.",
    )
    quantization: list[str] | None = option(
        None, "Plan", "none, int8 or int4, as `serve` takes it. Repeat it to compare several."
    )
    price: list[float] | None = option(None, "Plan", "Of a device for an hour; one a --profile.")
    acceptance_rate: float | None = option(
        None, "Plan", "The share of guesses kept. Default: as measured.", 0.0, 1
    )
    beside: list[str] | None = option(
        None,
        "Plan",
        "MODEL,RATE,PROMPT[,REPLY]: another model or its profile, with its load on each replica.",
    )
    verify: bool = option(False, "Plan", "Start the planned server and measure it.")
    fleet_file: Path | None = option(None, "Plan", "Write the file that `headway fleet` runs.")
    table: Path | None = option(
        None, "From measurements", "Columns batch_size and latency_ms, in place of a model."
    )
    capacity: int | None = option(None, "From measurements", "Requests that memory holds.", 0)

    def __post_init__(self) -> None:
        check_options(self)
        if self.price and len(self.price) != max(1, len(self.profile or ())):
            raise OptionError("give one --price for each --profile, in the same order")
        if self.beside and (self.verify or self.fleet_file or self.table):
            raise OptionError("--beside goes with none of --verify, --fleet-file and --table")
        if not all(0 <= price < 1e12 for price in self.price or ()):
            raise OptionError("--price must be a number that is not negative")


class _Choice(NamedTuple):
    profile: str | None
    """None stands for this machine, calibrated now."""
    options: Options
    device: DeviceOptions
    price: float | None


@flags_for("output")
@flags_for("hardware")
@flags_for("load")
@flags_for("planning")
@flags_for("options", "Records", "quantization")
def plan(
    model: Annotated[str | None, typer.Argument(metavar="MODEL")] = None,
    *,
    planning: PlanOptions,
    load: WorkloadOptions,
    options: Options,
    hardware: DeviceOptions,
    output: Output,
) -> None:
    """Find the load that meets your latency budgets, and the flags to serve it with.

    With --rate or --users, it also finds the fewest replicas.
    """
    inputs = [load.workload, planning.table, model, *(planning.profile or ())]
    check_writable(output.html, *inputs)
    check_writable(planning.fleet_file, output.html, *inputs)
    if model and _is_encoder(model, options):
        output.show(_plan_encoder(model, _choices(planning, options, hardware), planning, load))
        return
    if options.itl_budget_ms is None:
        raise OptionError("give --itl-budget-ms: the longest gap between tokens that you accept")
    acts = planning.verify or planning.fleet_file
    if model and not planning.table and planning.capacity is None:
        choices = _choices(planning, options, hardware)
        if len(choices) == 1:
            _plan_one(model, choices[0], planning, load, output)
        elif acts:
            raise OptionError("--verify and --fleet-file need one --profile and one --quantization")
        else:
            output.show(_compare(model, choices, planning, load))
    elif planning.table and planning.capacity is not None and not (model or acts):
        output.show(_from_table(planning.table, planning.capacity, options.itl_budget_ms))
    else:
        raise OptionError("give either a MODEL, or both --table and --capacity")


def _from_table(table: Path, capacity: int, budget_ms: float) -> Sheet:
    from headway.planner.table import batch_from_table, read_latencies
    from headway.web.plan_sheet import table_sheet

    latencies = read_latencies(table)
    batch = batch_from_table(latencies, capacity, budget_ms)
    return table_sheet(str(table), batch, latencies, budget_ms)


def _choices(planning: PlanOptions, options: Options, device: DeviceOptions) -> list[_Choice]:
    from headway.simulator.machine import is_device

    default = None if device == DeviceOptions() else CUSTOM
    profiles: list[str | None] = [*planning.profile] if planning.profile else [default]
    precisions: list[Any] = list(dict.fromkeys(planning.quantization or ["none"]))
    choices = []
    for number, name in enumerate(profiles):
        own, wanted = device, precisions
        if len(profiles) > 1 and not is_device(str(name)):
            # Beside others, a calibrated profile stands for its own device and precision.
            own, wanted = DeviceOptions(), ["none"]
        elif CUSTOM in profiles and name != CUSTOM:
            own = DeviceOptions(tensor_parallel_size=device.tensor_parallel_size)
        price = planning.price[number] if planning.price else None
        choices += [_Choice(name, replace(options, quantization=q), own, price) for q in wanted]
    return choices


def _is_encoder(model: str, options: Options) -> bool:
    """With a profile, a model's config need not be at hand."""
    with suppress(ModelError):
        return is_encoder(find_config(model, options.revision))
    return False


def _machine(model: str, choice: _Choice) -> "Machine":
    from headway.simulator.machine import find_machine, from_profile

    options = choice.options
    if choice.profile is None:
        return from_profile(calibrate_with_progress(model, options, DEFAULT_SECONDS), options)
    return find_machine(choice.profile, model, options, choice.device)


def _plan_encoder(
    model: str, choices: list[_Choice], planning: PlanOptions, load: WorkloadOptions
) -> Sheet:
    from headway.planner.traffic import Traffic
    from headway.web.sharing_sheets import encoder_sheet

    if len(choices) > 1 or planning.verify or planning.fleet_file or planning.beside:
        raise OptionError(
            "an encoder is planned on one device, without --verify, --fleet-file or --beside"
        )
    prompts = [request.prompt for request in Traffic(load).large_sample.requests]
    machine = _machine(model, choices[0])
    most = machine.max_context or max(prompts)
    return encoder_sheet(machine, round(fmean(min(each, most) for each in prompts)), load.rate)


def _shares(others: list["Beside"], choice: _Choice) -> list["Share"]:
    """Each is timed as the planned model is, unless it has a profile."""
    from headway.planner.sharing import share_of
    from headway.simulator.machine import is_device, is_profile

    shares = []
    for beside in others:
        own = choice._replace(options=replace(choice.options, revision=None, draft_model=None))
        if is_profile(beside.name):
            own = _Choice(beside.name, Options(), DeviceOptions(), None)
        elif choice.profile and not is_device(choice.profile):
            raise OptionError(f"--beside needs a profile of {beside.name} from the same machine")
        shares.append(share_of(beside, _machine(beside.name, own), choice.options))
    return shares


def _make_plan(
    model: str, choice: _Choice, planning: PlanOptions, load: WorkloadOptions, traffic: "Traffic"
) -> tuple["Machine", "Plan", list["Share"]]:
    from headway.planner.plan import Planner
    from headway.planner.sharing import Beside, what_is_left
    from headway.planner.traffic import Load

    options = choice.options
    shares = _shares(list(map(Beside.parse, planning.beside or ())), choice)
    machine = what_is_left(_machine(model, choice), shares)
    workload = traffic.trace or traffic.sample(1)
    machine = machine.guessing_at(planning.acceptance_rate, workload, options)
    if machine.profile and machine.profile.model != model:
        logger.warning("The profile was calibrated on %s, not %s.", machine.profile.model, model)
    loads = [each for each in (Load(load.rate), Load(users=load.user_count)) if any(each)]
    with progress_bar() as bar:
        task = bar.add_task("Simulating", total=None)

        def show(stage: str) -> None:
            bar.update(task, description=f"{stage}, for {choice.profile or 'this machine'}")

        planner = Planner(machine, traffic, on_progress=show)
        plans = [planner.plan(options, each) for each in loads] or [planner.plan(options)]
    # Of a rate and users together, the more demanding counts.
    hardest = max(plans, key=lambda p: p.deployment.replicas if p.deployment else math.inf)
    return machine, hardest, shares


def _plan_one(
    model: str, choice: _Choice, planning: PlanOptions, load: WorkloadOptions, output: Output
) -> None:
    from headway.planner.traffic import Traffic
    from headway.web.plan_sheet import plan_sheet

    traffic = Traffic(load)
    machine, made, shares = _make_plan(model, choice, planning, load, traffic)
    sheet = plan_sheet(model, machine, made, choice.price, shares)
    if planning.fleet_file:
        sheet.notes.append(_write_fleet(planning.fleet_file, model, machine, made))
    if planning.verify and made.rate.middle and not machine.obstacles:
        output.show_in_two_parts(sheet, lambda: _verify(model, made, traffic))
        return
    if planning.verify:
        sheet.notes.append("No server meets the budgets, so there was nothing to verify.")
    output.show(sheet)


def _write_fleet(target: Path, model: str, machine: "Machine", made: "Plan") -> str:
    """Returns a note of what was done."""
    from headway.fleet.file import MAX_REPLICAS, fleet_text

    replicas = 1 if made.rate.middle and not made.wanted else 0
    if made.deployment:
        replicas = made.deployment.replicas
    if machine.obstacles or not 0 < replicas <= MAX_REPLICAS:
        return f"{target} was not written, since no fleet could carry out this plan."
    gpu_memory = machine.hardware.memory if machine.hardware and machine.is_gpu else None
    write_text(target, fleet_text(model, replicas, made.options, gpu_memory))
    if machine.is_gpu and not gpu_memory:
        return f"Add your card's size to {target} as resources.gpu_memory, for `headway fleet`."
    return f"To carry out this plan, run: headway fleet {target}"


def _verify(model: str, made: "Plan", traffic: "Traffic") -> Sheet:
    from headway.loadtest.launch import launch
    from headway.planner.traffic import Load
    from headway.web.plan_sheet import verification_sheet
    from headway.workloads.report import Targets

    rate, options = made.rate.low or made.rate.middle, made.options
    sample = traffic.sample(max(_VERIFYING_REQUESTS, 4 * made.batch.size), Load(rate))
    with launch(model, options) as endpoint:
        measured = measure_with_progress(endpoint, sample)
    targets = Targets(options.ttft_budget_ms, options.itl_budget_ms)
    return verification_sheet(rate, measured.report(targets))


def _compare(
    model: str, choices: list[_Choice], planning: PlanOptions, load: WorkloadOptions
) -> Sheet:
    from headway.planner.traffic import Traffic
    from headway.web.comparison_sheet import Compared, comparison_sheet
    from headway.web.plan_sheet import plan_sheet

    traffic, compared = Traffic(load), []
    for choice in choices:
        name = choice.profile or "this machine"
        try:
            machine, made, shares = _make_plan(model, choice, planning, load, traffic)
        except HeadwayError as error:
            data = {"error": str(error), "servable": False}
            compared.append(Compared(name, choice.options.quantization, data))
        else:
            data = plan_sheet(model, machine, made, choice.price, shares).data
            compared.append(Compared(name, made.options.quantization, data))
    if all("error" in each.data for each in compared):
        raise OptionError(compared[0].data["error"])
    return comparison_sheet(model, compared)
