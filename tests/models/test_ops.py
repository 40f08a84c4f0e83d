"""Ops in any order give the reference's result, and what a back end cannot honour is refused."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from torch import cat

from headway import SamplingParams
from headway.backends.cpu import _native
from headway.backends.cpu.lowering import lower
from headway.backends.cpu.packing import Packing
from headway.backends.cuda.support import require_supported
from headway.backends.fusion import fuse
from headway.backends.reference.executor import ReferenceExecutor
from headway.core.errors import ModelError
from headway.models import ops
from headway.models.families import build_program
from headway.models.state import KvGroup, KvState, RecurrentGroup, RecurrentState
from headway.weights.source import open_checkpoint
from tests.support.checkpoints import FAMILIES, WINDOW, write_checkpoint
from tests.support.engines import native, prompt_logprobs, random_prompt, reference
from tests.support.programs import EDITS, each, edit_programs

PROMPT = random_prompt(70)


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    return cache(lambda name: write_checkpoint(tmp_path_factory.mktemp("ops"), **FAMILIES[name]))


def program_of(folder, edit=list):
    program = build_program(open_checkpoint(folder).config)
    return replace(program, ops=tuple(edit(list(program.ops))))


def scores(llm):
    return prompt_logprobs(llm.generate(PROMPT, SamplingParams(max_tokens=0, prompt_logprobs=0))[0])


@pytest.mark.parametrize("name", ["qwen2", "gemma3", "qwen3.5", "experts"])
def test_a_family_pays_no_pass_of_its_own_for_a_norm_rotation_or_gate(folder_of, name):
    program = program_of(folder_of(name))
    small = ops.HeadNorm | ops.Rotate | ops.Activate | ops.Gate
    assert any(isinstance(op, small) for op in program.ops)
    assert not any(isinstance(op, small) for op in fuse(program).ops)


@pytest.mark.parametrize("name", EDITS)
def test_another_order_or_omission_runs_as_written(folder_of, monkeypatch, name):
    family, edit = EDITS[name]
    folder = folder_of(family)
    unedited = scores(native(folder))
    edit_programs(monkeypatch, edit)
    expected = scores(reference(folder))
    assert np.abs(unedited - expected).mean() > 0.04
    for instruction_set in _native.instruction_sets():
        monkeypatch.setenv("HEADWAY_ISA", instruction_set)
        whole = scores(native(folder, threads=1))
        assert np.abs(whole - expected).mean() < 0.02, instruction_set
    assert (scores(native(folder, threads=3, max_num_batched_tokens=13)) == whole).all()


def test_one_tensor_may_hold_the_gate_and_the_up(tiny_copy, monkeypatch):
    expected = scores(native(tiny_copy))
    weights = load_file(tiny_copy / "model.safetensors")
    for name in [name for name in weights if name.endswith("gate_proj.weight")]:
        weights[name] = cat([weights[name], weights.pop(name.replace("gate_", "up_"))])
    save_file(weights, tiny_copy / "model.safetensors")

    def join(op):
        if op.matrix.role is not ops.Role.GATE_UP:
            return [op]
        both = replace(op.matrix.parts[0], shape=(op.matrix.outputs, op.matrix.inputs))
        return [replace(op, matrix=replace(op.matrix, parts=(both,)))]

    edit_programs(monkeypatch, each(ops.Linear, join))
    assert (scores(native(tiny_copy)) == expected).all()


@dataclass(frozen=True)
class Softcap(ops.Op):
    view: ops.View


@dataclass(frozen=True)
class InterleavedRotary(ops.Rotary):
    interleaved: bool = False


def on_the_cpu(program, checkpoint):
    lower(Packing(program, checkpoint, "none", "portable"))


BACKENDS = {
    "cpu": on_the_cpu,
    "cuda": lambda program, checkpoint: require_supported(program),
    "reference": lambda program, checkpoint: ReferenceExecutor(program, checkpoint, 16),
}
UNKNOWN = {
    "Softcap: the op": each(ops.Attention, lambda op: [Softcap(op.keys), op]),
    "the field .*interleaved": each(
        ops.Rotate, lambda op: [replace(op, rotary=InterleavedRotary((1.0,), interleaved=True))]
    ),
    "Gate: .*relu": each(ops.Gate, lambda op: [replace(op, activation="relu")]),
}


@pytest.mark.parametrize("named", UNKNOWN)
@pytest.mark.parametrize("backend", BACKENDS)
def test_an_unknown_op_or_field_is_refused_by_name(tiny, backend, named):
    with pytest.raises(ModelError, match=f"the {backend} back end .*{named}.* not implemented"):
        BACKENDS[backend](program_of(tiny, UNKNOWN[named]), open_checkpoint(tiny))


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("granite hybrid", "SelectiveScan"),
        ("nemotron-h", "SelectiveScan"),
        ("latent", "HeadLinear"),
    ],
)
def test_the_gpu_names_what_it_lacks_for_a_family(folder_of, name, cause):
    with pytest.raises(ModelError, match=f"the cuda back end .*{cause}"):
        require_supported(program_of(folder_of(name)))


def test_equal_declarations_form_a_cache_group(folder_of):
    full = KvGroup(KvState(2, 24), layers=1)
    sliding = KvGroup(KvState(2, 24, window=WINDOW), layers=3)
    assert program_of(folder_of("gemma3")).cache_groups == (full, sliding)
    delta_net = RecurrentState((3, 2 * 2 * 21 + 6 * 38)), RecurrentState((6, 21, 38))
    assert program_of(folder_of("qwen3.5")).cache_groups == (full, RecurrentGroup(2 * delta_net))
