"""Choosing the next token, on the device."""

from __future__ import annotations

import math

import polytape as pt
from polytape.nn import functional as F

NO_TOKEN = -1


def adjusted(logits: pt.Tensor, rows: pt.Tensor) -> pt.Tensor:
    """With a bias added to each logit, and then a repetition penalty that lowers it."""
    scores, penalty = logits + rows[0], rows[1]
    return pt.where(scores < 0, scores * penalty, scores / penalty)


def choose(
    logits: pt.Tensor,
    seed: pt.Tensor,
    temperature: pt.Tensor | None = None,
    top_k: pt.Tensor | None = None,
    top_p: pt.Tensor | None = None,
    min_p: pt.Tensor | None = None,
) -> pt.Tensor:
    """The likeliest token or, with a temperature, one that is drawn. The seed moves on.

    If the largest logit is not finite, there is no distribution, and this gives `NO_TOKEN`.
    """
    scores, peak = logits, logits.max()
    if temperature is not None:
        scores = (logits - peak) / temperature
        if top_k is not None and top_p is not None:
            scores = pt.where(scores >= _least_kept(scores, top_k, top_p), scores, -math.inf)
        if min_p is not None:
            scores = pt.where(pt.exp(scores) >= min_p, scores, -math.inf)
        # With Gumbel's noise, each score is the largest as often as its softmax says.
        scores = scores - pt.log(-pt.log(pt.random.uniform(scores.shape, seed=seed)))
        seed.assign(seed + 1)
    return pt.where(pt.isfinite(peak), pt.argmax(scores).astype(pt.int32), NO_TOKEN)


def _least_kept(scores: pt.Tensor, top_k: pt.Tensor, top_p: pt.Tensor) -> pt.Tensor:
    """Of the `top_k` largest scores, the fewest are kept that have `top_p` of their probability."""
    ranked, ranks = pt.sort(scores, descending=True), pt.arange(len(scores))
    shares = F.softmax(pt.where(ranks < top_k, ranked, -math.inf))
    before = pt.cumulative_sum(shares) - shares
    kept = (ranks < top_k) & ((before < top_p) | (top_p >= 1)) | (ranks == 0)
    return pt.where(kept, ranked, math.inf).min()
