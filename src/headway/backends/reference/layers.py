"""The arithmetic of the ops, by their definitions."""

import numpy as np
from numpy.typing import NDArray

from headway.models import ops

Floats = NDArray[np.float32]


def sigmoid(x: Floats) -> Floats:
    result: Floats = (1 + np.tanh(x / 2)) / 2
    return result


def gated(both: Floats, activation: str = "silu") -> Floats:
    gate, up = np.split(both, 2, axis=-1)
    inner = gate if activation == "silu" else (8 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)
    product: Floats = gate * sigmoid(inner) * up
    return product


def rms_norm(x: Floats, gain: Floats, epsilon: float) -> Floats:
    normed: Floats = x / np.sqrt((x * x).mean(axis=-1, keepdims=True) + epsilon) * gain
    return normed


def softmax(x: Floats) -> Floats:
    weights: Floats = np.exp(x - x.max(axis=-1, keepdims=True))
    weights /= weights.sum(axis=-1, keepdims=True)
    return weights


def rotate(heads: Floats, positions: NDArray[np.int_], rotary: ops.Rotary) -> Floats:
    pairs = len(rotary.frequencies)
    angles = positions.astype(np.float32)[:, None, None] * np.array(rotary.frequencies, np.float32)
    low, high, rest = np.split(heads, [pairs, 2 * pairs], axis=-1)
    cos, sin = rotary.scale * np.cos(angles), rotary.scale * np.sin(angles)
    return np.concatenate([low * cos - high * sin, high * cos + low * sin, rest], axis=-1)


def convolve(history: Floats | None, row: Floats, weights: Floats) -> tuple[Floats, Floats]:
    """One token. Returns the new history and the output."""
    channels, _, taps = weights.shape
    past = np.zeros((taps - 1, channels), np.float32) if history is None else history
    inputs = np.vstack([past, row[:channels]])
    total = (inputs * weights[:, 0].T).sum(axis=0)
    return inputs[1:], total * sigmoid(total)


def delta_rule(
    state: Floats | None, op: ops.DeltaRule, mixed: Floats, decay: Floats, strength: Floats
) -> tuple[Floats, Floats]:
    """One token. Returns the new state, as heads by keys by values, and what the query reads."""
    heads, split = len(decay), 2 * op.key_heads * op.key_dim
    both = mixed[:split].reshape(2, op.key_heads, -1).repeat(heads // op.key_heads, axis=1)
    query, key = both / np.sqrt((both * both).sum(axis=-1, keepdims=True) + 1e-6)
    value = mixed[split:].reshape(heads, -1)
    if state is None:
        state = np.zeros((*key.shape, value.shape[1]), np.float32)
    state = state * decay[:, None, None]
    change = (value - np.einsum("hk,hkv->hv", key, state)) * strength[:, None]
    state = state + key[:, :, None] * change[:, None, :]
    return state, np.einsum("hk,hkv->hv", query, state) / op.key_dim**0.5
