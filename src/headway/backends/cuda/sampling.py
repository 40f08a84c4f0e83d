"""Draws and scores tokens on the device, without waiting for it."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from headway.backends.cuda.device import Device
from headway.backends.cuda.kernels.draw import draw
from headway.backends.cuda.penalties import Penalties
from headway.backends.slots import OutputRow
from headway.core.sampling import GREEDY_BELOW
from headway.core.step import DRAW, NO_LOGPROBS, Output


def sample(
    logits: Tensor, outputs: list[OutputRow], listed: int, penalties: Penalties, device: Device
) -> Tensor:
    """A row of 32-bit words for each output: its token; and if any logprobs are `listed`, the best
    tokens, then its logprob and theirs."""
    scores = logits.float()
    logprobs = None if listed == NO_LOGPROBS else scores.log_softmax(1)
    draws = {row: output for row, output in enumerate(outputs) if output.target == DRAW}
    _bias(scores, draws, device)
    penalties.apply(scores, draws)
    _mask(scores, {row: each.mask for row, each in draws.items() if each.mask}, device)
    settings = np.array([_settings(output, scores.shape[1]) for output in outputs], np.float32)
    tokens = draw(scores, device.upload(settings, torch.float32))
    if len(draws) < len(outputs):
        targets = device.upload([output.target for output in outputs], torch.int32)
        tokens = torch.where((targets == DRAW) | (tokens < 0), tokens, targets)
    tokens = tokens[:, None]
    if logprobs is None:
        return tokens
    own = logprobs.gather(1, tokens.clamp(min=0).long())
    top = logprobs.topk(min(listed, logprobs.shape[1]))
    floats = torch.cat([own, top.values], 1).view(torch.int32)
    return torch.cat([tokens, top.indices.int(), floats], 1)


def read_outputs(words: NDArray[np.int32], outputs: list[OutputRow]) -> list[Output]:
    tokens = words[:, 0].tolist()
    results = [Output(token, 0.0, []) for token in tokens]
    for row, output in enumerate(outputs):
        if output.top_logprobs != NO_LOGPROBS:
            best, floats = np.split(words[row], 2)
            logprob, *theirs = floats.view(np.float32).tolist()
            top = list(zip(best[1:].tolist(), theirs, strict=True))
            results[row] = Output(tokens[row], logprob, top[: output.top_logprobs])
    return results


def _settings(output: OutputRow, vocabulary: int) -> tuple[float, ...]:
    params = output.slot.request.params
    if output.target != DRAW or params.temperature < GREEDY_BELOW or params.top_k == 1:
        return 0, 0, 0, 1, 0
    top_k = params.top_k if 0 < params.top_k < vocabulary else 0
    # In 32 bits, these could become infinity and zero.
    temperature, top_p = min(params.temperature, 1e30), max(params.top_p, 1e-30)
    return temperature, params.min_p, top_k, top_p, output.uniform


def _bias(scores: Tensor, draws: dict[int, OutputRow], device: Device) -> None:
    """Biases and bans, which touch only the tokens that they name."""
    edits: list[tuple[int, int, float]] = []
    for row, output in draws.items():
        biases = dict(output.slot.request.params.logit_bias)
        biases.update(dict.fromkeys(output.banned_ids, -np.inf))
        edits += [(row, token, bias) for token, bias in biases.items()]
    if edits:
        rows, tokens, amounts = device.upload(np.array(edits), torch.float32).T
        scores[rows.long(), tokens.long()] += amounts


def _mask(scores: Tensor, allowed: dict[int, bytes], device: Device) -> None:
    """The masks travel as bits, and are spread out on the device."""
    if not allowed:
        return
    rows = device.upload(list(allowed), torch.int64)
    packed = np.stack([np.frombuffer(mask, np.uint8) for mask in allowed.values()])
    places = torch.arange(8, dtype=torch.uint8, device=scores.device)
    bits = (device.upload(packed, torch.uint8)[:, :, None] >> places & 1).flatten(1)
    scores[rows] = scores[rows].masked_fill_(bits[:, : scores.shape[1]] == 0, -torch.inf)
