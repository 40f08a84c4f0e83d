"""Which programs and options the GPU back end runs."""

from headway.backends.refusal import Implemented, refusal, require_implemented
from headway.core.errors import OptionError
from headway.models import ops
from headway.models.program import Program
from headway.weights.precision import Quantization

_IMPLEMENTED: Implemented = {
    ops.View: "buffer start heads head_dim stride",
    ops.Rotary: "frequencies scale",
    ops.Embed: "table target scale accumulate",
    ops.AppendHidden: "source target",
    ops.RmsNorm: "source target gain epsilon accumulate",
    ops.Linear: "source target matrix accumulate",
    ops.HeadNorm: "view gain epsilon",
    ops.Rotate: "view rotary",
    ops.Activate: "view activation",
    ops.Gate: "values gates target activation",
    ops.ScaleRows: "buffer factors",
    ops.Scale: "buffer factor",
    ops.ScaleByPosition: "view strength period",
    ops.Attention: "queries keys values target scale window sinks",
    ops.SharedAttention: "queries target scale shared",
    ops.Convolution: "source target weights bias",
    ops.DeltaRule: "queries keys values betas time_steps target log_decay step_bias",
    ops.Route: "scores choices weights normalise sigmoid bias scale expert_scales",
    ops.Experts: "source choices weights target gate_ups downs activation accumulate",
    ops.SelectRows: "buffers",
    ops.Sample: "source head soft_cap",
}
_ACTIVATIONS = ("identity", "sigmoid", "silu", "gelu", "clamped_swiglu")


def require_quantization(quantization: Quantization) -> None:
    if quantization == "int4":
        raise OptionError(
            "--quantization int4: it is not supported with --device cuda; use a file that is "
            "already in 4 bits, such as Q4_K_M or AWQ"
        )


def require_supported(program: Program) -> None:
    require_implemented("cuda", program, _IMPLEMENTED, _ACTIVATIONS)
    for op in program.ops:
        if isinstance(op, ops.Experts) and not op.is_gated:
            raise refusal("cuda", op, "experts without gates are not implemented")
        if isinstance(op, ops.Attention) and op.values.head_dim != op.keys.head_dim:
            raise refusal("cuda", op, "keys and values must have heads of one size")
