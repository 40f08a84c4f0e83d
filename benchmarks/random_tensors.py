"""Writes large checkpoints quickly, from random codes or floats that no model ever holds."""

import json
import math
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.torch import save_file

from tests.support.gguf_blocks import random_blocks
from tests.support.gguf_files import PIECES, Blocks, write_file

Named = Iterator[tuple[str, torch.Tensor]]

_SHARD_BYTES = 2**30
_POOL = 2**22


@cache
def _pool(dtype: torch.dtype) -> torch.Tensor:
    if dtype == torch.uint8:
        return torch.randint(0, 256, (2 * _POOL,), dtype=dtype)
    return torch.randn(2 * _POOL).to(dtype)


def _random(dtype: torch.dtype, *shape: int) -> torch.Tensor:
    """Bytes or normal numbers. Drawing billions afresh would take minutes."""
    count, start = math.prod(shape), int(torch.randint(_POOL, ()))
    run = _pool(dtype)[start : start + min(count, _POOL - 7)]
    return run.repeat(-(-count // len(run)))[:count].view(shape)


def random_mxfp4(experts: int, outputs: int, inputs: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Codes and their scales, for weights of about the size that keeps a layer's variance."""
    groups = experts, outputs, inputs // 32
    exponent = 127 - round(math.log2(3 * inputs**0.5))
    return _random(torch.uint8, *groups, 16), exponent - _random(torch.uint8, *groups) % 2


def _awq(module: str, outputs: int, inputs: int, group_size: int) -> Named:
    groups = inputs // group_size
    yield f"{module}.qweight", _random(torch.uint8, inputs, outputs // 2).view(torch.int32)
    # Zero points of 7 and 8, so that the weights have no mean.
    zeros = torch.full((groups, outputs // 2), 0x87, dtype=torch.uint8)
    zeros[::2] = 0x78
    yield f"{module}.qzeros", zeros.view(torch.int32)
    yield f"{module}.scales", torch.full((groups, outputs), 0.1 / inputs**0.5, dtype=torch.float16)


def _tensors(model: torch.nn.Module, scheme: dict) -> Named:
    is_awq, group_size = scheme.get("quant_method") == "awq", scheme.get("group_size")
    is_tied = model.config.tie_word_embeddings
    for name, weight in model.state_dict().items():
        stem, _, last = name.rpartition(".")
        if name == "lm_head.weight" and is_tied:
            continue
        if scheme and weight.ndim == 3 and last.endswith("_proj") and not is_awq:
            names = f"{name}_blocks", f"{name}_scales"
            yield from zip(names, random_mxfp4(*weight.mT.shape), strict=True)
        elif is_awq and weight.ndim == 3 and last.endswith("_proj"):
            (experts, outputs, inputs), parts = weight.shape, last.split("_")[:-1]
            for expert in range(experts):
                for part in parts:
                    module = f"{stem}.{expert}.{part}_proj"
                    yield from _awq(module, outputs // len(parts), inputs, group_size)
        elif is_awq and re.search(r"_proj(_qkv|_z)?\.weight", name):
            yield from _awq(stem, *weight.shape, group_size)
        elif weight.ndim > 1 and last == "weight":
            yield name, _random(torch.bfloat16, *weight.shape).mul_(0.02)
        else:
            is_gain = "norm" in name or "scal" in last
            yield name, _random(torch.bfloat16, *weight.shape) * 0.02 + is_gain


def write_safetensors(config: transformers.PreTrainedConfig, folder: Path) -> None:
    """In MXFP4 or AWQ as the config says, and otherwise in bf16."""
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    files: dict[str, str] = {}
    shard: dict[str, torch.Tensor] = {}

    def save() -> None:
        file = f"model-{len(files)}.safetensors"
        save_file(shard, folder / file, {"format": "pt"})
        files.update(dict.fromkeys(shard, file))
        shard.clear()

    size = 0
    for name, tensor in _tensors(model, getattr(config, "quantization_config", {})):
        if size > _SHARD_BYTES:
            save()
            size = 0
        shard[name], size = tensor, size + tensor.nbytes
    save()
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def write_q4_k_m(config: transformers.LlamaConfig, file: Path) -> None:
    """As in llama.cpp's mix, the head and half the layers' values and downs are Q6_K."""
    width, inner, vocabulary = config.hidden_size, config.intermediate_size, config.vocab_size
    kv_width = config.num_key_value_heads * config.head_dim

    @cache
    def blocks(kind: str, outputs: int, inputs: int) -> Blocks:
        return Blocks(kind, np.tile(random_blocks(kind, 256, inputs).rows, (outputs // 256, 1)))

    gain = np.ones(width, np.float32)
    tensors = {"token_embd": blocks("Q4_K", vocabulary, width), "output_norm": gain}
    tensors["output"] = blocks("Q6_K", vocabulary, width)
    for layer in range(config.num_hidden_layers):
        finer = "Q6_K" if layer % 2 else "Q4_K"
        parts = {
            "attn_norm": gain,
            "attn_q": blocks("Q4_K", width, width),
            "attn_k": blocks("Q4_K", kv_width, width),
            "attn_v": blocks(finer, kv_width, width),
            "attn_output": blocks("Q4_K", width, width),
            "ffn_norm": gain,
            "ffn_gate": blocks("Q4_K", inner, width),
            "ffn_up": blocks("Q4_K", inner, width),
            "ffn_down": blocks(finer, width, inner),
        }
        tensors |= {f"blk.{layer}.{name}": part for name, part in parts.items()}
    more = vocabulary - len(PIECES)
    keys = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": width,
        "feed_forward_length": inner,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "tokenizer.ggml.tokens": [*PIECES, *(f"piece{i}" for i in range(more))],
        "tokenizer.ggml.scores": [-float(i) for i in range(vocabulary)],
        "tokenizer.ggml.token_type": [3, 3] + [1] * 6 + [6] * 256 + [1] * more,
    }
    write_file(file, "llama", keys, {f"{name}.weight": part for name, part in tensors.items()})
