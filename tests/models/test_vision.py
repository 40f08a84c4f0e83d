"""Vision towers, and the models that read them, against transformers."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from headway import SamplingParams
from headway.backends.cpu import _native
from headway.core.errors import InvalidRequest, ModelError
from headway.scheduler import images as image_scheduling
from headway.weights.gguf.names import choose_projector
from headway.weights.source import find_model
from tests.support.accuracy import assert_errors_within
from tests.support.checkpoints import edit_json
from tests.support.engines import engine_of, fingerprint, native
from tests.support.llama_cpp import convert
from tests.support.vision import (
    SEEING,
    SMOLVLM,
    asking,
    oracle_inputs,
    photograph,
    rendered,
    reply_errors,
)

TEMPLE, FLOWER = photograph(size=(150, 100)), photograph("flower", (31, 77))
TWO_IMAGES = [asking(TEMPLE, "the keys", FLOWER, "and the values " * 9)]
CHATS = [
    TWO_IMAGES,
    [asking("of", rendered("pages", (400, 23)))],
    [asking(photograph(size=(9, 9)))],
]
# An image's token is kept out of replies, since transformers would look for its pixels.
PARAMS = SamplingParams(
    max_tokens=12,
    ignore_eos=True,
    logprobs=5,
    seed=0,
    logit_bias=dict.fromkeys(range(280, 301), -100),
)


def oracle(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)


def pieces_of(llm):
    """The list that the tower's pieces of work will be added to."""
    encoder, pieces = engine_of(llm).image_encoder, []
    encode = encoder.encode
    encoder.encode = lambda piece: pieces.append(piece) or encode(piece)
    return pieces


@pytest.mark.parametrize("name", SEEING)
def test_each_family_matches_transformers(seeing, name, monkeypatch):
    folder = seeing(name)
    model, inputs = oracle(folder), [oracle_inputs(folder, name, chat) for chat in CHATS]
    (rounded,) = native(folder, quantization="int8").chat(TWO_IMAGES, PARAMS)
    # Random recurrent layers magnify int8's rounding, with or without an image.
    bounds = (0.2, 2) if name == "qwen3.5" else (0.1, 1)
    assert_errors_within(reply_errors(model, inputs[0], rounded), *bounds, "int8")
    for instruction_set in _native.instruction_sets():
        monkeypatch.setenv("HEADWAY_ISA", instruction_set)
        results = native(folder, max_num_batched_tokens=37).chat(CHATS, PARAMS)
        for own, result in zip(inputs, results, strict=True):
            bounds = (0.03, 0.25) if "bf16" in instruction_set else (0.01, 0.1)
            assert_errors_within(reply_errors(model, own, result), *bounds, instruction_set)


