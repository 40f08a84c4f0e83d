"""Small random checkpoints, written by transformers itself."""

import json
from copy import deepcopy

import tokenizers
import torch
import transformers

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOL_360M = "HuggingFaceTB/SmolLM2-360M-Instruct"
SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"

BOS, EOS = 0, 1
TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}[{{ message.role }}] {{ message.content }}"
    "{% for call in message.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{{ '\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}[assistant] {% endif %}"
)

# No width is a multiple of any tile.
AWKWARD = {
    "vocab_size": 301,
    "hidden_size": 90,
    "intermediate_size": 345,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 24,
    "max_position_embeddings": 1024,
    "bos_token_id": BOS,
    "eos_token_id": EOS,
}


WINDOW = 50
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}
_EXPERTS = {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 37}
_HYBRID = {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 21,
    "linear_value_head_dim": 38,
}
_SHARED_EXPERT = {"shared_expert_intermediate_size": 70, **_EXPERTS}
_GEMMA4 = {
    "family": "gemma4_text",
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "full_attention", "full_attention"],
    "sliding_window": WINDOW,
    "global_head_dim": 40,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
}
_MULTIPLIERS = {
    "attention_multiplier": 0.15,
    "embedding_multiplier": 5.0,
    "logits_scaling": 0.8,
    "residual_multiplier": 0.4,
}
_GRANITE_EXPERTS = {"intermediate_size": 37, "num_local_experts": 8}
_GRANITE_HYBRID = {
    "family": "granitemoehybrid",
    "num_hidden_layers": 3,
    "layer_types": ["mamba", "attention", "mamba"],
    **_GRANITE_EXPERTS,
    "shared_intermediate_size": 70,
    "mamba_n_heads": 6,
    "mamba_n_groups": 2,
    "mamba_d_state": 21,
    **_MULTIPLIERS,
}
_NEMOTRON = {"family": "nemotron_h", "mamba_num_heads": 6, "mamba_head_dim": 38, "n_groups": 3}
_NEMOTRON |= {"ssm_state_size": 21}
_SIGMOID_EXPERTS = {"n_routed_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 37}
_SIGMOID_EXPERTS |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.3}
_LFM2 = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}
_LATENT = {
    "kv_lora_rank": 70,
    "q_lora_rank": 45,
    "qk_nope_head_dim": 21,
    "qk_rope_head_dim": 24,
    "v_head_dim": 19,
    "num_key_value_heads": 6,
    **_SIGMOID_EXPERTS,
}
_LONGROPE = {
    "rope_type": "longrope",
    "partial_rotary_factor": 0.75,
    "short_factor": [1 + pair / 10 for pair in range(6)],
    "long_factor": [1.0 + pair for pair in range(6)],
}
# Its down projection has enough inputs for a panel to be cut into strips, on any instruction set.
WIDE = {"intermediate_size": 4100, "num_hidden_layers": 1}
# Its convolution has whole vectors of channels, and so can follow the product before it.
WIDE_MIXTURE = {"family": "qwen3_5_moe_text", **_HYBRID, **_SHARED_EXPERT, "hidden_size": 260}
WIDE_MIXTURE |= {"linear_key_head_dim": 23, "linear_value_head_dim": 70}
# The name of each that routes ends with "experts".
FAMILIES = {
    "mistral": {"family": "mistral", "sliding_window": WINDOW},
    "qwen2": {"family": "qwen2", "rope_parameters": YARN | {"rope_theta": 1e6}},
    "sliding qwen2": {
        "family": "qwen2",
        "use_sliding_window": True,
        "sliding_window": 300,
        "max_window_layers": 1,
    },
    "qwen3": {"family": "qwen3", "tie_word_embeddings": True},
    "experts": {"family": "qwen3_moe", "norm_topk_prob": True, **_EXPERTS},
    "some experts": {"family": "qwen3_moe", "mlp_only_layers": [0], **_EXPERTS},
    "gemma3": {
        "family": "gemma3_text",
        "num_hidden_layers": 4,
        "sliding_window": WINDOW,
        "layer_types": ["sliding_attention"] * 2 + ["full_attention", "sliding_attention"],
        "query_pre_attn_scalar": 30,
    },
    "smollm3": {"family": "smollm3", "num_hidden_layers": 5, "pad_token_id": None},
    "qwen3.5": {"family": "qwen3_5_text", **_HYBRID},
    "qwen3.5 experts": {"family": "qwen3_5_moe_text", **_HYBRID, **_SHARED_EXPERT},
    "qwen3-next experts": {
        "family": "qwen3_next",
        "mlp_only_layers": [1],
        "norm_topk_prob": False,
        **_HYBRID,
        **_SHARED_EXPERT,
        "linear_key_head_dim": 35,
    },
    "gemma4": _GEMMA4 | {"attention_k_eq_v": True, "num_global_key_value_heads": 1},
    "small gemma4": _GEMMA4
    | {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention", "sliding_attention", "full_attention"] * 2,
        "num_kv_shared_layers": 3,
        "use_double_wide_mlp": True,
        "hidden_size_per_layer_input": 22,
        "vocab_size_per_layer_input": AWKWARD["vocab_size"],
    },
    "gemma4 experts": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 37},
    "gpt-oss experts": {
        "family": "gpt_oss",
        "sliding_window": WINDOW,
        "intermediate_size": 37,
        "num_local_experts": 5,
        "num_experts_per_tok": 2,
        "rope_parameters": YARN | {"truncate": False},
    },
    "ministral": {
        "family": "ministral",
        "sliding_window": WINDOW,
        "layer_types": ["full_attention", "sliding_attention"],
    },
    "ministral3": {
        "family": "ministral3",
        "rope_parameters": YARN
        | {"llama_4_scaling_beta": 0.5, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
    "phi3": {
        "family": "phi3",
        "hidden_size": 96,
        "head_dim": 16,
        "pad_token_id": None,
        "sliding_window": 300,
        "original_max_position_embeddings": 256,
        "rope_parameters": _LONGROPE,
    },
    "granite": {"family": "granite", "tie_word_embeddings": True, **_MULTIPLIERS},
    "granite experts": {"family": "granitemoe", **_GRANITE_EXPERTS, **_MULTIPLIERS},
    "granite hybrid": _GRANITE_HYBRID
    | {"num_local_experts": 0, "position_embedding_type": "rope", "mamba_proj_bias": True},
    "granite hybrid experts": _GRANITE_HYBRID,
    "nemotron-h": _NEMOTRON | {"hybrid_override_pattern": "M-*M-", "mlp_bias": True},
    "nemotron-h experts": _NEMOTRON
    | {"hybrid_override_pattern": "ME*E", "moe_latent_size": 50, **_SIGMOID_EXPERTS}
    | {"moe_shared_expert_intermediate_size": 70},
    "lfm2": {"family": "lfm2", "conv_bias": True, "block_multiple_of": 7, **_LFM2},
    "lfm2 experts": {"family": "lfm2_moe", "num_dense_layers": 1, **_LFM2, **_EXPERTS},
    "latent": {
        "family": "deepseek_v3",
        **_LATENT,
        "q_lora_rank": None,
        "rope_interleave": False,
        "attention_bias": True,
    },
    "deepseek experts": {
        "family": "deepseek_v3",
        **_LATENT,
        "first_k_dense_replace": 1,
        "n_shared_experts": 2,
        "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 0.7},
    },
    "glm experts": {"family": "glm4_moe_lite", **_LATENT, "n_group": 1, "topk_group": 1},
}


def byte_tokenizer():
    """Nearly every token is one byte, so random replies are full of split characters."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=290,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(["pages of the cache hold the keys and the values"], trainer)
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", BOS)]
    )
    return tokenizer


def write_tokenizer(folder, tokenizer):
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": "<s>",
        "eos_token": "</s>",
        "chat_template": TEMPLATE,
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def write_checkpoint(folder, family="llama", dtype=torch.bfloat16, shard_size="1GB", **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **deepcopy(AWKWARD | fields))
    model = transformers.AutoModelForCausalLM.from_config(config)
    randomise(model, family)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    write_tokenizer(folder, byte_tokenizer())
    return folder


def randomise(model, family):
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-5, 1)  # Slow decay, so that the state has a long memory.
        elif name.endswith("sinks"):
            weight.data.normal_(2, 2)
        elif weight.ndim > 1:
            weight.data.normal_(0, weight.shape[-1] ** -0.5)
        else:
            # Gains of one and biases of zero would hide a kernel that ignored them.
            weight.data += torch.randn_like(weight) * (0.1 if name.endswith("bias") else 0.2)
        if family == "gemma4_text" and "k_norm" in name:
            weight.data *= len(weight) ** -0.5  # Its attention has no scale of its own.
        if family == "gpt_oss" and name.endswith("gate_up_proj_bias"):
            weight.data.normal_(0, 5)  # Large enough to be clamped.
        if family == "gpt_oss" and name.endswith("down_proj"):
            weight.data /= 10
    for name, buffer in model.named_buffers():
        if name.endswith(("_bias", "layer_scalar")):
            buffer += 0.2 * torch.randn_like(buffer)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
