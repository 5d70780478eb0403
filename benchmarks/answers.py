"""The correct results, in float64, of the workloads that are cheap to compute with NumPy."""

from __future__ import annotations

import math

import numpy as np

from benchmarks.inputs import CHROMA, DEVIATION, LUMA, MEAN, Inputs

CHECKED_STEPS = 5  # Enough to get past a peer's warm-up and into its CUDA graph.


def checked_rows(x: np.ndarray) -> np.ndarray:
    """Return all rows or, if there are many, a sample that includes the last.

    The stride is prime, so that the sample covers every position within a tile.
    """
    rows = x.reshape(-1, x.shape[-1])
    sample = rows[:: -61 if len(rows) > 2048 else 1]
    return sample.astype(np.complex128 if x.dtype.kind == "c" else np.float64)


def mlp_losses(given: Inputs) -> np.ndarray:
    x, labels, *initial = given.arrays
    params = [p.astype(np.float64) for p in initial]
    means, squares = ([np.zeros_like(p) for p in params] for _ in range(2))
    one_hot, losses = np.eye(len(params[-1]))[labels], []
    for step in range(1, CHECKED_STEPS + 1):
        activations = [x]
        for weight, bias in zip(params[::2], params[1::2], strict=True):
            logits = activations[-1] @ weight.T + bias
            activations.append(np.maximum(logits, 0))
        probabilities = np.exp(logits) / np.exp(logits).sum(1, keepdims=True)
        losses.append(-np.log((probabilities * one_hot).sum(1)).mean())
        upstream, grads = (probabilities - one_hot) / len(x), list[np.ndarray]()
        for weight, layer_input in zip(params[-2::-2], activations[-2::-1], strict=True):
            grads[:0] = upstream.T @ layer_input, upstream.sum(0)
            upstream = upstream @ weight * (layer_input > 0)
        for p, g, mean, square in zip(params, grads, means, squares, strict=True):
            mean += 0.1 * (g - mean)
            square += 0.001 * (g * g - square)
            denominator = np.sqrt(square / (1 - 0.999**step)) + 1e-8
            p -= 1e-3 * (0.01 * p + mean / (1 - 0.9**step) / denominator)
    return np.array(losses)


def matmul(given: Inputs) -> np.ndarray:
    a, b = given.arrays
    return checked_rows(a) @ b.astype(np.float64)


def matmul_gelu(given: Inputs) -> np.ndarray:
    x = matmul(given)
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def norm(given: Inputs) -> np.ndarray:
    x, bias, residual, scale, shift = given.arrays
    t = checked_rows(x) + bias
    h = t * (1 + np.tanh(math.sqrt(2 / math.pi) * (t + 0.044715 * t**3))) / 2
    h += checked_rows(residual)
    return (h - h.mean(1, keepdims=True)) / np.sqrt(h.var(1, keepdims=True) + 1e-5) * scale + shift


def attention(given: Inputs) -> np.ndarray:
    """Attend under the key-padding mask or, without one, causally."""
    q, k, v, *masks = given.arrays
    rows = []
    for number in checked_rows(np.arange(math.prod(q.shape[:3]))[:, None]).ravel():
        batch, head, query = np.unravel_index(int(number), q.shape[:3])
        seen = masks[0][batch, 0, 0] if masks else slice(query + 1)
        keys, values = (x[batch, head, seen].astype(np.float64) for x in (k, v))
        weights = np.exp(keys @ q[batch, head, query] / math.sqrt(q.shape[-1]))
        rows.append(weights @ values / weights.sum())
    return np.array(rows)


def sort(given: Inputs) -> np.ndarray:
    return np.sort(given.arrays[0])[None]


def cumsum(given: Inputs) -> np.ndarray:
    return np.cumsum(checked_rows(given.arrays[0]), axis=1)


def fft(given: Inputs) -> np.ndarray:
    return np.fft.fft(checked_rows(given.arrays[0]))


def frame(given: Inputs) -> np.ndarray:
    nv12 = given.arrays[0].astype(np.float64)
    height = len(nv12) * 2 // 3
    chroma = nv12[height:].reshape(height // 2, -1, 2).repeat(2, 0).repeat(2, 1) - 128
    rgb = np.clip(LUMA * (nv12[:height, :, None] - 16) + chroma @ np.transpose(CHROMA), 0, 255)
    for size in given.config:
        centres = (np.arange(size) + 0.5) * len(rgb) / size - 0.5
        below, fraction = centres.astype(int), centres[:, None, None] % 1
        rgb = (rgb[below] * (1 - fraction) + rgb[below + 1] * fraction).swapaxes(0, 1)
    return checked_rows(np.moveaxis((rgb - MEAN) / DEVIATION, 2, 0))
