"""GGUF's quantised types in the kernels, against the gguf package's own decoding."""

import logging

import gguf
import numpy as np
import pytest

from headway import SamplingParams
from headway.backends.cpu import _native
from headway.core.errors import EngineError
from headway.weights.gguf.file import GgufFile
from tests.support.accuracy import assert_errors_within
from tests.support.commands import as_json
from tests.support.engines import fingerprint, native, prompt_logprobs, random_prompt, reference
from tests.support.gguf_blocks import KEPT_TYPES, random_blocks, write_mixed_gguf
from tests.support.gguf_files import write_file
from tests.support.kernels import weights_in_kernels

INSTRUCTION_SETS = _native.instruction_sets()
SCORED = SamplingParams(max_tokens=1, prompt_logprobs=0)


def stored(folder, blocks):
    return GgufFile(write_file(folder / "one.gguf", "llama", {}, {"one": blocks})).tensors["one"]


def scores(llm, length=70):
    return prompt_logprobs(llm.generate([random_prompt(length)], SCORED)[0])


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    return write_mixed_gguf(tmp_path_factory.mktemp("mixed"))


def test_every_type_that_has_a_kernel_is_tested():
    assert sorted(_native.gguf_types()) == sorted(KEPT_TYPES)


@pytest.mark.parametrize("kind", KEPT_TYPES)
def test_the_kernels_weights_equal_those_that_the_gguf_package_decodes(tmp_path, kind):
    is_k_quant = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][0] == 256
    blocks = random_blocks(kind, 75, 512 if is_k_quant else 352)
    tensor = stored(tmp_path, blocks)
    for instruction_set in INSTRUCTION_SETS:
        np.testing.assert_array_equal(weights_in_kernels(tensor, instruction_set), blocks.decode())


def test_every_exponent_of_mxfp4_is_kept(tmp_path):
    blocks = random_blocks("MXFP4", 252, 32)
    blocks.rows[:, 0] = range(252)
    for instruction_set in INSTRUCTION_SETS:
        weights = weights_in_kernels(stored(tmp_path, blocks), instruction_set)
        np.testing.assert_array_equal(weights, blocks.decode())


def test_rows_and_columns_in_another_order_are_not_rounded(tmp_path):
    blocks, rng = random_blocks("Q4_K", 70, 512), np.random.default_rng(0)
    rows, columns = rng.permutation(70), rng.permutation(512)
    tensor = stored(tmp_path, blocks).permute(rows).permute(columns, axis=-1)
    weights = weights_in_kernels(tensor, INSTRUCTION_SETS[0])
    np.testing.assert_array_equal(weights, blocks.decode()[rows][:, columns])


@pytest.mark.parametrize("kind", KEPT_TYPES)
def test_a_model_of_one_type_agrees_with_the_reference_at_its_own_size(tmp_path, monkeypatch, kind):
    file = write_mixed_gguf(tmp_path, [kind])
    expected = scores(reference(file))
    for instruction_set in INSTRUCTION_SETS:
        monkeypatch.setenv("HEADWAY_ISA", instruction_set)
        llm = native(file)
        assert_errors_within(scores(llm) - expected, 0.03, 0.15, instruction_set)
        matrices = [each for each in gguf.GGUFReader(file).tensors if len(each.shape) > 1]
        assert llm._model.weight_bytes < 1.04 * sum(each.n_bytes for each in matrices)


@pytest.mark.parametrize("instruction_set", INSTRUCTION_SETS)
def test_types_mix_within_products_and_load_changes_no_bit(mixed, monkeypatch, instruction_set):
    monkeypatch.setenv("HEADWAY_ISA", instruction_set)
    assert_errors_within(scores(native(mixed)) - scores(reference(mixed)), 0.03, 0.15)

    params = SamplingParams(seed=1, max_tokens=8, ignore_eos=True, logprobs=5)
    prompts = [random_prompt(length) for length in (61, 1, 2, 3, 5, 7, 13, 30)]
    alone = native(mixed, threads=1, max_num_seqs=1, max_num_batched_tokens=1)
    expected = list(map(fingerprint, alone.generate(prompts, params)))
    for threads, tokens in ((1, 2), (2, 3), (1, 4), (3, 5), (2, 7), (5, 64), (1, 512)):
        crowded = native(mixed, threads=threads, max_num_batched_tokens=tokens)
        assert list(map(fingerprint, crowded.generate(prompts, params))) == expected


def test_a_type_without_a_kernel_becomes_int8_and_the_log_says_so(tmp_path, caplog):
    file = write_mixed_gguf(tmp_path, ["Q4_K", "IQ3_S", "Q6_K"])
    with caplog.at_level(logging.WARNING):
        llm = native(file)
    assert "IQ3_S weights" in caplog.text
    assert "rounded again to int8" in caplog.text
    assert "Q4_K" not in caplog.text
    assert_errors_within(scores(llm) - scores(reference(file)), 0.04, 0.2)


@pytest.mark.parametrize(("quantization", "bits"), [("int8", 8.1), ("int4", 5.1)])
def test_quantization_still_repacks_a_quantised_file(mixed, caplog, quantization, bits):
    model = native(mixed, quantization=quantization)._model
    weights = sum(matrix.size for matrix in model.program.matrices)
    assert 8 * model.weight_bytes / weights == pytest.approx(bits, rel=0.08)
    assert "rounded again" not in caplog.text


@pytest.mark.parametrize("quantization", ["none", "int8"])
def test_size_counts_the_bytes_that_the_server_holds(tmp_path, quantization):
    file = write_mixed_gguf(tmp_path, ["Q4_K", "IQ3_S", "Q6_K"])
    sized = as_json("size", file, "--memory", "1GiB", "--quantization", quantization)
    assert sized["weight_bytes"] == native(file, quantization=quantization)._model.weight_bytes


@pytest.mark.parametrize(("kind", "bits"), [("Q4_K", 4.75), ("IQ3_S", 8)])
def test_on_a_gpu_size_counts_a_byte_a_weight_only_without_a_kernel(tmp_path, kind, bits):
    file = write_mixed_gguf(tmp_path, [kind])
    weights = sum(matrix.size for matrix in native(file)._model.program.matrices)
    sized = as_json("size", file, "--hardware", "rtx-4090")
    assert sized["weight_bytes"] == pytest.approx(weights * bits / 8, rel=0.02)


@pytest.mark.parametrize("damaged", ["blk.0.ffn_norm.weight", "blk.1.ffn_down.weight"])
def test_bytes_do_not_hide_a_value_that_is_not_finite(tmp_path, damaged):
    file = write_mixed_gguf(tmp_path, ["Q4_K"])
    (tensor,) = (each for each in gguf.GGUFReader(file, "r+").tensors if each.name == damaged)
    # This is a NaN as a gain, and as a block's scale.
    tensor.data.reshape(-1).view(np.uint8)[:4] = 0xFF
    with pytest.raises(EngineError, match="no finite logit"):
        native(file).generate([random_prompt(5)], SamplingParams(max_tokens=1))
