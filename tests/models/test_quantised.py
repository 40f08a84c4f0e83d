"""Quantised safetensors checkpoints, written and decoded by each format's own library."""

import logging
import shutil

import numpy as np
import pytest
import torch
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from safetensors.torch import load_file, save_file

from benchmarks.fidelity import log_softmax, oracle_logits
from headway import SamplingParams
from headway.backends.cpu import _native
from headway.core.errors import ModelError
from headway.models.ops import Tensor
from headway.weights.safetensors import Safetensors
from tests.support.accuracy import assert_errors_within
from tests.support.checkpoints import edit_json, write_checkpoint
from tests.support.commands import as_json
from tests.support.compressed import SHAPE, mixed_schemes, scheme_of, write_compressed
from tests.support.engines import fingerprint, native, prompt_logprobs, random_prompt
from tests.support.gpu import assert_multiplies
from tests.support.kernels import weights_in_kernels
from tests.support.packers import import_from_wheel

PROMPT = random_prompt(70)
ONE_ULP = 2**-23
INT8_BOUNDS = 0.05, 0.4


def assert_kept(folder, decoded, tolerance=0.0):
    """Both in the kernels and as the other back ends decode them."""
    checkpoint = Safetensors(folder)
    assert decoded
    for name, expected in decoded.items():
        tensor = checkpoint.tensor(Tensor(name, expected.shape))
        np.testing.assert_allclose(tensor.decode(), expected, rtol=tolerance, err_msg=name)
        for instruction_set in _native.instruction_sets():
            weights = weights_in_kernels(tensor, instruction_set)
            np.testing.assert_allclose(weights, expected, rtol=tolerance, err_msg=name)


def assert_kept_on_a_gpu(folder, decoded):
    name = "model.layers.0.mlp.down_proj.weight"
    tensor = Safetensors(folder).tensor(Tensor(name, decoded[name].shape))
    assert_multiplies(tensor, decoded[name], torch.bfloat16)


def assert_served(folder, decoded, bounds=(0.03, 0.15), **fields):
    """Against transformers, on the same model with the decoded weights as floats."""
    twin = write_checkpoint(folder / "twin", **SHAPE | fields)
    floats = {name: torch.from_numpy(values).contiguous() for name, values in decoded.items()}
    save_file(load_file(twin / "model.safetensors") | floats, twin / "model.safetensors")
    (logits,) = oracle_logits(twin, [PROMPT])
    expected = log_softmax(logits)[np.arange(len(PROMPT) - 1), PROMPT[1:]]
    (result,) = native(folder).generate([PROMPT], SamplingParams(max_tokens=1, prompt_logprobs=0))
    assert_errors_within(prompt_logprobs(result) - expected, *bounds)


@pytest.mark.parametrize(
    ("preset", "changes"),
    [
        ("W4A16", {}),
        ("W4A16", {"group_size": 32}),
        ("W4A16", {"strategy": "channel", "group_size": None}),
        ("W4A16_ASYM", {}),
        ("W8A16", {}),
        ("W8A16", {"symmetric": False}),
        ("W8A8", {}),
        ("W8A8", {"symmetric": False}),
        ("MXFP4A16", {}),
        ("NVFP4", {}),
    ],
    ids=str,
)
def test_compressed_tensors(tmp_path, preset, changes):
    decoded = write_compressed(tmp_path, scheme_of(preset, **changes))
    # For NVFP4 the library divides by a scale, and the kernels multiply by its reciprocal.
    assert_kept(tmp_path, decoded, 2 * ONE_ULP if preset == "NVFP4" else 0)
    assert_served(tmp_path, decoded)
    stored = (tmp_path / "model.safetensors").stat().st_size
    assert native(tmp_path)._model.weight_bytes < 1.05 * stored


@pytest.mark.parametrize("preset", ["FP8", "FP8_DYNAMIC", "FP8_BLOCK", "MXFP8A16"])
def test_fp8_is_decoded_exactly_and_then_held_as_int8(tmp_path, caplog, preset):
    decoded = write_compressed(tmp_path, scheme_of(preset))
    for name, expected in decoded.items():
        tensor = Safetensors(tmp_path).tensor(Tensor(name, expected.shape))
        np.testing.assert_array_equal(tensor.decode(), expected)
    with caplog.at_level(logging.WARNING):
        assert_served(tmp_path, decoded, INT8_BOUNDS)
    assert "FP8 weights" in caplog.text


