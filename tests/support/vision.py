"""Pictures, and small random models that see, written by transformers itself."""

import io
from base64 import b64encode
from copy import deepcopy
from typing import NamedTuple

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw
from sklearn.datasets import load_sample_image

from benchmarks.fidelity import log_softmax
from tests.support.checkpoints import (
    AWKWARD,
    FAMILIES,
    byte_tokenizer,
    edit_json,
    randomise,
    write_tokenizer,
)

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"

# Like SmolVLM's first, it would drop content that is a plain string.
_TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
_FIRST_ADDED = byte_tokenizer().get_vocab_size()
_TOWER = {"hidden_size": 60, "intermediate_size": 101, "patch_size": 4}
_SIGLIP = _TOWER | {"num_hidden_layers": 2, "num_attention_heads": 3}
_COLOURS = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
_GEMMA4 = _SIGLIP | {"head_dim": 20, "position_embedding_size": 256, "num_key_value_heads": 3}
_GEMMA4_TOKENS = ["<|image|>", "<|image>", "<image|>"]


class Seeing(NamedTuple):
    model_type: str
    text: dict
    fields: dict
    processor: str
    settings: dict
    tokens: list
    """The first is that of an image's rows."""
    in_template: str


SEEING = {
    "idefics3": Seeing(
        "idefics3",
        {"family": "llama", "pad_token_id": None},
        {"vision_config": _SIGLIP | {"image_size": 32}, "scale_factor": 2},
        "Idefics3",
        {"size": {"longest_edge": 96}, "max_image_size": {"longest_edge": 32}, **_COLOURS},
        ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"],
        "<image>",
    ),
    "qwen3.5": Seeing(
        "qwen3_5",
        FAMILIES["qwen3.5"]
        | {
            "rope_parameters": {
                "rope_theta": 100,
                "partial_rotary_factor": 0.75,
                "mrope_section": [4, 3, 2],
            }
        },
        {
            "vision_config": _TOWER
            | {"depth": 2, "num_heads": 3, "num_position_embeddings": 49, "out_hidden_size": 90}
        },
        "Qwen2VL",
        {"patch_size": 4, "size": {"shortest_edge": 4096, "longest_edge": 6000}, **_COLOURS},
        ["<|image_pad|>", "<|vision_start|>", "<|vision_end|>"],
        "<|vision_start|><|image_pad|><|vision_end|>",
    ),
    "gemma3": Seeing(
        "gemma3",
        FAMILIES["gemma3"],
        {
            "vision_config": _SIGLIP | {"image_size": 128, "vision_use_head": False},
            "mm_tokens_per_image": 64,
        },
        "Gemma3",
        {"size": {"height": 128, "width": 128}, **_COLOURS},
        ["<image_soft_token>", "<start_of_image>", "<end_of_image>"],
        "<start_of_image>",
    ),
    "gemma4": Seeing(
        "gemma4",
        FAMILIES["gemma4"] | {"use_bidirectional_attention": "vision"},
        {"vision_config": _GEMMA4 | {"standardize": True}},
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        _GEMMA4_TOKENS,
        "<|image|>",
    ),
    "small gemma4": Seeing(
        "gemma4",
        FAMILIES["small gemma4"] | {"pad_token_id": 7},
        {"vision_config": _GEMMA4 | {"use_clipped_linears": True, "num_key_value_heads": 1}},
        "Gemma4",
        {"patch_size": 4, "max_soft_tokens": 70},
        _GEMMA4_TOKENS,
        "<|image|>",
    ),
}


def photograph(name="china", size=None):
    """scikit-learn has two: a temple and a flower."""
    image = Image.fromarray(load_sample_image(f"{name}.jpg"))
    return image.resize(size) if size else image


