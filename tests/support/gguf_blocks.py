"""Random blocks of any GGUF type, since the gguf package decodes more types than it encodes."""

import itertools

import gguf
import numpy as np

from tests.support.gguf_files import PIECES, Blocks, write_file

# Where a block keeps its fp16 scales. Every other byte may be anything.
_SCALES = {
    "Q4_0": [0],
    "Q4_1": [0, 2],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q8_0": [0],
    "Q2_K": [80, 82],
    "Q3_K": [108],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
    "IQ4_NL": [0],
    "IQ4_XS": [0],
    "MXFP4": [],
    "IQ3_S": [0],
}
KEPT_TYPES = [kind for kind in _SCALES if kind != "IQ3_S"]


def random_blocks(kind, outputs, inputs, seed=0):
    """The weights' variance is about 1 / inputs."""
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    rng = np.random.default_rng([seed, outputs, inputs])
    blocks = rng.integers(0, 256, (outputs, inputs // values, size), np.uint8)
    result = Blocks(kind, blocks.reshape(outputs, -1))
    count = blocks.shape[:2]
    if kind == "MXFP4":
        blocks[..., 0] = rng.integers(119, 122, count)
        return result
    # Each sign is as likely, so that the weights have no mean.
    signs = rng.choice([-1, 1], count)
    scales = {at: signs * rng.uniform(0.5, 1.5, count) for at in _SCALES[kind]}

    def store(factor):
        for at, scale in scales.items():
            blocks[..., at : at + 2] = (factor * scale).astype(np.float16)[..., None].view(np.uint8)

    store(1)
    store(inputs**-0.5 / result.decode().std())
    return result


def write_mixed_gguf(folder, kinds=(*KEPT_TYPES, "F16"), name="model.gguf", inner=512, **options):
    """A Llama whose tensors take each type in turn, so that every fused product has a mixture."""
    width, kv_width, layers = 256, 64, 2
    keys = {
        "block_count": layers,
        "context_length": 1024,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": 8,
        "attention.head_count_kv": 2,
        "attention.layer_norm_rms_epsilon": 1e-5,
    }
    pieces = [*PIECES, *(f"piece{i}" for i in range(40))]
    shapes = {"token_embd": (len(pieces), width), "output": (len(pieces), width)}
    rng, tensors = np.random.default_rng(0), {}
    norms = ["output_norm"]
    for layer in range(layers):
        norms += f"blk.{layer}.attn_norm", f"blk.{layer}.ffn_norm"
        shapes |= {
            f"blk.{layer}.attn_q": (width, width),
            f"blk.{layer}.attn_k": (kv_width, width),
            f"blk.{layer}.attn_v": (kv_width, width),
            f"blk.{layer}.attn_output": (width, width),
            f"blk.{layer}.ffn_gate": (inner, width),
            f"blk.{layer}.ffn_up": (inner, width),
            f"blk.{layer}.ffn_down": (width, inner),
        }
    for seed, ((stem, shape), kind) in enumerate(zip(shapes.items(), itertools.cycle(kinds))):
        if kind == "F16":
            tensors[f"{stem}.weight"] = rng.normal(0, shape[1] ** -0.5, shape).astype(np.float32)
        else:
            tensors[f"{stem}.weight"] = random_blocks(kind, *shape, seed)
        if stem.startswith("blk"):
            tensors[f"{stem}.bias"] = rng.normal(0, 0.1, shape[0]).astype(np.float32)
    tensors |= {f"{stem}.weight": rng.normal(1, 0.2, width).astype(np.float32) for stem in norms}
    keys |= {
        "tokenizer.ggml.tokens": pieces,
        "tokenizer.ggml.scores": [-float(i) for i in range(len(pieces))],
        "tokenizer.ggml.token_type": [3, 3] + [1] * 6 + [6] * 256 + [1] * 40,
    }
    return write_file(folder / name, "llama", keys, tensors, **options)
