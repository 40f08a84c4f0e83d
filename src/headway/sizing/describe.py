"""Works out a model's sizes on a device, from the best source that there is."""

import re
from dataclasses import dataclass, replace

from headway.backends.cpu import host
from headway.backends.cpu.packing import Packing
from headway.backends.cuda.formats import Formats
from headway.backends.cuda.support import require_quantization, require_supported
from headway.core.errors import HeadwayError, ModelError
from headway.models.anatomy import Anatomy
from headway.models.config import Config
from headway.models.estimate import routed_share, stored_bytes
from headway.models.families import family_of, is_encoder
from headway.models.parameters import Parameters, Use, Weight
from headway.models.pooling import pooling_of
from headway.models.rotary import read_context_length
from headway.models.state import KvDtype
from headway.sizing.hardware import Hardware
from headway.sizing.model_spec import ModelSpec
from headway.sizing.quantised import Scheme
from headway.weights.checkpoint import Checkpoint
from headway.weights.headers import Listing, TensorHeader
from headway.weights.precision import (
    BITS,
    INT4_MEAN_BITS,
    Quantization,
)
from headway.weights.quantised.config import read_scheme
from headway.weights.safetensors import is_text_model
from headway.weights.source import describe_model, list_tensors

_ANY_CPU = Hardware("a CPU")


@dataclass(frozen=True, kw_only=True)
class Holding:
    """How a model is to be held, and any sizes that the user gave in place of its own."""

    hardware: Hardware = _ANY_CPU
    quantization: Quantization = "none"
    kv_dtype: KvDtype = "auto"
    weights: int | None = None
    kv_per_token: int | None = None
    state_size: int | None = None


def read_spec(model: str, holding: Holding = Holding(), revision: str | None = None) -> ModelSpec:
    config, checkpoint = describe_model(model, revision)
    is_gguf = checkpoint is not None and not checkpoint.path.is_dir()
    listing = None if is_gguf or holding.weights == 0 else list_tensors(model, revision)
    return spec_of(model, config, holding, checkpoint, listing)


def spec_of(
    model: str,
    config: Config,
    holding: Holding,
    checkpoint: Checkpoint | None = None,
    listing: Listing | None = None,
) -> ModelSpec:
    anatomy, cards = Anatomy(config), holding.hardware.cards
    footprint = anatomy.footprint(holding.kv_dtype, holding.kv_per_token, holding.state_size, cards)
    obstacles = _obstacles(config, anatomy, holding)
    is_quantised = bool(config.section("quantization_config").fields)
    on_gpu = holding.hardware.platform == "cuda" and not obstacles
    size, source = holding.weights, "--weights"
    if size is None and checkpoint and anatomy.program and (is_quantised or not listing):
        size = _held_bytes(anatomy, checkpoint, holding.quantization, on_gpu)
        source = "the checkpoint's tensors, as Headway holds them"
    elif size is None and listing and holding.quantization == "none":
        size, source = _text_bytes(listing, config, anatomy), "the checkpoint's headers"
    spec = ModelSpec(
        name=model,
        footprint=footprint,
        max_context=read_context_length(config),
        weight_bytes=size or 0,
        weights_from="the config" if size is None else source,
        task=pooling_of(config).task if is_encoder(config) else "generate",
        layers=config.count("num_hidden_layers", 0, least=0),
        width=config.count("hidden_size", 0, least=0),
        doubts=(anatomy.doubt,) if anatomy.doubt else (),
        obstacles=obstacles,
    )
    try:
        return _with_weights(spec, config, _parameters(config, anatomy, listing), holding, size)
    except ModelError as error:
        if size is None:
            raise ModelError(f"{error}; give the size of the weights with --weights") from error
        return spec


def _obstacles(config: Config, anatomy: Anatomy, holding: Holding) -> tuple[str, ...]:
    hardware, found = holding.hardware, [anatomy.refusal]
    if hardware.platform == "other":
        found.append("there is no back end for this GPU")
    if hardware.cards > 1:
        found.append("a model cannot be split over cards")
    try:
        read_scheme(config)
        if hardware.platform == "cuda" and anatomy.program:
            require_supported(anatomy.program)
            require_quantization(holding.quantization)
    except HeadwayError as error:
        found.append(str(error))
    return tuple(filter(None, found))


def _held_bytes(
    anatomy: Anatomy, checkpoint: Checkpoint, quantization: Quantization, on_gpu: bool
) -> int:
    """What a server holds of a GGUF file or a quantised folder, which is not always its size."""
    program = anatomy.program
    assert program
    checkpoint.check(program.tensors)
    if on_gpu:
        return Formats(program, checkpoint, quantization).weight_bytes
    return Packing(program, checkpoint, quantization, host.instruction_set()).weight_bytes


def _text_bytes(listing: Listing, config: Config, anatomy: Anatomy) -> int:
    def is_held(name: str) -> bool:
        is_ignored = not anatomy.refusal and family_of(config).ignores(name, config)
        return is_text_model(name) and not is_ignored

    return listing.file_bytes - sum(t.bytes for t in listing.tensors if not is_held(t.name))


def _parameters(config: Config, anatomy: Anatomy, listing: Listing | None) -> Parameters:
    """A program has the real shapes. Without one, headers have them, unless they are packed."""
    if anatomy.program or not listing or any(tensor.is_packed for tensor in listing.tensors):
        return anatomy.parameters()
    tensors = [each for each in listing.tensors if is_text_model(each.name)]
    has_head = any("lm_head" in each.name for each in tensors)
    weights = tuple(
        Weight(t.name.removesuffix(".weight"), t.size, _use(t, has_head)) for t in tensors
    )
    try:
        return replace(anatomy.parameters(), weights=weights)
    except ModelError:
        return Parameters(weights, routed_share(config) or 1)


def _use(tensor: TensorHeader, has_head: bool) -> Use:
    if "lm_head" in tensor.name:
        return Use.HEAD
    if re.search(r"embed|\bwte\b", tensor.name):
        return Use.TABLE if has_head else Use.HEAD
    return Use.EXPERTS if ".experts." in tensor.name else Use.DENSE


def _with_weights(
    spec: ModelSpec, config: Config, counts: Parameters, holding: Holding, size: int | None
) -> ModelSpec:
    """Shares `size` among the weights' uses, or if there is none, counts it from the config."""
    by_use, doubts = dict.fromkeys(Use, 0.0), spec.doubts
    if holding.quantization == "none":
        scheme = Scheme(config, 8.0 * stored_bytes(config))
        for weight in counts.weights:
            by_use[weight.use] += weight.size * scheme.bits(weight) / 8
        if size is None and (doubt := scheme.doubt()):
            doubts += (doubt,)
    else:
        bits = INT4_MEAN_BITS if holding.quantization == "int4" else BITS[holding.quantization]
        by_use = {use: count * bits / 8 for use, count in counts.by_use.items()}
    counted = max(1, sum(by_use.values()))
    size = round(counted) if size is None else size
    return replace(
        spec,
        weight_bytes=size,
        parameters=counts,
        expert_bytes=by_use[Use.EXPERTS] * size / counted,
        unread_bytes=by_use[Use.TABLE] * size / counted if holding.weights is None else 0,
        doubts=doubts,
    )
