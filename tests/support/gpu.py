"""Engines on the cuda executor, and their distance from the reference."""

from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from headway import SamplingParams
from headway.backends.cuda.device import find_device
from headway.backends.cuda.formats import Formats
from headway.backends.cuda.matrices import Matrices
from headway.engine import warmup
from headway.models import ops
from headway.models.program import Program
from tests.support.checkpoints import FAMILIES
from tests.support.engines import engine_of, native, prompt_logprobs, reference

SCORED = SamplingParams(max_tokens=10, ignore_eos=True, logprobs=0, seed=3)
# The interpreter's time goes by the token and the head.
SMALL_HYBRID = FAMILIES["qwen3.5"] | {"linear_num_key_heads": 1, "linear_num_value_heads": 2}


def cuda(folder, **options):
    # The interpreter is so slow that the default budget would cut prompts to crumbs.
    small = {"max_num_seqs": 4, "max_num_batched_tokens": 77, "itl_budget_ms": 1e6}
    small["speculation"] = False  # Timing decides which rows guesses add.
    # Timing long contexts at start-up would take it longer than most tests.
    with patch.object(warmup, "_SHAPES", warmup._SHAPES[2:4]):
        return native(folder, device="cuda", **small | options)


def count_replays(llm):
    """The rows of each graph that is replayed for a step whose chunks are all single tokens."""
    graphs, sizes = engine_of(llm).executor.graphs.replays, []
    for shape, replay in graphs.items():
        if not shape.has_runs:
            graphs[shape] = lambda rows=shape.rows, replay=replay: sizes.append(rows) or replay()
    return sizes


def mean_error(folder, results, part):
    """The reference scores the text that was produced, so a different draw does not matter."""
    texts = [result.prompt_token_ids + result.outputs[0].token_ids for result in results]
    scored = reference(folder).generate(texts, SamplingParams(max_tokens=0, prompt_logprobs=0))
    errors = []
    for result, expected in zip(results, map(prompt_logprobs, scored), strict=True):
        split, (output,) = len(result.prompt_token_ids) - 1, result.outputs
        if part == "prompt":
            errors += list(prompt_logprobs(result) - expected[:split])
        else:
            pairs = zip(output.token_ids, output.logprobs, strict=True)
            errors += list([entry[token].logprob for token, entry in pairs] - expected[split:])
    return np.abs(errors).mean()


def load_stack(stored, is_gated=False, dtype=torch.bfloat16, device=None):
    """`stored` has the parts of each matrix."""
    tensors, stack = {}, []
    for parts in stored:
        named = {ops.Tensor(f"{len(stack)} {i}", part.shape): part for i, part in enumerate(parts)}
        tensors |= named
        stack.append(ops.Matrix(ops.Role.DOWN, tuple(named)))
    stack, checkpoint = tuple(stack), SimpleNamespace(tensor=tensors.get)
    program = Program((ops.Experts(None, None, None, None, stack, stack),), 1, 1)
    formats = Formats(program, checkpoint, "none")
    where = checkpoint, device or find_device(), dtype, lambda weights: None
    return Matrices(stack, formats.of[stack], is_gated, *where), formats


def assert_multiplies(tensor, expected, dtype):
    """Each weight is as near as 16 bits allow, and so is a product with each height of tile."""
    (matrices, formats), place = load_stack([[tensor]], dtype=dtype), find_device().place
    assert not formats.rounded_again
    assert matrices.size == formats.weight_bytes
    # The interpreter rounds toward zero, and a GPU rounds the scale and the offset too.
    precision = 2 * torch.finfo(dtype).eps
    tokens = torch.arange(len(expected), dtype=torch.int32, device=place).flip(0)
    weights = matrices.look_up(tokens, dtype, 1.0).flip(0).cpu().numpy()
    assert (abs(weights - expected) <= precision * abs(expected).max(1, keepdims=True)).all()
    for rows in (1, 20, 50, 130):
        source = torch.randn(rows, expected.shape[1], generator=torch.manual_seed(rows)).to(dtype)
        product = source.double().numpy() @ expected.T
        found = matrices.times(source.to(place), torch.float32).cpu().numpy()
        assert np.linalg.norm(found - product) < precision / 2 * np.linalg.norm(product)
    return matrices