def rendered(text, size):
    image = Image.new("RGB", size, "white")
    ImageDraw.Draw(image).text((20, 20), text, fill="black", font_size=min(size) // 4)
    return image


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(picture):
    file = picture if isinstance(picture, bytes) else saved(picture)
    return f"data:image/png;base64,{b64encode(file).decode()}"


def asking(*parts):
    """A user's message, for transformers and for `LLM`."""
    content = [
        {"type": "text", "text": each}
        if isinstance(each, str)
        else {"type": "image", "image": each}
        for each in parts
    ]
    return {"role": "user", "content": content}


def _image_processor(case):
    return getattr(transformers, f"{case.processor}ImageProcessorPil")(**deepcopy(case.settings))


def write_seeing(folder, name):
    torch.manual_seed(0)
    case = SEEING[name]
    text = deepcopy(AWKWARD | case.text)
    text["model_type"] = family = text.pop("family")
    token = "image_token_index" if name == "gemma3" else "image_token_id"
    fields = {"text_config": text, token: _FIRST_ADDED, **deepcopy(case.fields)}
    config = transformers.AutoConfig.for_model(case.model_type, **fields)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    randomise(model, family)
    for own, weight in model.named_parameters():
        if weight.ndim > 3:
            weight.data.normal_(0, weight[0].numel() ** -0.5)
        elif "pos" in own and weight.ndim > 1:
            weight.data.normal_(0, 0.5)
    for own, buffer in model.named_buffers():
        if own.endswith(("put_min", "put_max")):
            buffer.uniform_(1, 2).mul_(1 if own.endswith("max") else -1)
        elif own.endswith(("std_bias", "std_scale")):
            buffer.normal_(1, 3 if own.endswith("bias") else 0.3)
    model.save_pretrained(folder)
    _image_processor(case).save_pretrained(folder)
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens(case.tokens)
    write_tokenizer(folder, tokenizer)
    template = _TEMPLATE.replace("IMAGE", case.in_template)
    edit_json(folder / "tokenizer_config.json", chat_template=template)
    return folder


def oracle_inputs(folder, name, messages):
    """The processors of Qwen and Gemma 4 need torchvision, so each one's expansion is done here."""
    case, tokenizer = SEEING[name], transformers.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images = [part["image"] for each in messages for part in each["content"] if "image" in part]
    if name == "idefics3":
        processor = transformers.Idefics3Processor(_image_processor(case), tokenizer, 16)
        return processor(text=text, images=[images], add_special_tokens=False, return_tensors="pt")
    inputs = dict(_image_processor(case)(images, return_tensors="pt"))
    row, opener, closer = case.tokens
    counts = inputs.pop("num_soft_tokens_per_image", [64] * len(images))
    if name == "qwen3.5":
        counts = inputs["image_grid_thw"].prod(1) // 4
    gap = "\n\n" * (name == "gemma3")
    first, *rest = text.split(case.in_template)
    text = first + "".join(
        f"{gap}{opener}{row * int(count)}{closer}{gap}{after}"
        for count, after in zip(counts, rest, strict=True)
    )
    ids = tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    inputs.pop("num_crops", None)
    kinds = "token_type_ids" if name == "gemma3" else "mm_token_type_ids"
    return inputs | {"input_ids": ids, kinds: (ids == _FIRST_ADDED).long()}


def reply_errors(model, inputs, result):
    """Of the logprobs that `LLM` listed for each token of its reply."""
    assert result.prompt_token_ids == inputs["input_ids"][0].tolist()
    (reply,) = result.outputs
    inputs, more = dict(inputs), torch.tensor([reply.token_ids])
    inputs.pop("attention_mask", None)
    inputs["input_ids"] = torch.cat([inputs["input_ids"], more], 1)
    for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
        inputs[name] = torch.cat([inputs[name], 0 * more], 1)
    with torch.no_grad():
        expected = log_softmax(model(**inputs).logits[0, -len(reply.token_ids) - 1 : -1].numpy())
    rows = zip(expected, reply.logprobs, strict=True)
    return np.array(
        [entry.logprob - row[token] for row, top in rows for token, entry in top.items()]
    )
