"""How far a model's next-token distributions are from those of transformers in fp32."""

import argparse
import heapq
import inspect
from pydoc_data.topics import topics

import numpy as np
from numpy.typing import NDArray

from headway.assembly.model import Model
from headway.backends.cpu._native import LOGIT_ROWS
from headway.core.sampling import SamplingParams
from headway.core.sequence import Sequence
from headway.core.step import Chunk
from headway.models.state import pages_for

Logits = NDArray[np.float32]

PASSAGE_TOKENS = 576


def passages(model: str) -> list[list[int]]:
    """Two of prose from Python's manual and two of its code, which every installation has."""
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    texts = [topics["objects"], topics["naming"], inspect.getsource(argparse.HelpFormatter)]
    texts.append(inspect.getsource(heapq.merge) + inspect.getsource(heapq.nsmallest))
    return [tokenizer(text).input_ids[:PASSAGE_TOKENS] for text in texts]


def oracle_logits(model: str, texts: list[list[int]]) -> list[Logits]:
    import torch
    import transformers

    oracle = transformers.AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.float32, experts_implementation="eager"
    )
    with torch.no_grad():
        return [oracle(torch.tensor([tokens])).logits[0].numpy() for tokens in texts]


def headway_logits(model: Model, tokens: list[int]) -> Logits:
    """Drives the executor directly, since no public call returns a whole distribution."""
    executor, block_size = model.engine.executor, model.engine.scheduler.config.block_size
    sequence = Sequence("", [*tokens, 0], len(tokens) + 1, SamplingParams(prompt_logprobs=0))
    sequence.slot = 0
    sequence.pages = sequence.window_pages = list(range(pages_for(len(tokens), block_size)))
    rows = []
    for start in range(0, len(tokens), LOGIT_ROWS):
        end = min(start + LOGIT_ROWS, len(tokens))
        executor.run([Chunk(sequence, start, end)])
        rows.append(executor.last_logits().reshape(end - start, -1))
        sequence.next_output = end
    return np.concatenate(rows)


def log_softmax(logits: Logits) -> Logits:
    shifted = logits - logits.max(axis=-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=-1, keepdims=True))


def mean_kl(expected: list[Logits], actual: list[Logits]) -> float:
    total = 0.0
    for p, q in zip(map(log_softmax, expected), map(log_softmax, actual), strict=True):
        total += float((np.exp(p) * (p - q)).sum(dtype=np.float64))
    return total / sum(map(len, expected))
