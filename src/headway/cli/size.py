"""`headway size`."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import typer

from headway.cli.flags import flags_for
from headway.cli.models import ConfigFile, wanted_models
from headway.cli.output import Output, check_writable
from headway.config.options import Options
from headway.core.errors import OptionError
from headway.core.options import check_options, flag_of, option
from headway.core.sizes import parse_size
from headway.loader.together import Wanted
from headway.models.families import is_encoder
from headway.models.state import KvDtype
from headway.sizing.bounds import Resident, Sizing
from headway.sizing.describe import Holding, read_spec
from headway.sizing.hardware import (
    CUSTOM,
    PRESETS,
    THIS_MACHINE,
    DeviceOptions,
    Hardware,
    find_hardware,
)
from headway.sizing.together import claim_of, size_together
from headway.web.sheet import Sheet
from headway.web.size_sheet import size_sheet
from headway.web.together_sheet import together_sheet
from headway.weights.precision import Quantization
from headway.weights.source import find_config


@dataclass(frozen=True)
class SizeOptions:
    context: int | None = option(None, "Load", "A prompt and its reply. Default: the model's.", 1)
    users: int = option(1, "Load", "Requests at once, over all replicas.", 1)
    replicas: int = option(1, "Load", "Copies of the model, each with its own weights.", 1, 4096)
    devices: int | None = option(
        None, "Load", "Default: one a replica. With more, each replica is split over them.", 1, 4096
    )

    hardware: str | None = option(
        None, "Device", f"{', '.join(PRESETS)}, or {THIS_MACHINE}: the default without --memory."
    )
    reserve: float = option(0.1, "Device", "The share kept for activations and the rest.", 0.0, 1)

    revision: str | None = option(None, "Model", "Branch, tag or commit on the hub.")
    quantization: Quantization = option("none", "Model", "As `headway serve` would hold it.")
    kv_cache_dtype: KvDtype = option("auto", "Model", "auto is 16 bits.")
    block_size: int = option(16, "Model", "Tokens in a page.", 1, 2**16)
    weights: str | None = option(None, "Model", "Their size, in place of the checkpoint's.")
    kv_per_token: str | None = option(None, "Model", "A token's cache, in place of the config's.")
    state_size: str | None = option(None, "Model", "A request's recurrent state, likewise.")

    def __post_init__(self) -> None:
        check_options(self)


def _size(text: str | None) -> int | None:
    return None if text is None else parse_size(text)


def _split(options: SizeOptions, device: DeviceOptions) -> tuple[DeviceOptions, int]:
    """Also the number of devices, counting the cards of a split model as one."""
    cards = device.tensor_parallel_size
    devices = options.devices or cards * options.replicas
    if cards == 1 and devices > options.replicas:
        cards = -(-devices // options.replicas)
    if cards > 1 and devices != cards * options.replicas:
        raise OptionError(
            f"--devices is {devices}, but {options.replicas} replicas that are each split over "
            f"{cards} cards take {cards * options.replicas}"
        )
    return replace(device, tensor_parallel_size=cards), devices // cards


def _neighbour(text: str, holding: Holding) -> Resident:
    name, *numbers = text.rsplit(",", 2)
    if len(numbers) != 2 or not all(
        each.strip().isdecimal() and len(each) < 12 for each in numbers
    ):
        raise OptionError(f"--beside takes MODEL,USERS,CONTEXT, not {text!r}")
    return Resident(read_spec(name, holding), int(numbers[0]), int(numbers[1]))


def _size_together(
    wanted: list[Wanted],
    flags: Options,
    options: SizeOptions,
    hardware: Hardware,
    beside: list[str] | None,
) -> Sheet:
    for_one = ("users", "replicas", "devices", "weights", "kv_per_token", "state_size")
    given = [flag_of(n) for n in for_one if getattr(options, n) != getattr(SizeOptions, n)]
    if given or beside:
        raise OptionError(f"{[*given, '--beside'][0]} is for one model that generates text")
    if hardware.platform != "cpu":
        raise OptionError("on a GPU, size one model and name the others with --beside")
    if not hardware.memory:
        raise OptionError(f"give --memory, above zero, for {hardware.name}")
    claims = []
    for each in wanted:
        config = find_config(each.source, each.options(flags, is_encoder=False).revision)
        claims.append(claim_of(each.name, each.source, each.options(flags, is_encoder(config))))
    memory = round(hardware.memory * (1 - options.reserve))
    return together_sheet(size_together(claims, memory), hardware.name)


@flags_for("output")
@flags_for("device")
@flags_for("options")
def size(
    models: Annotated[
        list[str] | None,
        typer.Argument(metavar="MODEL...", help="Any name that `serve` takes, or a config.json."),
    ] = None,
    *,
    config: ConfigFile = None,
    options: SizeOptions,
    device: DeviceOptions,
    output: Output,
    beside: Annotated[
        list[str] | None,
        typer.Option(metavar="MODEL,USERS,CONTEXT", help="Another model on each device."),
    ] = None,
) -> None:
    """Bound how many users fit in memory, and how fast they can decode."""
    flags = Options(
        revision=options.revision,
        quantization=options.quantization,
        kv_cache_dtype=options.kv_cache_dtype,
        block_size=options.block_size,
        max_model_len=options.context and max(2, options.context),
    )
    wanted = wanted_models(models, config, flags)
    check_writable(output.html, config, *(each.source for each in wanted))
    device, devices = _split(options, device)
    hardware = find_hardware(
        options.hardware or (CUSTOM if device.memory else THIS_MACHINE), device
    )
    if config or len(wanted) > 1:
        output.show(_size_together(wanted, flags, options, hardware, beside))
        return
    model = wanted[0].source
    holding = Holding(
        hardware=hardware, quantization=options.quantization, kv_dtype=options.kv_cache_dtype
    )
    given = replace(
        holding,
        weights=_size(options.weights),
        kv_per_token=_size(options.kv_per_token),
        state_size=_size(options.state_size),
    )
    spec = read_spec(model, given, options.revision)
    if spec.task != "generate" and not spec.obstacles:
        output.show(_size_together(wanted, flags, options, hardware, beside))
        return
    context = options.context or spec.max_context
    if not context:
        raise OptionError("config.json gives no context length; set --context")
    if not hardware.memory:
        raise OptionError(f"give --memory, above zero, for {hardware.name}")
    sizing = Sizing(
        wanted=Resident(spec, options.users, context),
        hardware=hardware,
        memory=hardware.memory,
        reserve_fraction=options.reserve,
        block_size=options.block_size,
        replicas=options.replicas,
        devices=devices,
        others=tuple(_neighbour(text, holding) for text in beside or ()),
        quantised=options.quantization != "none",
    )
    sheet = size_sheet(sizing)
    if spec.max_context and context > spec.max_context:
        sheet.notes.append(f"The model's own context is only {spec.max_context:,} tokens.")
    counts = spec.parameters
    is_wide = counts and spec.weight_bytes > 1.9 * counts.total
    if is_wide and re.search(r"fp[48]|int[48]|awq|gptq", Path(model).name, re.IGNORECASE):
        sheet.notes.append(
            "The name suggests quantised weights, but the config describes none. Give the model's "
            "name on the hub, its folder, or --weights."
        )
    output.show(sheet)
