"""`headway check`."""

import platform
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from headway.check.shortened import Shortened
from headway.cli.flags import ModelArgument, flags_for
from headway.cli.output import Output, check_writable
from headway.config.options import Options
from headway.core.errors import ModelError
from headway.loader.backend import Backend
from headway.loader.check import compare_kernels, device_of
from headway.loader.choose import choose_backend
from headway.models.families import build_program
from headway.web.sheet import Sheet
from headway.weights.source import find_model, open_checkpoint

_OPTIONS_SHOWN = ("device", "quantization", "kv_cache_dtype", "block_size", "enforce_eager")
_NOT_FLAGS = (
    *("Admission", "Images", "Records", "chat_template", "kv_cache_size", "max_num_batched_tokens"),
    *("itl_budget_ms", "policy", "draft_model", "batching", "kv_layout", "enable_prefix_caching"),
)


@flags_for("output")
@flags_for("options", *_NOT_FLAGS)
def check(
    model: ModelArgument,
    *,
    options: Options,
    output: Output,
    speed: Annotated[
        bool, typer.Option(help="Also load the whole model, and measure its speed.")
    ] = True,
) -> None:
    """Compare this machine's kernels with the reference, and measure its speed."""
    from headway.loadtest.speed import measure_cpu, measure_gpu
    from headway.web.check_sheet import kernels_sheet, speed_sheet

    check_writable(output.html)
    backend = choose_backend(options)
    options = replace(options, device=device_of(backend))
    checkpoint = open_checkpoint(find_model(model, options.revision))
    program = build_program(checkpoint.config, options.max_model_len)
    if program.is_encoder:
        raise ModelError(f"{model} is an encoder, and `check` needs a model that generates text")
    checkpoint.check(program.tensors)
    shortened = Shortened(program, checkpoint)
    findings = compare_kernels(options, shortened)
    sheet = kernels_sheet(_public_name(model), _setup(options, backend, shortened), findings)

    def measure() -> Sheet:
        if options.device == "cpu":
            rounds = list(measure_cpu(options, program, checkpoint))
        else:
            rounds = list(measure_gpu(options, program, checkpoint, backend.machine))
        speeds = [each for _, some in rounds for each in some]
        return speed_sheet([limits for limits, _ in rounds], speeds)

    # The speed of wrong numbers is of no use.
    if speed and sheet.data["passed"]:
        output.show_in_two_parts(sheet, measure)
    else:
        output.show(sheet)
    if not sheet.data["passed"]:
        raise typer.Exit(1)


def _public_name(model: str) -> str:
    """A report may be published, so it names no folder above the model's."""
    path = Path(model)
    is_on_hub = len(path.parts) == 2 and not path.parent.exists() and model[0] != "~"
    return model if is_on_hub else path.absolute().name


def _setup(options: Options, backend: Backend, model: Shortened) -> dict[str, str]:
    parts = (part for matrix in model.program.matrices for part in matrix.parts)
    setup = {
        "Headway": version("headway"),
        "Python": platform.python_version(),
        "NumPy": version("numpy"),
        "system": f"{platform.system()} {platform.release()} {platform.machine()}",
        "machine": backend.machine,
        "kernels": backend.kernels,
    }
    if options.device == "cuda":
        from headway.check import gpu

        setup |= gpu.versions()
    return setup | {
        "family": model.config.text("model_type"),
        "stored as": ", ".join(sorted({model.tensor(part).encoding.name for part in parts})),
        **{name: str(getattr(options, name)) for name in _OPTIONS_SHOWN},
    }
