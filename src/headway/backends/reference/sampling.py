"""Sampling by its definition, with a full sort."""

import numpy as np
from numpy.typing import NDArray

from headway.core.sampling import GREEDY_BELOW, uniform
from headway.core.sequence import Sequence
from headway.core.step import Output


def describe(logits: NDArray[np.float32], token: int, top_logprobs: int | None) -> Output:
    if top_logprobs is None:
        return Output(token, 0.0, [])
    logprobs = logits - np.logaddexp.reduce(logits.astype(np.float64))
    best = np.argsort(-logprobs, kind="stable")[:top_logprobs]
    return Output(token, float(logprobs[token]), [(int(i), float(logprobs[i])) for i in best])


def draw(logits: NDArray[np.float32], sequence: Sequence) -> int:
    params, scores = sequence.params, logits.astype(np.float64)
    for token, bias in params.logit_bias.items():
        scores[token] += bias
    seen, penalty = np.unique(sequence.tokens), params.repetition_penalty
    scores[seen] = np.where(scores[seen] > 0, scores[seen] / penalty, scores[seen] * penalty)
    reply = np.array(sequence.tokens[sequence.prompt_length :], dtype=int)
    uses = np.bincount(reply, minlength=len(scores))
    scores -= params.frequency_penalty * uses + params.presence_penalty * (uses > 0)
    scores[list(sequence.banned_ids)] = -np.inf
    if sequence.allowed:
        allowed = np.unpackbits(np.frombuffer(sequence.allowed, np.uint8), bitorder="little")
        scores[allowed[: len(scores)] == 0] = -np.inf
    if params.temperature < GREEDY_BELOW or params.top_k == 1:
        return int(scores.argmax())

    weights = np.exp((scores - scores.max()) / params.temperature)
    weights[weights < params.min_p] = 0
    if 0 < params.top_k < len(weights):
        weights[weights < np.sort(weights)[-params.top_k]] = 0
    if params.top_p < 1:
        ranked = np.sort(weights)[::-1]
        weights[weights < ranked[np.searchsorted(ranked.cumsum(), params.top_p * ranked.sum())]] = 0
    cumulative = weights.cumsum()
    mass = uniform(sequence.random_key, len(sequence.tokens)) * cumulative[-1]
    return int(np.searchsorted(cumulative, mass, side="right"))
