"""No index from Python reaches a kernel unchecked."""

import numpy as np
import pytest
from safetensors.torch import load_file, save_file

from headway import SamplingParams
from headway.backends.cpu import _native
from headway.core.errors import EngineError
from tests.support.engines import engine_of, fingerprint, native

PLAIN = _native.Sampling(1, 0, 1, 0, 1, 0, 0, [])


def chunk(tokens=(5,), start=0, pages=(0,), targets=(), draw=None):
    return _native.Chunk(tokens, start, pages, targets, draw, -1, [], 0, -1, [])


BAD_CHUNKS = {
    "empty": chunk(tokens=[]),
    "negative token": chunk(tokens=[-1]),
    "token past the vocabulary": chunk(tokens=[301]),
    "target past the vocabulary": chunk(targets=[301]),
    "more targets than tokens": chunk(targets=[1, 2]),
    "negative start": chunk(start=-1),
    "huge start": chunk(start=2**31 - 1),
    "too few pages": chunk(start=16),
    "negative page": chunk(pages=[-1]),
    "page past the pool": chunk(pages=[10**6]),
    "banned token": chunk(draw=_native.Draw(PLAIN, 0.5, [301], [], 0, b"")),
    "token in the history": chunk(draw=_native.Draw(PLAIN, 0.5, [], [-4], 0, b"")),
    "short mask": chunk(draw=_native.Draw(PLAIN, 0.5, [], [], 0, bytes(37))),
    "random number": chunk(draw=_native.Draw(PLAIN, float("nan"), [], [], 0, b"")),
    "biased token": chunk(
        draw=_native.Draw(_native.Sampling(1, 0, 1, 0, 1, 0, 0, [(301, 1)]), 0.5, [], [], 0, b"")
    ),
}


@pytest.mark.parametrize("name", BAD_CHUNKS)
def test_a_bad_chunk_is_refused_and_the_next_step_runs(tiny, name):
    runner = engine_of(native(tiny)).executor._runner
    with pytest.raises(ValueError):
        runner.step([chunk(), BAD_CHUNKS[name]])
    assert runner.step([chunk(targets=[9])])[0][0] == 9


def test_a_program_that_would_read_out_of_bounds_is_refused():
    model = _native.Model("portable", 1, 1, 8, 0)
    narrow, wide = model.add_buffer(8), model.add_buffer(24)
    matrix, rotary = model.add_matrix(24, 8, _native.Format.f32, False), model.add_rotary([1.0], 1)
    rows = np.zeros((2, 32), np.uint8)
    for mistake in (
        lambda: model.pack(matrix, 23, False, rows, _native.Format.f32),
        lambda: model.pack(matrix, 0, False, rows, _native.Format.bf16),
        lambda: model.pack(matrix + 1, 0, False, rows, _native.Format.f32),
        lambda: model.embed(matrix, wide, 1),
        lambda: model.norm(narrow, narrow, [1.0], 1e-6, False),
        lambda: model.linear(wide, narrow, matrix, [], _native.Epilogue.store),
        lambda: model.linear(narrow, wide, matrix, [1.0], _native.Epilogue.store),
        lambda: model.attention(wide, narrow, True, 1, 1.0, rotary, False, [], [], 0),
        lambda: model.attention(wide, narrow, False, 2, 1.0, rotary, False, [], [], 0),
        lambda: model.attention(wide, narrow, False, 1, 1.0, rotary, False, [1.0], [1.0], 0),
        lambda: model.convolution(narrow, wide, [1.0] * 48),
        lambda: model.delta_rule(wide, wide, narrow, 1, 8, [1.0], [1.0], [1.0] * 8, 0),
        lambda: model.experts(narrow, narrow, narrow, wide, narrow, [matrix], [matrix], 1, True),
        lambda: model.add_rotary([1.0] * 5, 1),
        lambda: model.select([7]),
        lambda: _native.Runner(model, [1, 0, 0], 16, False),
    ):
        with pytest.raises(ValueError):
            mistake()


@pytest.mark.parametrize("formats", [{}, {"quantization": "int8", "kv_cache_dtype": "int8"}])
def test_a_request_that_meets_nan_fails_and_leaves_its_pages_harmless(tiny_copy, formats):
    weights = load_file(tiny_copy / "model.safetensors")
    weights["model.embed_tokens.weight"][200] = float("nan")
    save_file(weights, tiny_copy / "model.safetensors")
    llm = native(tiny_copy, enable_prefix_caching=False, **formats)
    params = SamplingParams(seed=1, logprobs=1, logit_bias={200: -100})
    before = fingerprint(llm.generate([5, 6], params)[0])
    with pytest.raises(EngineError, match="no finite logit"):
        llm.generate([200] * 40, params)
    assert fingerprint(llm.generate([5, 6], params)[0]) == before
