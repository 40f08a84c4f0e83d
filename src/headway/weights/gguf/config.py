"""The config.json that a GGUF file's metadata stands for."""

from typing import Any

import gguf

from headway.core.errors import ModelError
from headway.weights.gguf.file import GgufFile

_FAMILIES = {"llama": "llama", "qwen2": "qwen2", "qwen3": "qwen3", "gemma3": "gemma3_text"}
_FIELDS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "rope.freq_base": "rope_theta",
    "rope.freq_base_swa": "rope_local_base_freq",
}
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_GEMMA_27B_LAYERS = 62


def held_as(tensor: gguf.ReaderTensor) -> str:
    """Quantised blocks of any width are repacked as int8, which adds little to their error."""
    return _DTYPES.get(tensor.tensor_type.name, "int8")


def read_config(file: GgufFile) -> dict[str, Any]:
    family = str(file.need("general.architecture"))
    if family not in _FAMILIES or file.get(f"{family}.expert_count"):
        raise ModelError(
            f"{file.path}: this {family!r} model is not supported as GGUF; Headway reads dense "
            f"{', '.join(_FAMILIES)}"
        )
    if (table := file.tensors.get("token_embd.weight")) is None:
        raise ModelError(f"{file.path} lacks the tensor token_embd.weight")
    ends = [file.get(f"tokenizer.ggml.{name}_token_id") for name in ("eos", "eot", "eom")]
    # Converters often record only the end of text, and leave the end of a turn to its spelling.
    turn_ends = {"<end_of_turn>", "<|eot_id|>", "<|im_end|>", "<|endoftext|>", "<|end_of_text|>"}
    tokens = file.need("tokenizer.ggml.tokens")
    config = {ours: file.get(f"{family}.{theirs}") for theirs, ours in _FIELDS.items()} | {
        "model_type": _FAMILIES[family],
        "dtype": held_as(table),
        "vocab_size": int(table.shape[-1]),
        "tie_word_embeddings": "output.weight" not in file.tensors,
        "attention_bias": "blk.0.attn_output.bias" in file.tensors,
        "mlp_bias": "blk.0.ffn_down.bias" in file.tensors,
        "eos_token_id": ends + [i for i, token in enumerate(tokens) if token in turn_ends],
    }
    if (divisors := file.tensors.get("rope_freqs.weight")) is not None:
        config["rope_scaling"] = {"rope_type": "gguf", "divisors": divisors.data.tolist()}
    elif (scaling := file.get(f"{family}.rope.scaling.type", "none")) != "none":
        trained = file.get(f"{family}.rope.scaling.original_context_length")
        config["rope_scaling"] = {
            "rope_type": scaling,
            "factor": file.get(f"{family}.rope.scaling.factor"),
            "original_max_position_embeddings": trained,
        }
    if family == "gemma3":
        # The file does not record this. Only the largest size departs from the head's width.
        largest = config["num_hidden_layers"] == _GEMMA_27B_LAYERS
        config["query_pre_attn_scalar"] = 168 if largest else config["head_dim"]
    return config
