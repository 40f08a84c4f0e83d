"""`headway simulate`."""

from typing import Annotated

import typer

from headway.cli.flags import flags_for
from headway.cli.output import Output, check_writable
from headway.config.options import Options
from headway.core.errors import OptionError
from headway.loader.load import progress_bar
from headway.routing.router import Routing
from headway.sizing.hardware import CUSTOM, DeviceOptions
from headway.workloads.options import WorkloadOptions, make_workload


@flags_for("output")
@flags_for("hardware")
@flags_for("options", "Images", "Records", "chat_template", "device")
@flags_for("load")
def simulate(
    *,
    profile: Annotated[
        str | None, typer.Option(help="A file from `calibrate`, a device such as h100, or unit.")
    ] = None,
    model: Annotated[str | None, typer.Option(help="For a device: a model or its config.")] = None,
    replicas: Annotated[
        int, typer.Option(min=1, max=1024, help="Servers that share the load.")
    ] = 1,
    routing: Annotated[Routing, typer.Option(help="As in a fleet file.")] = "prefix",
    acceptance_rate: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="The share of guesses kept. Default: as measured."),
    ] = None,
    load: WorkloadOptions,
    options: Options,
    hardware: DeviceOptions,
    output: Output,
) -> None:
    """Replay a workload through the real scheduler, on a virtual clock."""
    from headway.simulator import simulator
    from headway.simulator.machine import UNIT, find_machine
    from headway.web.run_sheets import simulation_sheet
    from headway.workloads.report import Targets

    check_writable(output.html, load.workload, profile, model)
    if profile is None and hardware == DeviceOptions():
        raise OptionError("give --profile, or describe a device with --bandwidth and --tflops")
    machine = find_machine(profile or CUSTOM, model, options, hardware)
    workload = make_workload(load)
    machine = machine.guessing_at(acceptance_rate, workload, options)
    config = machine.limits(options, workload)
    with progress_bar() as bar:
        task = bar.add_task("Simulating", total=len(workload.requests))
        result = simulator.simulate(
            workload, machine, config, replicas, lambda: bar.advance(task), routing
        )
    targets = Targets(options.ttft_budget_ms, options.itl_budget_ms)
    output.show(simulation_sheet(result, machine, targets, list_steps=profile == UNIT))
