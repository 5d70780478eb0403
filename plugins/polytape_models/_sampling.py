"""Samples the next token on the device."""

from __future__ import annotations

import math

import polytape as pt
from polytape.nn import functional as F

NO_TOKEN = -1


def apply_adjustments(logits: pt.Tensor, rows: pt.Tensor) -> pt.Tensor:
    """Add the biases in `rows[0]`, then apply the repetition penalties in `rows[1]`."""
    scores, penalty = logits + rows[0], rows[1]
    return pt.where(scores < 0, scores * penalty, scores / penalty)


def sample_token(
    logits: pt.Tensor,
    seed: pt.Tensor,
    temperature: pt.Tensor | None = None,
    top_k: pt.Tensor | None = None,
    top_p: pt.Tensor | None = None,
    min_p: pt.Tensor | None = None,
) -> pt.Tensor:
    """Return the most likely token or, with a temperature, sample one and advance the seed.

    If the largest logit is not finite there is no distribution, and the result is `NO_TOKEN`.
    """
    scores, peak = logits, logits.max()
    if temperature is not None:
        scores = (logits - peak) / temperature
        if top_k is not None and top_p is not None:
            scores = pt.where(scores >= _cutoff(scores, top_k, top_p), scores, -math.inf)
        if min_p is not None:
            scores = pt.where(pt.exp(scores) >= min_p, scores, -math.inf)
        # The Gumbel-max trick: the argmax of the noisy scores is a sample from their softmax.
        scores = scores - pt.log(-pt.log(pt.random.uniform(scores.shape, seed=seed)))
        seed.assign(seed + 1)
    return pt.where(pt.isfinite(peak), pt.argmax(scores).astype(pt.int32), NO_TOKEN)


def _cutoff(scores: pt.Tensor, top_k: pt.Tensor, top_p: pt.Tensor) -> pt.Tensor:
    """Return the lowest score that top-k filtering and then top-p filtering keep."""
    ranked, ranks = pt.sort(scores, descending=True), pt.arange(len(scores))
    probabilities = F.softmax(pt.where(ranks < top_k, ranked, -math.inf))
    mass_before = pt.cumulative_sum(probabilities) - probabilities
    kept = (ranks < top_k) & ((mass_before < top_p) | (top_p >= 1)) | (ranks == 0)
    return pt.where(kept, ranked, math.inf).min()
