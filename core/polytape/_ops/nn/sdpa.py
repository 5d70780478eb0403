"""The attention op, assembled from its forward pass, its split-KV rewrite and its VJP."""

from __future__ import annotations

from polytape import op
from polytape._base.dtypes import kind
from polytape._base.errors import ShapeError
from polytape._base.op import Template
from polytape._base.symbolic.sizes import plain
from polytape._ops.arguments import as_float
from polytape._ops.nn.attention import (
    attention_candidates,
    attention_reads,
    attention_reference,
    attention_samples,
    gqa_group_size,
    infer_attention,
    repeat_kv_heads,
)
from polytape._ops.nn.attention_backward import attention_vjp
from polytape._ops.nn.dropout import as_probability
from polytape._ops.nn.split_kv import rewrite_as_split_kv
from polytape._ops.random import next_rng_state
from polytape._tensor.autocast import casts_to_half
from polytape._tensor.dispatch import as_tensors, promoted
from polytape._tensor.tensor import ArrayLike, Tensor

attention = op.Op(
    "attention",
    rule=infer_attention,
    reference=attention_reference,
    lowering=Template(attention_candidates, attention_reads, rewrite=rewrite_as_split_kv),
    samples=attention_samples,
    gradient_rule=attention_vjp,
)


@attention.function
@casts_to_half
def scaled_dot_product_attention(
    query: ArrayLike,
    key: ArrayLike,
    value: ArrayLike,
    attn_mask: ArrayLike | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Return `softmax(query @ key.mT * scale + mask) @ value`.

    A query whose keys are all masked gives zeros. Masked keys and values may hold anything,
    including NaN.

    The forward pass never stores the score matrix (flash attention). The backward pass stores it
    only for heads wider than 256, for the gradient of a mask, for a second derivative, and in
    float32 or float64 up to 2**22 scores, where that is faster.

    On a device with matrix units, float16 and bfloat16 use them for four queries or more and heads
    of up to 256. The attention weights are then rounded to 16 bits before they multiply the values.

    Args:
        query: A tensor of shape `(..., L, D)`.
        key: A tensor of shape `(..., S, D)`.
        value: A tensor of shape `(..., S, E)`.
        attn_mask: A tensor that broadcasts to `(..., L, S)`. A bool mask is true where a key takes
            part. A float mask is added to the scores.
        dropout_p: The probability of dropping each attention weight.
        is_causal: Let query `i` see only the keys 0 to `i`. It can be combined with a mask.
        scale: The factor of the scores, by default `1 / sqrt(D)`.
        enable_gqa: Allow grouped-query attention, in which several query heads (axis -3) share each
            head of the keys and values.

    Returns:
        A tensor of shape `(..., L, E)`.

    Example:
        >>> q = k = pt.zeros((2, 4))
        >>> v = pt.asarray([[1.0], [3.0]])
        >>> nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).tolist()
        [[1.0], [2.0]]
    """
    name = "scaled_dot_product_attention"
    q, keys, v = as_tensors(*promoted(query, key, value))
    dropout = as_probability(dropout_p, f"{name}: dropout_p")
    if not enable_gqa and max(gqa_group_size(q.shape, x.shape) for x in (keys, v)) > 1:
        raise ShapeError(
            f"{name}: {q.shape} has more heads than {keys.shape}: pass enable_gqa=True"
        )
    if keys.ndim > 1 and not keys.shape[-2]:
        return q @ repeat_kv_heads(keys, q).mT @ repeat_kv_heads(v, q)
    masks = [] if attn_mask is None else [as_tensors(q, attn_mask)[1]]
    masks = [mask.astype(q.dtype) if kind(mask.dtype) == "f" else mask for mask in masks]
    scale = max((*plain(q.shape[-1:]), 1)) ** -0.5 if scale is None else as_float(scale, "scale")
    rng_state = next_rng_state(q) if dropout else []
    return attention.apply(
        q, keys, v, *masks, *rng_state, causal=bool(is_causal), scale=scale, dropout=dropout
    )