@pytest.mark.parametrize("quantization", ["none", pytest.param("int8", marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", SEEING)
def test_a_reply_is_bit_identical_however_it_is_scheduled(seeing, name, quantization, monkeypatch):
    params = replace(PARAMS, max_tokens=60, repetition_penalty=1.3)

    def engine(**options):
        return native(seeing(name), quantization=quantization, **options)

    def replies(llm, chats):
        return list(map(fingerprint, llm.chat(chats, params)))

    alone = engine(threads=1, enable_prefix_caching=False, speculation=False)
    expected = [reply for chat in CHATS for reply in replies(alone, [chat])]

    crowded = engine(threads=3, max_num_batched_tokens=23, itl_budget_ms=0.01)
    engine_of(crowded).scheduler.budget.allowance = 0
    pieces = pieces_of(crowded)
    assert replies(crowded, CHATS) == expected
    assert any(piece.start for piece in pieces)
    pieces.clear()
    assert crowded.chat(TWO_IMAGES, params)[0].num_cached_tokens > 64
    assert (replies(crowded, CHATS), pieces) == (expected, [])

    # Now no embedding outlasts its use, so a preempted request must encode again.
    monkeypatch.setattr(image_scheduling, "CACHE_BYTES", 0)
    preempted = engine(enable_prefix_caching=False, threads=16)
    scheduler, pieces = engine_of(preempted).scheduler, pieces_of(preempted)
    schedule = scheduler.schedule

    def preempt_once(now):
        for sequence in list(scheduler.running):
            if len(sequence.reply) > 20 and not sequence.preemptions:
                scheduler._preempt(sequence)
        return schedule(now)

    scheduler.schedule = preempt_once
    assert replies(preempted, CHATS) == expected
    assert scheduler.preemptions == len(CHATS)
    assert len([p for p in pieces if not p.start]) > len({p.image.digest for p in pieces})


def test_a_second_question_encodes_nothing_and_another_image_shares_no_page(seeing):
    llm = native(seeing("gemma3"))
    pieces, other = pieces_of(llm), TEMPLE.copy()
    other.putpixel((75, 50), (255, 0, 255))
    (first,) = llm.chat([asking(TEMPLE, "one")], PARAMS)
    pieces.clear()
    second, moved = llm.chat([[asking(TEMPLE, "two")], [asking("Look.", TEMPLE)]], PARAMS)
    assert (second.num_cached_tokens, moved.num_cached_tokens, pieces) == (64, 0, [])
    (different,) = llm.chat([asking(other, "one")], PARAMS)
    assert different.prompt_token_ids == first.prompt_token_ids
    assert different.num_cached_tokens == 0 < len(pieces)
    assert llm.generate(first.prompt_token_ids, PARAMS)[0].num_cached_tokens == 0


def test_a_model_without_its_tower_says_why_and_still_reads_text(seeing, tiny, tmp_path, caplog):
    broken = shutil.copytree(seeing("gemma3"), tmp_path / "model")
    edit_json(broken / "preprocessor_config.json", do_pan_and_scan=True)
    whole, text = native(seeing("gemma3")), [{"role": "user", "content": "the keys"}]
    without = native(seeing("gemma3"), language_model_only=True)
    assert without._model.weight_bytes < whole._model.weight_bytes
    for llm, why in ((without, "--language-model-only"), (native(broken), "could not be loaded")):
        assert fingerprint(llm.chat(text, PARAMS)[0]) == fingerprint(whole.chat(text, PARAMS)[0])
        with pytest.raises(InvalidRequest, match=f"cannot see.*{why}"):
            llm.chat(TWO_IMAGES)
    assert "do_pan_and_scan is not supported" in caplog.text
    with pytest.raises(InvalidRequest, match="no vision tower"):
        native(tiny).chat(TWO_IMAGES)


@pytest.mark.parametrize("name", ["idefics3", "qwen3.5", "gemma4"])
def test_the_operator_can_limit_a_pictures_tokens(seeing, name):
    llm = native(seeing(name), max_image_tokens=20)
    (result,) = llm.chat([asking(TEMPLE)], PARAMS)
    assert 10 < result.prompt_token_ids.count(llm._model.image_reader.row_id) <= 20


@pytest.mark.parametrize(
    ("model", "names", "expected"),
    [
        ("m-4b-Q4_K_M.gguf", ["mmproj-F32.gguf", "mmproj-F16.gguf"], ["mmproj-F16.gguf"]),
        ("m-4b-Q8_0.gguf", ["mmproj-model-f16.gguf", "m-4b-Q4_0.gguf"], ["mmproj-model-f16.gguf"]),
        ("m-4b.Q8_0.gguf", ["mmproj-F16.gguf", "m-4b.mmproj-Q8_0.gguf"], ["m-4b.mmproj-Q8_0.gguf"]),
        ("m-4b-Q8_0.gguf", ["mmproj-m-12b-f16.gguf"], []),
    ],
)
def test_a_gguf_model_finds_its_own_tower(model, names, expected):
    assert choose_projector(model, names) == expected


@pytest.mark.slow
@pytest.mark.parametrize("name", SEEING)
def test_a_tower_that_llama_cpp_converted_matches(seeing, name, tmp_path):
    folder = shutil.copytree(seeing(name), tmp_path / "model")
    edit_json(folder / "preprocessor_config.json", image_seq_length=64)
    if name == "gemma3":  # As it was published, and as the converter expects it.
        stored = load_file(folder / "model.safetensors").items()
        nested = {k.replace("vision_tower.", "vision_tower.vision_model."): v for k, v in stored}
        save_file(nested, folder / "model.safetensors", {"format": "pt"})
    if name == "small gemma4":  # The file does not say which token pads, and it is always this.
        text = json.loads((folder / "config.json").read_text())["text_config"]
        edit_json(folder / "config.json", text_config=text | {"pad_token_id": 0})
    file = convert(folder, tmp_path / "mmproj.gguf", "--mmproj", "--outtype", "f32")
    # The file does not say how large Qwen's and Gemma 4's pictures may be.
    most = {"qwen3.5": 6000 // 64, "idefics3": 2048}.get(name, 70)
    chat = [asking(TEMPLE, "the keys")]
    (result,) = native(folder, mmproj=file, max_image_tokens=most).chat(chat, PARAMS)
    errors = reply_errors(oracle(folder), oracle_inputs(folder, name, chat), result)
    assert_errors_within(errors, 0.03, 0.25)
    with pytest.raises(ModelError, match="is of type"):
        native(seeing("gemma3" if name == "idefics3" else "idefics3"), mmproj=file)


@pytest.mark.slow
def test_smolvlm_matches_on_photographs_and_text(tmp_path):
    params = SamplingParams(max_tokens=20, temperature=0, logprobs=5)
    model, processor = oracle(SMOLVLM), transformers.AutoProcessor.from_pretrained(SMOLVLM)
    sign = [asking(rendered("Invoice 4721", (1200, 240)), "What does it say?")]
    earlier = asking("Look.", photograph("flower", (200, 420)))
    reply = {"role": "assistant", "content": [{"type": "text", "text": "A flower."}]}
    two = [earlier, reply, asking(photograph(), "And this?")]

    def inputs(chat, **options):
        text = processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [part["image"] for each in chat for part in each["content"] if "image" in part]
        return processor(text=text, images=images, return_tensors="pt", **options)

    (result,) = native(SMOLVLM, kv_cache_size="64MiB").chat(sign, params)
    assert "4721" in result.outputs[0].text
    assert_errors_within(reply_errors(model, inputs(sign), result), 0.03, 0.25)
    # Two tiles each way keep the rest quick.
    (result,) = native(SMOLVLM, kv_cache_size="64MiB", max_image_tokens=320).chat(two, params)
    smaller = inputs(two, size={"longest_edge": 1024})
    assert_errors_within(reply_errors(model, smaller, result), 0.03, 0.25)

    file = convert(find_model(SMOLVLM), tmp_path / "SmolVLM-Q8_0.gguf", "--outtype", "q8_0")
    convert(
        find_model(SMOLVLM), tmp_path / "mmproj-SmolVLM-Q8_0.gguf", "--mmproj", "--outtype", "q8_0"
    )
    (quantised,) = native(file, kv_cache_size="64MiB").chat(sign, params)
    assert "4721" in quantised.outputs[0].text
