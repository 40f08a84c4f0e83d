"""Llama 2, Llama 3 and SmolLM."""

from headway.core.errors import ModelError
from headway.models import ops
from headway.models.config import Config
from headway.models.ops import Buffer, Matrix, Role, Tensor
from headway.models.program import Program
from headway.models.rotary import read_rotary
from headway.models.state import KvState


def _matrix(role: Role, inputs: int, outputs: dict[str, int], bias: bool = False) -> Matrix:
    parts = tuple(Tensor(f"{name}.weight", (rows, inputs)) for name, rows in outputs.items())
    biases = tuple(Tensor(f"{name}.bias", (rows,)) for name, rows in outputs.items() if bias)
    return Matrix(role, parts, biases)


def llama(config: Config) -> Program:
    width, inner = config.count("hidden_size"), config.count("intermediate_size")
    layers, vocab = config.count("num_hidden_layers", most=1024), config.count("vocab_size")
    heads = config.count("num_attention_heads", most=1024)
    kv_heads = config.count("num_key_value_heads", heads)
    head_dim = config.count("head_dim", width // heads, most=1024)
    if heads % kv_heads:
        raise ModelError("config.json: num_key_value_heads must divide num_attention_heads")
    if (activation := config.text("hidden_act", "silu")) != "silu":
        raise ModelError(f"the activation {activation!r} is not supported")
    attention_bias, mlp_bias = config.flag("attention_bias"), config.flag("mlp_bias")
    rotary, epsilon = read_rotary(config, head_dim), config.number("rms_norm_eps", 1e-6)

    q_width, kv_width = heads * head_dim, kv_heads * head_dim
    stream, normed = Buffer("stream", width), Buffer("normed", width)
    qkv, attended = Buffer("qkv", q_width + 2 * kv_width), Buffer("attended", q_width)
    gated = Buffer("gated", inner)

    def norm(name: str) -> ops.RmsNorm:
        return ops.RmsNorm(stream, normed, Tensor(f"{name}.weight", (width,)), epsilon)

    table = _matrix(Role.EMBEDDING, width, {"model.embed_tokens": vocab})
    tied = config.flag("tie_word_embeddings")
    head = table if tied else _matrix(Role.EMBEDDING, width, {"lm_head": vocab})
    program: list[ops.Op] = [ops.Embed(table, stream)]
    for index in range(layers):
        layer = f"model.layers.{index}"
        attn, mlp = f"{layer}.self_attn", f"{layer}.mlp"
        inputs = {f"{attn}.q_proj": q_width, f"{attn}.k_proj": kv_width, f"{attn}.v_proj": kv_width}
        out = _matrix(Role.ATTENTION_OUT, q_width, {f"{attn}.o_proj": width}, attention_bias)
        gate_up = {f"{mlp}.gate_proj": inner, f"{mlp}.up_proj": inner}
        down = _matrix(Role.DOWN, inner, {f"{mlp}.down_proj": width}, mlp_bias)
        program += [
            norm(f"{layer}.input_layernorm"),
            ops.Linear(normed, qkv, _matrix(Role.QKV, width, inputs, attention_bias)),
            ops.Attention(qkv, attended, index, heads, head_dim**-0.5, rotary),
        ]
        if index == layers - 1:
            program.append(ops.SelectRows((stream, attended)))
        program += [
            ops.Linear(attended, stream, out, accumulate=True),
            norm(f"{layer}.post_attention_layernorm"),
            ops.GatedLinear(normed, gated, _matrix(Role.GATE_UP, width, gate_up, mlp_bias)),
            ops.Linear(gated, stream, down, accumulate=True),
        ]
    program += [norm("model.norm"), ops.Sample(normed, head)]
    context = config.count("max_position_embeddings", 2048, most=2**28)
    return Program(tuple(program), KvState(layers, kv_heads, head_dim), vocab, context)