def test_formats_mix_within_products_and_load_changes_no_bit(tmp_path):
    assert_served(tmp_path, write_compressed(tmp_path, *mixed_schemes()))
    params = SamplingParams(seed=1, max_tokens=8, ignore_eos=True, logprobs=5)
    prompts = [random_prompt(length) for length in (61, 1, 2, 5, 13)]
    alone = native(tmp_path, threads=1, max_num_seqs=1, max_num_batched_tokens=1)
    crowded = native(tmp_path, threads=3)
    results = [list(map(fingerprint, llm.generate(prompts, params))) for llm in (alone, crowded)]
    assert results[0] == results[1]
    assert (
        as_json("size", tmp_path, "--memory", "1GiB")["weight_bytes"] == alone._model.weight_bytes
    )


def requantise(folder, pack, config, **fields):
    """`pack` gives a weight's tensors, and its values as the format's library decodes them."""
    file = write_checkpoint(folder, **SHAPE | fields) / "model.safetensors"
    tensors, decoded = load_file(file), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        parts, values = pack(tensors.pop(name).float())
        tensors |= {
            name.replace(".weight", f".{part}"): t.contiguous() for part, t in parts.items()
        }
        decoded[name] = values.numpy()
    save_file(tensors, file)
    edit_json(folder / "config.json", quantization_config=config)
    return decoded


def rounded(weight, bits, groups):
    """A layer whose weights lie on a grid, with each group's scale and zero point."""
    members = [weight[:, groups == group] for group in range(groups.max() + 1)]
    least = torch.stack([each.amin(1) for each in members], 1)
    most = torch.stack([each.amax(1) for each in members], 1)
    scales = ((most - least) / (2**bits - 1)).half().float()
    zeros = (-least / scales).round().clamp(1, 2**bits - 1)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    layer = torch.nn.Linear(weight.shape[1], len(weight), bias=False)
    layer.weight.data = (codes - zeros[:, groups]) * scales[:, groups]
    return layer, scales, zeros


