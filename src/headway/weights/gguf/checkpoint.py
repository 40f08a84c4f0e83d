"""A GGUF file's tensors, under their original names and in their original order."""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import gguf
import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from headway.core.errors import ModelError
from headway.models.ops import Tensor
from headway.weights.checkpoint import Checkpoint, slab_rows
from headway.weights.gguf.config import held_as
from headway.weights.gguf.file import GgufFile

_NAMES = {
    "model.embed_tokens": "token_embd",
    "model.norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "self_attn.q_proj": "attn_q",
    "self_attn.k_proj": "attn_k",
    "self_attn.v_proj": "attn_v",
    "self_attn.o_proj": "attn_output",
    "self_attn.q_norm": "attn_q_norm",
    "self_attn.k_norm": "attn_k_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "ffn_gate",
    "mlp.up_proj": "ffn_up",
    "mlp.down_proj": "ffn_down",
}
_GEMMA_NAMES = {
    "post_attention_layernorm": "post_attention_norm",
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}


class GgufCheckpoint(Checkpoint):
    def __init__(self, file: GgufFile) -> None:
        self._file = file
        self._family = file.need("general.architecture")
        self._names = _NAMES | (_GEMMA_NAMES if self._family == "gemma3" else {})

    def check(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors:
            stored = self._find(tensor)
            if (shape := tuple(map(int, reversed(stored.shape)))) != tensor.shape:
                raise ModelError(
                    f"{self._file.path}: {stored.name} has shape {shape}, but the metadata "
                    f"implies {tensor.shape}"
                )

    def dtype(self, tensor: Tensor) -> np.dtype[Any]:
        name = held_as(self._find(tensor))
        return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)

    def slabs(self, tensor: Tensor) -> Iterator[NDArray[Any]]:
        stored = self._find(tensor)
        if self._family == "llama" and re.search(r"attn_[qk]\.", stored.name):
            # The converter interleaves the halves of each head, which the rotation pairs up.
            kind = "head_count_kv" if "attn_k" in stored.name else "head_count"
            heads = self._file.get(f"llama.attention.{kind}")
            heads = heads or self._file.need("llama.attention.head_count")
            paired = self._decode(stored, stored.data).reshape(heads, -1, 2, *tensor.shape[1:])
            yield np.ascontiguousarray(paired.swapaxes(1, 2).reshape(tensor.shape))
        elif len(tensor.shape) == 1:
            # The converter has already added a norm's offset.
            yield self._decode(stored, stored.data).astype(np.float32) - tensor.offset
        else:
            for first in range(0, tensor.shape[0], slab_rows(tensor)):
                yield self._decode(stored, stored.data[first : first + slab_rows(tensor)])

    def _decode(self, stored: gguf.ReaderTensor, rows: NDArray[Any]) -> NDArray[Any]:
        if stored.tensor_type.name in ("F16", "F32"):
            return rows
        try:
            return gguf.dequantize(rows, stored.tensor_type)
        except NotImplementedError as error:
            raise ModelError(
                f"{self._file.path}: {stored.name} is {stored.tensor_type.name}, an unknown type"
            ) from error

    def _find(self, tensor: Tensor) -> gguf.ReaderTensor:
        module, _, part = tensor.name.rpartition(".")
        layer = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", module)
        stem = f"blk.{layer[1]}.{self._names[layer[2]]}" if layer else self._names[module]
        if (stored := self._file.tensors.get(f"{stem}.{part}")) is None:
            raise ModelError(f"{self._file.path} lacks the tensor {stem}.{part}")
        return stored
