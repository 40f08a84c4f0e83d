"""`headway size` is right, or says that it guesses: for every type, and for quantised configs."""

import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import save_file
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from headway.core.errors import HeadwayError
from headway.models.estimate import _KNOWN
from headway.models.families import FAMILIES
from headway.sizing.describe import read_spec
from tests.models.test_real_configs import CONFIGS, cache_bytes, model_in_transformers
from tests.planning.test_size import LLAMA_8B
from tests.support.commands import as_json, printed

CONTEXT = 5000
LAYERS, TABLE = 6_979_321_856, 128_256 * 4096


def assert_right_or_marked(path):
    """Returns whether it was right."""
    try:
        spec = read_spec(str(path))
    except HeadwayError:
        return False
    if spec.doubts:
        return False
    if spec.task != "generate":
        config = transformers.AutoConfig.from_pretrained(path)
        with torch.device("meta"):
            model = transformers.AutoModel.from_config(config, add_pooling_layer=False)
        assert spec.parameters.total == pytest.approx(model.num_parameters(), rel=0.01)
        assert spec.footprint.held(CONTEXT).total == 0
        return True
    model = model_in_transformers(path)
    assert spec.parameters.total == pytest.approx(model.num_parameters(), rel=0.01)
    assert spec.footprint.held(CONTEXT).total == pytest.approx(
        cache_bytes(model, CONTEXT), rel=0.01
    )
    return True


@pytest.mark.slow
@pytest.mark.parametrize("model_type", MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
def test_the_default_config_of_every_type(tmp_path, model_type):
    try:
        with warnings.catch_warnings(action="ignore"):
            transformers.AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    except Exception:
        pytest.skip("transformers has no default config of this type")
    if model_type in ("granitemoehybrid", "lfm2_moe", "ministral"):
        with pytest.raises((TypeError, ValueError)):
            cache_bytes(model_in_transformers(tmp_path / "config.json"), 1)
        pytest.skip("transformers cannot run its own default config of this type")
    is_right = assert_right_or_marked(tmp_path / "config.json")
    assert is_right or model_type not in {*FAMILIES, *_KNOWN}


@pytest.mark.slow
@pytest.mark.parametrize("path", CONFIGS, ids=lambda path: path.stem)
def test_published_configs_as_they_are_and_saved_again(tmp_path, path):
    if assert_right_or_marked(path):
        model_in_transformers(path).config.save_pretrained(tmp_path)
        assert read_spec(str(tmp_path)).footprint == read_spec(str(path)).footprint


def size(tmp_path, *flags, **fields):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_8B | fields))
    return as_json("size", tmp_path, "--context", 10, "--memory", "80GB", *flags)


def test_a_guess_says_why(tmp_path):
    mixtral = {"model_type": "mixtral", "num_local_experts": 8}
    assert not size(tmp_path, **mixtral)["guess"]
    for fields, why in [
        ({"model_type": "novel"}, "does not know the architecture 'novel'"),
        (mixtral | {"shared_layers": 2}, "'shared_layers'"),
        (mixtral | {"num_key_value_heads": None}, "leaves num_key_value_heads to a default"),
        ({"hidden_act": "novel"}, "novel"),
    ]:
        sized = size(tmp_path, **fields)
        assert sized["guess"]
        assert why in sized["guess_because"][0]
    assert "These figures are a guess" in printed("size", tmp_path, "--memory", "80GB")


def test_an_unknown_types_weights_are_read_from_its_headers(tmp_path):
    shapes = {
        "embed.weight": (100, 8),
        "mlp.experts.up": (4, 32, 8),
        "visual.patch.weight": (64, 64),
    }
    tensors = {name: torch.zeros(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    sized = size(tmp_path, model_type="novel", num_experts=4, num_experts_per_tok=1)
    assert (sized["parameters"], sized["active_parameters"]) == (800 + 1024, 800 + 256)
    assert sized["weight_bytes"] == (tmp_path / "model.safetensors").stat().st_size - 2 * 64 * 64


def groups(bits, kind, size, **rest):
    weights = {"num_bits": bits, "type": kind, "group_size": size}
    return {"config_groups": {"group_0": {"weights": weights, "targets": ["Linear"]}}, **rest}


ATTENTION = 32 * 4096 * (2 * 4096 + 2 * 1024)


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ({"quant_method": "fp8"}, LAYERS),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, LAYERS * (4 + 20 / 128) / 8),
        ({"quant_method": "bitsandbytes", "load_in_4bit": True}, LAYERS * 4.5 / 8),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, LAYERS * 4.5 / 8),
        (
            groups(4, "float", 16, quant_method="modelopt", ignore=["lm_head", "*self_attn*"]),
            (LAYERS - ATTENTION) * 4.5 / 8 + 2 * ATTENTION,
        ),
        (
            groups(
                4,
                "int",
                32,
                quant_method="compressed-tensors",
                ignore=["lm_head", r"re:.*mlp\.(gate|up|down)_proj$"],
            ),
            ATTENTION * 4.5 / 8 + 2 * (LAYERS - ATTENTION),
        ),
    ],
)
def test_quantised_weights_are_counted_from_the_config(tmp_path, scheme, expected):
    sized = size(tmp_path, quantization_config=scheme)
    assert sized["weight_bytes"] == pytest.approx(expected + 2 * 2 * TABLE)
    assert not sized["guess"]


def test_modelopts_own_file_is_read_and_a_module_that_is_not_found_makes_a_guess(tmp_path):
    scheme = {"quant_algo": "FP8", "exclude_modules": ["lm_head", "backbone.layers.3.mixer"]}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps({"quantization": scheme}))
    sized = size(tmp_path)
    assert sized["weight_bytes"] == LAYERS + 2 * 2 * TABLE
    assert "backbone.layers.3.mixer" in sized["guess_because"][0]
