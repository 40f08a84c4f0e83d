"""Every stored format on the device, against the library that defines the format."""

import numpy as np
import pytest
import torch

from headway.backends.cuda.device import find_device
from headway.backends.cuda.formats import INT8
from headway.backends.cuda.kernels import codes, products
from headway.backends.cuda.kernels.experts import group_by_expert
from headway.backends.reference.layers import ACTIVATIONS
from headway.models import ops
from headway.weights.gguf.file import GgufFile
from headway.weights.safetensors import Safetensors
from tests.support.compressed import scheme_of, write_compressed
from tests.support.gguf_blocks import KEPT_TYPES, random_blocks
from tests.support.gguf_files import write_file
from tests.support.gpu import assert_multiplies, load_stack

pytestmark = [pytest.mark.triton, pytest.mark.slow]

DEVICE = find_device()


def gguf_tensors(folder, kinds, outputs, inputs):
    blocks = {str(i): random_blocks(kind, outputs, inputs, i) for i, kind in enumerate(kinds)}
    stored = GgufFile(write_file(folder / "some.gguf", "llama", {}, blocks)).tensors
    return [stored[name] for name in blocks], [each.decode() for each in blocks.values()]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kind", KEPT_TYPES)
def test_each_gguf_type_keeps_its_values_and_its_size(tmp_path, kind, dtype):
    # Rows of small blocks may end within a tile.
    inputs = 768 if kind.endswith(("K", "XS")) else 736
    (tensor,), (expected,) = gguf_tensors(tmp_path, [kind], 77, inputs)
    matrices = assert_multiplies(tensor, expected, dtype)
    assert matrices.size < 1.05 * tensor.blocks.nbytes


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {}),
        ("W4A16", {"group_size": 32}),
        ("W4A16", {"strategy": "channel", "group_size": None}),
        ("W4A16_ASYM", {}),
        ("W8A16", {"symmetric": False}),
        ("W8A8", {}),
        ("MXFP4A16", {}),
        ("NVFP4", {}),
    ],
    ids=str,
)
def test_compressed_tensors(tmp_path, preset, changes):
    decoded = write_compressed(tmp_path, scheme_of(preset, **changes))
    name = "model.layers.0.mlp.down_proj.weight"
    tensor = Safetensors(tmp_path).tensor(ops.Tensor(name, decoded[name].shape))
    assert_multiplies(tensor, decoded[name], torch.bfloat16)


@pytest.mark.parametrize("pairs", [1, 2])
def test_the_packing_of_each_generation_of_card(tmp_path, monkeypatch, pairs):
    for module in (codes, products):
        monkeypatch.setattr(module, "pairs_in_turn", lambda: pairs)
    (tensor,), (expected,) = gguf_tensors(tmp_path, ["Q5_K"], 20, 256)
    assert_multiplies(tensor, expected, torch.bfloat16)


def test_blocks_whose_inputs_were_stored_in_another_order(tmp_path):
    (tensor,), (stored,) = gguf_tensors(tmp_path, ["Q4_K"], 20, 256)
    order = np.random.default_rng(0).permutation(256)
    assert_multiplies(tensor.permute(order, -1), stored[:, order], torch.bfloat16)


@pytest.mark.parametrize("kinds", [("Q4_K", "Q4_K"), ("Q4_K", "Q6_K")], ids=str)
@pytest.mark.parametrize("rows", [1, 9, 70, 300])
def test_gated_experts_take_only_their_own_rows_and_no_padding(tmp_path, kinds, rows):
    experts, chosen, generator = 5, 2, torch.Generator().manual_seed(rows)
    tensors, decoded = gguf_tensors(tmp_path, kinds * experts, 40, 512)
    matrices, _ = load_stack([tensors[at : at + 2] for at in range(0, 10, 2)], is_gated=True)
    source = torch.randn(rows + 3, 512, generator=generator).bfloat16()
    # The first expert is the most popular, so that its rows fill several tiles.
    odds = torch.tensor([9.0, 1, 1, 0, 1]).expand(rows + 3, -1)
    choices = torch.multinomial(odds, chosen, generator=generator).int()
    real_rows = DEVICE.upload([rows], torch.int32)
    routed = group_by_expert(choices.to(DEVICE.place), real_rows, experts)._replace(fanout=chosen)
    found = matrices.gated(source.to(DEVICE.place), "silu", routed).float().cpu().numpy()

    weights = np.stack(decoded).reshape(experts, 2, 40, 512)[choices[:rows]]
    gates, values = np.einsum("rcpoi,ri->prco", weights, source[:rows].float().numpy())
    expected = (ACTIVATIONS["silu"](gates) * values).reshape(-1, 40)
    assert np.linalg.norm(found[: rows * chosen] - expected) < 0.02 * np.linalg.norm(expected)
    assert (routed.blocks[:, 2] - routed.blocks[:, 1]).sum() == rows * chosen


def test_a_type_without_a_kernel_and_experts_that_disagree_become_int8(tmp_path):
    tensors, _ = gguf_tensors(tmp_path, ["IQ3_S", "Q4_K", "Q6_K"], 8, 256)
    for stack in ([tensors[:1]], [tensors[1:2], tensors[2:]]):
        _, formats = load_stack(stack)
        assert list(formats.of.values()) == [[INT8]]
        assert formats.rounded_again == {parts[0].encoding.name: 8 * 256 for parts in stack}