@pytest.mark.slow
@pytest.mark.parametrize("group_size", [32, 128])
def test_awq(tmp_path, group_size):
    gemm = import_from_wheel("awq.modules.linear.gemm", ["accelerate", "awq.modules.triton.gemm"])

    def pack(weight):
        layer, scales, zeros = rounded(weight, 4, torch.arange(weight.shape[1]) // group_size)
        packed = gemm.WQLinear_GEMM.from_linear(layer, 4, group_size, False, scales.T, zeros.T)
        values = gemm.dequantize_gemm(
            packed.qweight, packed.qzeros, packed.scales.float(), 4, group_size
        )
        return packed.state_dict(), values.T

    config = {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "gemm"}
    decoded = requantise(tmp_path, pack, config | {"zero_point": True})
    assert_kept(tmp_path, decoded)
    assert_kept_on_a_gpu(tmp_path, decoded)
    assert_served(tmp_path, decoded)


@pytest.mark.slow
@pytest.mark.parametrize("act_order", [False, True])
@pytest.mark.parametrize(("bits", "group_size"), [(4, 32), (4, 128), (4, -1), (8, 64)])
def test_gptq(tmp_path, bits, group_size, act_order):
    gptq = import_from_wheel("auto_gptq.nn_modules.qlinear.qlinear_cuda")
    # The last group of a down projection's 320 inputs is short, at a size of 128.
    shape = {"intermediate_size": 320}

    def pack(weight):
        outputs, inputs = weight.shape
        columns = torch.randperm(inputs) if act_order else torch.arange(inputs)
        groups = columns // (inputs if group_size == -1 else group_size)
        packed = gptq.QuantLinear(bits, group_size, inputs, outputs, bias=True)
        packed.pack(*rounded(weight, bits, groups), groups.int())
        values = packed(torch.eye(inputs)).T
        return packed.state_dict() | {"scales": packed.scales.half()}, values

    config = {"quant_method": "gptq", "bits": bits, "group_size": group_size, "desc_act": act_order}
    decoded = requantise(tmp_path, pack, config, **shape)
    assert_kept(tmp_path, decoded)
    assert_kept_on_a_gpu(tmp_path, decoded)
    assert_served(tmp_path, decoded, **shape)


@pytest.mark.slow
def test_modelopts_nvfp4(tmp_path):
    root = "modelopt.torch.quantization"
    unused = ["modelopt.torch.utils", "modelopt.torch.utils.network"]
    unused += (f"{root}.{name}" for name in ("config", "backends.utils", "utils.layerwise_calib"))
    unused += (f"{root}.utils.{name}" for name in ("shared_input", "weight_cache"))
    import_from_wheel(f"{root}.utils", unused)
    nvfp4 = import_from_wheel(f"{root}.qtensor.nvfp4_tensor", unused)

    def pack(weight):
        packed, scales, overall = nvfp4.NVFP4QTensor.quantize(weight, 16)
        values = packed.dequantize(
            torch.float32, scale=scales, double_scale=overall, block_sizes={-1: 16}
        )
        parts = {
            "weight": packed._quantized_data,
            "weight_scale": scales,
            "weight_scale_2": overall,
        }
        return parts | {"input_scale": torch.ones(())}, values

    decoded = requantise(tmp_path, pack, {"quant_method": "modelopt", "quant_algo": "NVFP4"})
    assert_kept(tmp_path, decoded)
    assert_served(tmp_path, decoded)


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_gptqs_zero_points_in_both_versions_include_zero(tmp_path, version):
    def pack(weight):
        codes, zeros = torch.randint(16, weight.shape), torch.randint(16, (len(weight), 1))
        scales = torch.full((1, len(weight)), 1 / 64, dtype=torch.float16)
        # With 8 added, compressed-tensors packs signed numbers in GPTQ's order.
        qweight, qzeros = (pack_to_int32((each - 8).to(torch.int8), 4) for each in (codes, zeros.T))
        qzeros -= 0x11111111 if version == "gptq" else 0
        return {"qweight": qweight.T, "qzeros": qzeros, "scales": scales}, (codes - zeros) / 64

    config = {"quant_method": "gptq", "bits": 4, "group_size": -1, "checkpoint_format": version}
    assert_kept(tmp_path, requantise(tmp_path, pack, config))


def test_fp8_in_blocks_that_do_not_divide_the_matrix(tmp_path):
    def pack(weight):
        scales = torch.rand(-(-len(weight) // 128), -(-weight.shape[1] // 128)) / 1000 + 0.001
        each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
        each = each[: len(weight), : weight.shape[1]]
        codes = (weight / each).to(torch.float8_e4m3fn)
        return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each

    config = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    decoded = requantise(tmp_path, pack, config, intermediate_size=192)
    assert_served(tmp_path, decoded, INT8_BOUNDS, intermediate_size=192)


@pytest.fixture(scope="module")
def packed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packed")
    write_compressed(folder, scheme_of("W4A16_ASYM"))
    return folder


@pytest.mark.parametrize(
    ("scheme", "named"),
    [
        ({"quant_method": "bitsandbytes"}, "quantised with bitsandbytes"),
        ({"quant_method": "awq", "version": "gemv"}, "version = 'gemv'"),
        ({"quant_method": "gptq", "bits": 3}, "bits = 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ({"quant_method": "compressed-tensors", "format": "marlin-24"}, "format = 'marlin-24'"),
        ({"quant_method": "compressed-tensors", "transform_config": {"a": 1}}, "transform_config"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "quant_algo = 'W4A8_AWQ'"),
    ],
)
def test_a_scheme_that_is_not_understood_is_named(packed, tmp_path, scheme, named):
    folder = shutil.copytree(packed, tmp_path / "model")
    edit_json(folder / "config.json", quantization_config=scheme)
    with pytest.raises(ModelError, match=named):
        native(folder)


@pytest.mark.parametrize(
    ("part", "value", "named"),
    [
        ("weight_shape", None, "down_proj lacks its weight_shape"),
        ("weight_shape", torch.tensor([128, 500]), "down_proj has codes of neither"),
        ("weight_scale", torch.ones(128, 5), "do not fit"),
        ("weight_scale", torch.ones(128, 3, dtype=torch.int32), "weight_scale in I32"),
        ("weight_zero_point", torch.ones(2, 3, dtype=torch.int32), "zero points"),
        ("weight_g_idx", torch.full((384,), 3, dtype=torch.int32), "g_idx"),
        ("pre_quant_scale", torch.ones(384), "down_proj.pre_quant_scale"),
        ("bias", torch.ones(128), "down_proj.bias"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(packed, tmp_path, part, value, named):
    file = shutil.copytree(packed, tmp_path / "model") / "model.safetensors"
    tensors = load_file(file) | {f"model.layers.0.mlp.down_proj.{part}": value}
    save_file({name: each for name, each in tensors.items() if each is not None}, file)
    with pytest.raises(ModelError, match=named):
        native(file.parent)
