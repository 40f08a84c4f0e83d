"""The comparison passes right kernels at every precision, and fails wrong ones."""

import math
from functools import cache

import numpy as np
import pytest

from headway.backends.cpu.executor import CpuExecutor
from headway.backends.reference.executor import ReferenceExecutor
from headway.check import steps
from headway.check.compare import compare
from headway.check.expected import Rounding, expected_logits
from headway.check.shortened import CONTEXT, Shortened
from headway.config.limits import scheduler_config
from headway.config.options import Options
from headway.core.step import NO_TOKEN
from headway.loader.check import compare_kernels
from headway.loader.cpu import CpuBackend
from headway.models import ops
from headway.models.families import build_program
from headway.models.footprint import Footprint
from headway.weights.source import find_model, open_checkpoint
from tests.support.checkpoints import FAMILIES, SMOL, SMOL_360M, write_checkpoint
from tests.support.faults import FAULTS, plant

PRECISIONS = [{}, {"quantization": "int8", "kv_cache_dtype": "int8"}, {"quantization": "int4"}]
USUAL = ["llama", *sorted({family for family, _, _ in FAULTS.values()} - {"llama"})]


def shortened(name):
    checkpoint = open_checkpoint(find_model(str(name)))
    return Shortened(build_program(checkpoint.config), checkpoint)


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    @cache
    def make(family):
        folder = tmp_path_factory.mktemp("model")
        return shortened(write_checkpoint(folder, **FAMILIES.get(family, {})))

    return make


def failures(model, **options):
    findings = compare_kernels(Options(device="cpu", threads=1, **options), model)
    assert len(findings) == 4
    return [finding.case for finding in findings if not finding.passed]


@pytest.mark.parametrize(
    "family",
    [*USUAL, *(pytest.param(n, marks=pytest.mark.slow) for n in FAMILIES if n not in USUAL)],
)
def test_no_precision_raises_a_false_alarm(model_of, family):
    assert [failures(model_of(family), **options) for options in PRECISIONS] == [[]] * 3


@pytest.mark.parametrize("name", [SMOL, pytest.param(SMOL_360M, marks=pytest.mark.slow)])
def test_on_real_weights_it_passes_right_kernels_and_fails_wrong_ones(name, monkeypatch):
    model = shortened(name)
    assert [failures(model, **options) for options in PRECISIONS] == [[]] * 3
    plant(monkeypatch, CpuBackend, "activation")
    assert all(failures(model, **options) for options in PRECISIONS[:2])


@pytest.mark.parametrize("fault", FAULTS)
def test_a_wrong_kernel_is_caught(model_of, monkeypatch, fault):
    plant(monkeypatch, CpuBackend, fault)
    model = model_of(FAULTS[fault][0])
    assert all(failures(model, **options) for options in PRECISIONS[:2])


def test_state_that_keeps_a_wrong_guess_fails_only_the_guesses(model_of, monkeypatch):
    run = CpuExecutor.run
    monkeypatch.setattr(CpuExecutor, "run", lambda self, step: run(self, step._replace(guesses=())))
    assert failures(model_of("qwen3.5")) == ["guesses"]


@pytest.mark.parametrize("change", [{"token": NO_TOKEN}, {"logprob": math.nan}])
def test_one_output_that_is_not_finite_is_enough(model_of, monkeypatch, change):
    run = CpuExecutor.run

    def run_wrongly(self, step):
        outputs = run(self, step)
        return [outputs[0]._replace(**change)] if step.starts == (145,) else outputs

    monkeypatch.setattr(CpuExecutor, "run", run_wrongly)
    assert failures(model_of("llama")) == ["decoding alone"]


@pytest.mark.parametrize("family", ["qwen3.5", "small gemma4", "glm experts"])
def test_the_expected_logits_are_the_reference_executors(model_of, family):
    model = model_of(family)
    footprint = Footprint.declared(model.program.cache_groups, "auto")
    limits = scheduler_config(Options(max_num_seqs=4), footprint, CONTEXT, 2**40)
    executor = ReferenceExecutor(model.program, model, limits.block_size)
    findings = compare(executor, limits, model, Rounding(0.01, True), with_guesses=True)
    assert max(finding.worst_error for finding in findings) < 1e-4


def test_rounding_seldom_changes_a_choice_of_experts_that_is_called_firm(model_of):
    model = model_of("experts")
    texts = steps.texts_for(steps.cases(True), model.program.vocab_size)
    logits, _, is_firm = expected_logits(model.program, model, texts, Rounding(0.01, False))
    other = expected_logits(model.program, model, texts, Rounding(0.02, False)).rounded_logits
    errors = np.abs(other - logits).mean(axis=1)
    is_rerouted = errors > 3 * np.median(errors)
    assert is_firm.mean() > 0.4
    assert is_rerouted.any()
    assert not (is_rerouted & is_firm).any()


def test_a_large_mixture_shrinks_to_one_block_of_each_kind(tmp_path):
    layers = {"num_hidden_layers": 8, "layer_types": ["linear_attention", "full_attention"] * 4}
    fields = FAMILIES["qwen3.5 experts"] | layers | {"num_experts": 40, "vocab_size": 9000}
    model = shortened(write_checkpoint(tmp_path, **fields))
    kinds = [type(op) for op in model.program.ops]
    mixing = [kind for kind in kinds if kind in (ops.DeltaRule, ops.Attention, ops.Experts)]
    assert mixing == [ops.DeltaRule, ops.Attention, ops.Experts]
    assert set(kinds) == set(map(type, build_program(model.config).ops))
    assert (model.program.head.outputs, model.program.routed_share) == (2048, 2 / 6)
    assert failures(model) == []


def test_fewer_experts_still_fall_into_groups(tmp_path):
    fields = FAMILIES["deepseek experts"] | {"n_routed_experts": 32}
    model = shortened(write_checkpoint(tmp_path, **fields))
    (route,) = [op for op in model.program.ops if isinstance(op, ops.Route)]
    assert (route.scores.width, route.groups, route.chosen_groups) == (8, 2, 1)
    assert failures(model) == []
