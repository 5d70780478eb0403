"""Attention and rotary position embeddings."""

from __future__ import annotations

import functools
from typing import Any, Literal

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_onnx._ops.conventions import along, onto, widened
from polytape_onnx._table import Operand, converts


def _with_heads(x: Tensor, heads: int | None) -> Tensor:
    """(batch, heads, length, features), from that or from (batch, length, all features)."""
    if x.ndim == 4 and heads in (None, 0, x.shape[1]):
        return x
    if x.ndim != 3 or not heads or x.shape[2] % heads:
        raise pt.ShapeError(
            f"{x.shape} does not split into {heads or 'an unknown number of'} heads"
        )
    return pt.moveaxis(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), 2, 1)


def _shaped_as(y: Tensor, x: Tensor) -> Tensor:
    """The inverse of `_with_heads` for `x`."""
    return y if x.ndim == 4 else pt.moveaxis(y, 1, 2).reshape(*x.shape[:2], y.shape[1] * y.shape[3])


@converts("Attention")
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int = 0,
    kv_num_heads: int | None = None,
    left_window_size: int = -1,
    q_num_heads: int | None = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    right_window_size: int = -1,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: np.dtype | None = None,
    outputs: int,
) -> tuple[Tensor, ...]:
    q = _with_heads(query, q_num_heads)
    k, v = _with_heads(key, kv_num_heads), _with_heads(value, kv_num_heads)
    offset: Any = 0 if lengths is None else along(lengths, 0, 4) - q.shape[2]
    if past_key is not None and past_value is not None and lengths is None:
        k, v = pt.concat([past_key, k], axis=2), pt.concat([past_value, v], axis=2)
        offset = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise pt.ArgumentError(
            "past_key and past_value come together, and without nonpad_kv_seqlen"
        )
    shape, scale = (*q.shape[:3], k.shape[2]), q.shape[3] ** -0.5 if scale is None else scale

    usual = softmax_precision is None or softmax_precision in (q.dtype, widened(q).dtype)
    fused = usual and outputs < 4 and softcap <= 0
    triangular = fused and bool(is_causal) and isinstance(offset, int) and offset == 0
    keys = pt.arange(shape[3])
    ahead = keys - (pt.arange(shape[2])[:, None] + offset)
    seen = [
        *[ahead <= 0] * (bool(is_causal) and not triangular),
        *[ahead <= min(right_window_size, 2**31 - 1)] * (right_window_size >= 0),
        *[-ahead <= min(left_window_size, 2**31 - 1)] * (left_window_size >= 0),
        *([] if lengths is None else [keys < along(lengths, 0, 4)]),
    ]
    mask = _combined(mask, seen, shape, q.dtype)
    if fused:
        y = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=triangular, scale=scale, enable_gqa=True
        )
        return _shaped_as(y, query), k, v
    spread_k, spread_v = (pt.repeat(widened(x), shape[1] // x.shape[1], axis=1) for x in (k, v))
    stages = _stages(widened(q) @ spread_k.mT * scale, mask, softcap, softmax_precision)
    y = (stages[-1] @ spread_v).astype(q.dtype)
    return _shaped_as(y, query), k, v, stages[qk_matmul_output_mode].astype(q.dtype)


def _combined(
    mask: Tensor | None, seen: list[Tensor], shape: tuple[int, ...], dtype: np.dtype
) -> Tensor | None:
    """One mask, of bools or to be added, for the model's own and these conditions."""
    if mask is None:
        return functools.reduce(pt.logical_and, seen) if seen else None
    mask, hidden = (mask, False) if mask.dtype == pt.bool else (mask.astype(dtype), -pt.inf)
    if mask.ndim and mask.shape[-1] < shape[3]:
        mask = F.pad(mask, (0, shape[3] - mask.shape[-1]), value=hidden)
    for condition in seen:
        mask = pt.where(condition, mask, hidden)
    return onto(mask, shape, "the mask")


def _stages(
    scores: Tensor, mask: Tensor | None, softcap: float, precision: np.dtype | None
) -> list[Tensor]:
    """The scores as they are, capped and masked, and their softmax."""
    masked = capped = pt.tanh(scores / softcap) * softcap if softcap > 0 else scores
    if mask is not None:
        masked = pt.where(mask, capped, -pt.inf) if mask.dtype == pt.bool else capped + mask
    weights = F.softmax(masked.astype(precision or masked.dtype)).astype(scores.dtype)
    return [
        scores,
        capped,
        masked,
        pt.where((masked == -pt.inf).all(-1, keepdims=True), 0, weights),
    ]


@converts("RotaryEmbedding")
def rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Operand | None = None,
    *,
    interleaved: int = 0,
    num_heads: int | None = None,
    rotary_embedding_dim: int = 0,
) -> Tensor:
    wide = widened(_with_heads(x, num_heads if x.ndim == 3 else None))
    size = rotary_embedding_dim or wide.shape[3]
    cos, sin = ((y if positions is None else y[positions])[:, None] for y in (cos, sin))
    if cos.ndim != 4 or 2 * cos.shape[3] != size or sin.shape != cos.shape:
        raise pt.ShapeError(f"angles of {cos.shape} and {sin.shape} do not turn {size} features")
    pairs = (slice(0, size, 2), slice(1, size, 2))
    a, b = (
        wide[..., s] for s in (pairs if interleaved else (slice(size // 2), slice(size // 2, size)))
    )
    turned = pt.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
    y = turned.reshape(*wide.shape[:3], size)
    y = pt.concat([y, wide[..., size:]], axis=-1) if size < wide.shape[3] else y
    return _shaped_as(y.astype(x.dtype), x)
