"""Runs steps with each launch replaced by a compilation for a card that need not be present.

Prints the most shared memory that each kernel needed.
"""

import json
import sys
import tempfile
from pathlib import Path
from unittest.mock import Mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from headway import SamplingParams
from headway.backends.cuda.device import Device
from headway.backends.cuda.executor import CudaExecutor
from headway.backends.cuda.formats import GGUF_FORMATS, Formats
from headway.backends.cuda.kernels import codes, common
from headway.backends.cuda.kernels.attention import widest_head
from headway.backends.cuda.kernels.rowwise import fill_in
from headway.backends.cuda.weights import Weights
from headway.engine.warmup import made_up_step
from headway.models.families import build_program
from headway.weights.gguf.file import GgufFile
from headway.weights.safetensors import Safetensors, read_config
from tests.support.checkpoints import FAMILIES, write_checkpoint
from tests.support.gguf_blocks import random_blocks
from tests.support.gguf_files import write_file
from tests.support.gpu import load_stack

WIDE = {"hidden_size": 512, "intermediate_size": 512, "num_attention_heads": 8}
LINEAR_HEADS = {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
EXPERTS = {"head_dim": 64, "intermediate_size": 256}
MODELS = [
    (WIDE | {"head_dim": 128}, "int8", "int8"),
    (FAMILIES["qwen3.5"] | WIDE | LINEAR_HEADS | {"head_dim": 256}, "none", "auto"),
    (FAMILIES["gemma4"] | WIDE | {"head_dim": 128, "global_head_dim": 512}, "none", "auto"),
    (FAMILIES["gpt-oss experts"] | WIDE | EXPERTS, "none", "auto"),
]


def compile_all(capability, shared_bytes):
    common.shared_memory = lambda: shared_bytes
    codes.capability = lambda: divmod(capability, 10)
    driver, run, shared = Mock(), triton.JITFunction.run, {}
    driver.get_current_target.return_value = GPUTarget("cuda", capability, 32)
    triton.runtime.driver.set_active(driver)

    def compile_only(function, *arguments, **options):
        kernel = run(function, *arguments, **options | {"warmup": True})
        assert kernel.asm["cubin"]
        shared[kernel.name] = max(shared.get(kernel.name, 0), kernel.metadata.shared)

    triton.JITFunction.run = compile_only
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    for fields, quantization, kv_dtype in MODELS:
        if "global_head_dim" in fields:
            fields = fields | {"global_head_dim": min(fields["global_head_dim"], widest_head())}
        with tempfile.TemporaryDirectory() as name:
            folder = write_checkpoint(Path(name), **fields)
            program, checkpoint = build_program(read_config(folder)), Safetensors(folder)
            formats = Formats(program, checkpoint, quantization)
            weights = Weights(program, checkpoint, formats, Device(), dtype)
        groups = len(program.cache_groups)
        executor = CudaExecutor(weights, 16, [1] * groups, kv_dtype)
        for tokens in (1, 400):
            executor.launch(made_up_step(1, tokens, tokens, 16, groups, SamplingParams()))
    for kind in GGUF_FORMATS:
        with tempfile.TemporaryDirectory() as name:
            blocks = {kind: random_blocks(kind, 64, 256)}
            tensors = GgufFile(write_file(Path(name, "some.gguf"), "llama", {}, blocks)).tensors
            matrices, _ = load_stack([[tensors[kind]]], dtype=dtype, device=Device())
        for rows in (1, 400) if kind in ("Q4_K", "Q6_K", "Q8_0") else (1,):
            matrices.times(torch.zeros(rows, 256, dtype=dtype))
    fill_in(*torch.zeros(2, 4, dtype=torch.int32))
    return shared


if __name__ == "__main__":
    print(json.dumps(compile_all(*map(int, sys.argv[1:]))))
