"""Measures the peak memory of masked attention and its backward pass, at two lengths.

The second length is four times the first. Flash attention then needs four times the memory, and
attention that stores its scores needs nearly sixteen times.
"""

from __future__ import annotations

import math

import numpy as np

import polytape as pt
from benchmarks.checks import relative_error
from benchmarks.device_lock import DeviceLock
from benchmarks.pool import Result
from benchmarks.problems import Store
from benchmarks.seeded import normal, padding_mask
from polytape.nn import functional as F

_BATCH, _HEADS, _DEPTH = 2, 4, 64
_LENGTHS = 1024, 4096
_TOLERANCE = 4e-3  # The weights and their gradients may be rounded to float16.


def attention_memory(device: str, store: Store, lock: DeviceLock) -> Result:
    lengths = [length // store.shrink for length in _LENGTHS]
    return {"lengths": lengths, "peak_bytes": [_peak_bytes(device, length) for length in lengths]}


def _peak_bytes(device: str, length: int) -> int:
    rng = np.random.default_rng(0)
    arrays = [normal(rng, _BATCH, _HEADS, length, _DEPTH).astype(np.float16) for _ in range(4)]
    mask = padding_mask(rng, _BATCH, length)
    # Without autotuning, whose scratch memory would be counted.
    with pt.Engine(device, strict=True, tune="off") as engine:
        found = pt.jit(_gradients)(*map(pt.asarray, (*arrays, mask[:, None, None])))
        padded = mask.sum(1).argmin()
        checked = np.stack([x.numpy()[padded, -1] for x in found]).astype(np.float64)
        peak = engine.memory().peak_bytes
    q, k, v, upstream = (x[padded, -1].astype(np.float64) for x in arrays)
    relative_error("the gradient", checked, _expected(q, k, v, upstream, mask[padded]), _TOLERANCE)
    return peak


def _gradients(
    q: pt.Tensor, k: pt.Tensor, v: pt.Tensor, upstream: pt.Tensor, mask: pt.Tensor
) -> tuple[pt.Tensor, ...]:
    def loss(q: pt.Tensor, k: pt.Tensor, v: pt.Tensor) -> pt.Tensor:
        return pt.sum(F.scaled_dot_product_attention(q, k, v, mask) * upstream)

    return pt.grad(loss, (0, 1, 2))(q, k, v)


def _expected(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, upstream: np.ndarray, mask: np.ndarray
) -> np.ndarray:
    """Return the gradients of one head's queries, keys and values."""
    weights = np.exp(q @ k.T / math.sqrt(_DEPTH)) * mask
    weights /= weights.sum(1, keepdims=True)
    of_weights = upstream @ v.T
    of_scores = weights * (of_weights - (weights * of_weights).sum(1, keepdims=True))
    of_scores /= math.sqrt(_DEPTH)
    return np.stack([of_scores @ k, of_scores.T @ q, weights.T @ upstream])
