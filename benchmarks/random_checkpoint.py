"""Writes a checkpoint of a published model's shape with random weights, for timing only."""

import argparse
from pathlib import Path

import torch
import transformers

from benchmarks.random_tensors import write_safetensors
from benchmarks.servers import MODEL

_LLAMA_3 = {
    "model_type": "llama",
    "vocab_size": 128_256,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
_AWQ = {"quant_method": "awq", "bits": 4, "version": "gemm", "zero_point": True}
SHAPES = {
    "tiny": {
        "model_type": "llama",
        "vocab_size": 49152,
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "max_position_embeddings": 2**16,
    },
    "llama-3.2-1b": {
        **_LLAMA_3,
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "num_attention_heads": 32,
        "tie_word_embeddings": True,
    },
    "llama-3.1-8b": {
        **_LLAMA_3,
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
    },
    "llama-3.2-3b": {
        **_LLAMA_3,
        "hidden_size": 3072,
        "intermediate_size": 8192,
        "num_hidden_layers": 28,
        "num_attention_heads": 24,
        "tie_word_embeddings": True,
    },
    "qwen3-0.6b": {
        "model_type": "qwen3",
        "vocab_size": 151_936,
        "hidden_size": 1024,
        "intermediate_size": 3072,
        "num_hidden_layers": 28,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "tie_word_embeddings": True,
    },
    "small-mixture": {
        "model_type": "qwen3_moe",
        "vocab_size": 49152,
        "hidden_size": 512,
        "num_hidden_layers": 12,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 64,
        "num_experts": 64,
        "num_experts_per_tok": 6,
        "moe_intermediate_size": 256,
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
    },
    "qwen3.6-35b-a3b-4-layers": {
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 4,
        # With the real vocabulary, the output head would outweigh so few layers.
        "vocab_size": 49152,
    },
    "gpt-oss-20b-12-layers": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 12,
        "num_local_experts": 32,
        # Half of the layers have half of the vocabulary.
        "vocab_size": 100_544,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "qwen3.6-35b-a3b": {
        "model_type": "qwen3_5_moe_text",
        "quantization_config": _AWQ | {"group_size": 128},
    },
    "gemma-4-26b-a4b": {
        "model_type": "gemma4_text",
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "hidden_size_per_layer_input": 0,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "sliding_window": 1024,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
        "final_logit_softcapping": 30.0,
        "quantization_config": _AWQ | {"group_size": 64},
    },
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "quantization_config": {"quant_method": "mxfp4"},
    },
    "deltanet-0.8b": {
        "model_type": "qwen3_5_text",
        "vocab_size": 248_320,
        "hidden_size": 1024,
        "intermediate_size": 3584,
        "num_hidden_layers": 24,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 256,
        "linear_num_key_heads": 16,
        "linear_num_value_heads": 16,
        "tie_word_embeddings": True,
    },
}


def write_weights(shape: str, folder: Path, **ends: int) -> None:
    config = transformers.AutoConfig.for_model(**SHAPES[shape], **ends)
    torch.manual_seed(0)
    if "quantization_config" in SHAPES[shape]:
        write_safetensors(config, folder)
        return
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="2GB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", choices=SHAPES)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    write_weights(args.shape, args.folder, **ends)
    tokenizer.save_pretrained(args.folder)


if __name__ == "__main__":
    main()
