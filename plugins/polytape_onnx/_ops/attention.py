"""Attention and rotary position embeddings."""

from __future__ import annotations

import functools
from typing import Any, Literal

import numpy as np

import polytape as pt
from polytape import Tensor
from polytape.nn import functional as F
from polytape_onnx._ops.common import along_axis, check_broadcasts, upcast
from polytape_onnx._registry import Operand, converts


def _split_heads(x: Tensor, heads: int | None) -> Tensor:
    """Convert (batch, length, features) to (batch, heads, length, head size), if needed."""
    if x.ndim == 4 and heads in (None, 0, x.shape[1]):
        return x
    if x.ndim != 3 or not heads or x.shape[2] % heads:
        raise pt.ShapeError(
            f"{x.shape} does not split into {heads or 'an unknown number of'} heads"
        )
    return pt.moveaxis(x.reshape(*x.shape[:2], heads, x.shape[2] // heads), 2, 1)


def _merge_heads(y: Tensor, x: Tensor) -> Tensor:
    """Undo `_split_heads`, so that `y` has the layout of `x`."""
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
    q = _split_heads(query, q_num_heads)
    k, v = _split_heads(key, kv_num_heads), _split_heads(value, kv_num_heads)
    offset: Any = 0 if lengths is None else along_axis(lengths, 0, 4) - q.shape[2]
    if past_key is not None and past_value is not None and lengths is None:
        k, v = pt.concat([past_key, k], axis=2), pt.concat([past_value, v], axis=2)
        offset = past_key.shape[2]
    elif past_key is not None or past_value is not None:
        raise pt.ArgumentError(
            "past_key and past_value must be given together, and without nonpad_kv_seqlen"
        )
    shape, scale = (*q.shape[:3], k.shape[2]), q.shape[3] ** -0.5 if scale is None else scale

    default_precision = softmax_precision is None or softmax_precision in (q.dtype, upcast(q).dtype)
    fused = default_precision and outputs < 4 and softcap <= 0
    use_causal_flag = fused and bool(is_causal) and isinstance(offset, int) and offset == 0
    keys = pt.arange(shape[3])
    distance = keys - (pt.arange(shape[2])[:, None] + offset)
    conditions = []
    if is_causal and not use_causal_flag:
        conditions.append(distance <= 0)
    if right_window_size >= 0:
        conditions.append(distance <= min(right_window_size, 2**31 - 1))
    if left_window_size >= 0:
        conditions.append(-distance <= min(left_window_size, 2**31 - 1))
    if lengths is not None:
        conditions.append(keys < along_axis(lengths, 0, 4))
    mask = _combine_masks(mask, conditions, shape, q.dtype)
    if fused:
        y = F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=use_causal_flag, scale=scale, enable_gqa=True
        )
        return _merge_heads(y, query), k, v
    repeated_k, repeated_v = (pt.repeat(upcast(x), shape[1] // x.shape[1], axis=1) for x in (k, v))
    stages = _score_stages(upcast(q) @ repeated_k.mT * scale, mask, softcap, softmax_precision)
    y = (stages[-1] @ repeated_v).astype(q.dtype)
    return _merge_heads(y, query), k, v, stages[qk_matmul_output_mode].astype(q.dtype)


def _combine_masks(
    mask: Tensor | None, conditions: list[Tensor], shape: tuple[int, ...], dtype: np.dtype
) -> Tensor | None:
    """Merge the model's boolean or additive mask with boolean conditions."""
    if mask is None:
        return functools.reduce(pt.logical_and, conditions) if conditions else None
    mask, masked_value = (mask, False) if mask.dtype == pt.bool else (mask.astype(dtype), -pt.inf)
    if mask.ndim and mask.shape[-1] < shape[3]:
        mask = F.pad(mask, (0, shape[3] - mask.shape[-1]), value=masked_value)
    for condition in conditions:
        mask = pt.where(condition, mask, masked_value)
    return check_broadcasts(mask, shape, "the mask")


def _score_stages(
    scores: Tensor, mask: Tensor | None, softcap: float, precision: np.dtype | None
) -> list[Tensor]:
    """Return the scores as they are, soft-capped, masked and after the softmax."""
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
    wide = upcast(_split_heads(x, num_heads if x.ndim == 3 else None))
    size = rotary_embedding_dim or wide.shape[3]
    cos, sin = ((y if positions is None else y[positions])[:, None] for y in (cos, sin))
    if cos.ndim != 4 or 2 * cos.shape[3] != size or sin.shape != cos.shape:
        raise pt.ShapeError(
            f"angles of {cos.shape} and {sin.shape} do not fit {size} rotated features"
        )
    pairs = (slice(0, size, 2), slice(1, size, 2))
    a, b = (
        wide[..., s] for s in (pairs if interleaved else (slice(size // 2), slice(size // 2, size)))
    )
    rotated = pt.stack([a * cos - b * sin, a * sin + b * cos], axis=-1 if interleaved else -2)
    y = rotated.reshape(*wide.shape[:3], size)
    y = pt.concat([y, wide[..., size:]], axis=-1) if size < wide.shape[3] else y
    return _merge_heads(y.astype(x.dtype), x)
