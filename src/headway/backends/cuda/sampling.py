"""Draws and scores tokens on the device, without waiting for it."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from headway.backends.cuda.device import Device
from headway.core.sampling import GREEDY_BELOW, uniform
from headway.core.sequence import Sequence
from headway.core.step import NO_TOKEN, Output, StepPlan

# Ranking more than this many tokens costs as much as sorting them all.
_MOST_RANKED = 1024


class Wanted(NamedTuple):
    """One output: the token to score, or else the sequence to draw one for."""

    token: int
    draws_for: Sequence | None
    top_logprobs: int | None


def outputs_wanted(plan: StepPlan) -> list[Wanted]:
    wanted = []
    for chunk in plan:
        top = chunk.top_logprobs
        wanted += [Wanted(token, None, top) for token in chunk.targets]
        if chunk.draws:
            wanted.append(Wanted(0, chunk.sequence, top))
    return wanted


def sample(logits: Tensor, wanted: list[Wanted], listed: int | None, device: Device) -> Tensor:
    """A row of floats for each output: its token; and if any logprobs are `listed`, its logprob,
    then the best tokens, then theirs."""
    scores = logits.float()
    logprobs = None if listed is None else scores.log_softmax(1)
    draws = {row: each.draws_for for row, each in enumerate(wanted) if each.draws_for}
    _adjust(scores, draws, device)
    _mask(scores, {row: s.allowed for row, s in draws.items() if s.allowed}, device)
    best, tokens = scores.max(1)
    random = {
        row: sequence
        for row, sequence in draws.items()
        if sequence.params.temperature >= GREEDY_BELOW and sequence.params.top_k != 1
    }
    if len(random) == len(wanted):
        tokens = _draw(scores.sub_(best[:, None]), list(random.values()), device)
    elif random:
        rows = device.upload(list(random), torch.int64)
        tokens[rows] = _draw(scores[rows] - best[rows, None], list(random.values()), device)
    if len(draws) < len(wanted):
        given = device.upload(
            [-1 if each.draws_for else each.token for each in wanted], torch.int64
        )
        tokens = torch.where(given < 0, tokens, given)
    columns = [torch.where(best.isfinite(), tokens, NO_TOKEN)[:, None]]
    if logprobs is not None and listed is not None:
        top = logprobs.topk(min(listed, logprobs.shape[1]))
        columns += [logprobs.gather(1, tokens[:, None]), top.indices, top.values]
    return torch.cat([column.float() for column in columns], 1)


def read_output(row: list[float], wanted: Wanted) -> Output:
    if wanted.top_logprobs is None:
        return Output(int(row[0]), 0.0, [])
    middle = len(row) // 2 + 1
    top = list(zip(map(int, row[2:middle]), row[middle:], strict=True))
    return Output(int(row[0]), row[1], top[: wanted.top_logprobs])


def _adjust(scores: Tensor, draws: dict[int, Sequence], device: Device) -> None:
    """Biases, penalties and bans, which touch only the tokens that they name."""
    edits = []
    for row, sequence in draws.items():
        params, banned = sequence.params, list(sequence.banned_ids)
        if not (params.has_penalties or params.logit_bias or banned):
            continue
        seen = np.array(sequence.tokens if params.has_penalties else [], dtype=int)
        tokens = np.union1d(seen, np.array([*params.logit_bias, *banned], dtype=int))
        bias, divisor = np.zeros(len(tokens)), np.ones(len(tokens))
        bias[tokens.searchsorted(list(params.logit_bias))] = list(params.logit_bias.values())
        places = tokens.searchsorted(seen)
        divisor[places] = params.repetition_penalty
        uses = np.bincount(places[sequence.prompt_length :], minlength=len(tokens))
        penalty = np.where(uses, params.frequency_penalty * uses + params.presence_penalty, 0.0)
        penalty[tokens.searchsorted(banned)] = np.inf
        edits.append(np.stack([np.full(len(tokens), row), tokens, bias, divisor, penalty]))
    if edits:
        rows, columns, biases, divisors, penalties = device.upload(np.hstack(edits), torch.float32)
        at = rows.long(), columns.long()
        x = scores[at] + biases
        scores[at] = torch.where(x > 0, x / divisors, x * divisors) - penalties


def _mask(scores: Tensor, allowed: dict[int, bytes], device: Device) -> None:
    """The masks travel as bits, and are spread out on the device."""
    if not allowed:
        return
    rows = device.upload(list(allowed), torch.int64)
    packed = np.stack([np.frombuffer(mask, np.uint8) for mask in allowed.values()])
    places = torch.arange(8, dtype=torch.uint8, device=scores.device)
    bits = (device.upload(packed, torch.uint8)[:, :, None] >> places & 1).flatten(1)
    scores[rows] = scores[rows].masked_fill_(bits[:, : scores.shape[1]] == 0, -torch.inf)


def _draw(scores: Tensor, sequences: list[Sequence], device: Device) -> Tensor:
    """`scores` are relative to each row's best."""
    vocabulary = scores.shape[1]
    settings = [
        (
            s.params.temperature,
            s.params.min_p,
            s.params.top_p,
            s.params.top_k if 0 < s.params.top_k < vocabulary else vocabulary,
            uniform(s.random_key, len(s.tokens)),
        )
        for s in sequences
    ]
    temperature, min_p, top_p, top_k, luck = device.upload(settings, torch.float64).T[:, :, None]
    weights = scores.div_(temperature.float()).exp_()
    if any(s.params.min_p for s in sequences):
        weights.masked_fill_(weights < min_p.float(), 0)
    if depths := [k for _, _, p, k, _ in settings if p < 1 or k < vocabulary]:
        depth = max(depths)
        # Tokens that tie with the kth are kept, so some beyond it are ranked too.
        count = min(2 * depth, vocabulary) if depth <= _MOST_RANKED else vocabulary
        ranked = weights.topk(count).values
        floor = ranked.gather(1, top_k.long().clamp(max=depth) - 1) * (top_k < vocabulary)
        mass = ranked.masked_fill_(ranked < floor, 0).cumsum(1, dtype=torch.float64)
        last = torch.searchsorted(mass, top_p * mass[:, -1:]).clamp(max=ranked.shape[1] - 1)
        weights.masked_fill_(weights < torch.where(top_p < 1, ranked.gather(1, last), floor), 0)
    mass = weights.cumsum(1, dtype=torch.float64)
    return torch.searchsorted(mass, luck * mass[:, -1:], right=True)[:, 0].clamp(max=vocabulary - 1)
