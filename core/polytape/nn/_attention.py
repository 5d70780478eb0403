"""Multi-head attention."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from polytape._base.dtypes import bool_, kind
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops.creation import zeros_like
from polytape._ops.elementwise.comparison import where
from polytape._ops.linalg.quantized import Quantized
from polytape._ops.nn.dropout import as_probability
from polytape._ops.ranges import iota
from polytape._ops.shape.manipulation import concat, unstack
from polytape._ops.shape.slicing import pad_constant
from polytape._ops.shape.views import broadcast_to, moveaxis
from polytape._tensor.dispatch import as_tensors
from polytape._tensor.replicas import current_replicas
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._basic import Linear
from polytape.nn._layer import Factory, Layer
from polytape.nn._module import Parameter

_NAME = "MultiheadAttention"


class MultiheadAttention(Layer):
    """Multi-head attention with input and output projections.

    Args:
        embed_dim: The number of features of the queries and of the output.
        num_heads: The number of heads, which must divide `embed_dim`.
        dropout: The dropout probability on the attention weights.
        bias: Whether the projections have biases.
        add_bias_kv: Append a learned key and value to each sequence.
        add_zero_attn: Append a zero key and value to each sequence.
        kdim: The number of features of the keys, by default `embed_dim`.
        vdim: The number of features of the values, by default `embed_dim`.
        batch_first: Use the layout (N, L, features) instead of (L, N, features).

    Example:
        >>> attention = nn.MultiheadAttention(8, num_heads=2, batch_first=True)
        >>> x = pt.ones((1, 5, 8))
        >>> output, weights = attention(x, x, x, is_causal=True)
        >>> output.shape, weights.shape
        ((1, 5, 8), (1, 5, 5))
    """

    embed_dim: int
    num_heads: int
    kdim: int
    vdim: int

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        kdim, vdim = (embed_dim if given is None else given for given in (kdim, vdim))
        self._store_sizes(1, embed_dim=embed_dim, num_heads=num_heads, kdim=kdim, vdim=vdim)
        embed_dim, num_heads = self.embed_dim, self.num_heads
        widths = [embed_dim, self.kdim, self.vdim]
        if embed_dim % num_heads:
            raise ArgumentError(
                f"{_NAME}: embed_dim {embed_dim} is not divisible by {num_heads} heads"
            )
        self.head_dim = embed_dim // num_heads
        self.dropout = as_probability(dropout, f"{_NAME}: dropout")
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        make, packed = Factory(device, dtype), len(set(widths)) == 1

        def xavier(rows: int, columns: int) -> Parameter:
            return make.uniform((rows, columns), (rows + columns) / 6)

        self.in_proj_weight = xavier(3 * embed_dim, embed_dim) if packed else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if packed else xavier(embed_dim, width) for width in widths
        )
        self.in_proj_bias = make.constant(3 * embed_dim, 0) if bias else None
        self.bias_k, self.bias_v = (
            make.normal((1, 1, embed_dim), embed_dim**-0.5) if add_bias_kv else None for _ in "kv"
        )
        self.out_proj = Linear(embed_dim, embed_dim, False, device, dtype)
        self.out_proj.bias = make.constant(embed_dim, 0) if bias else None

    def forward(
        self,
        query: ArrayLike,
        key: ArrayLike,
        value: ArrayLike,
        key_padding_mask: ArrayLike | None = None,
        need_weights: bool = True,
        attn_mask: ArrayLike | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, and the attention weights or None.

        A bool mask is true where a key is masked out, and a float mask is added to the scores. A
        query whose keys are all masked gets weights of zero, not NaN.

        Args:
            query: L queries for each of N sequences. The batch axis may be left out.
            key: S keys for each sequence.
            value: S values for each sequence.
            key_padding_mask: A mask of shape (N, S).
            need_weights: Whether to return the weights. Under `jit`, unused ones are not computed.
            attn_mask: A mask of shape (L, S) or (N * num_heads, L, S).
            average_attn_weights: Average the returned weights over the heads.
            is_causal: Mask out later positions. This needs no `attn_mask`, and combines with one.
        """
        inputs = self.out_proj._as_tensors(query, key, value)
        batched, time_axis = inputs[0].ndim == 3, int(self.batch_first)
        self._check(inputs, time_axis if batched else 0)
        if batched and not time_axis and (replicas := current_replicas()) is not None:
            replicas.check_time_first(inputs[0].shape, _NAME)
        projected = self._project(inputs, query is key and key is value)
        q, k, v = (moveaxis(x, time_axis, 1) if batched else x[None] for x in projected)
        masks = self._masks(q, k, attn_mask, key_padding_mask, batched)
        k, v, added = self._append_keys(k, v)
        dropout, weights = self.dropout if self.training else 0.0, None
        if is_causal and (added or need_weights):
            shape = q.shape[1], k.shape[1] - added
            key_index = iota(shape, 1, q)
            masks, is_causal = [*masks, _additive_mask(key_index > iota(shape, 0, q), q)], False
        mask = pad_constant(functools.reduce(operator.add, masks), [(0, added)]) if masks else None
        q, k, v = (
            moveaxis(x.reshape(*x.shape[:2], self.num_heads, self.head_dim), 2, 1)
            for x in (q, k, v)
        )
        if need_weights:
            weights = F.dropout(_attention_weights(q, k, mask), dropout)
        # The output does not use `weights` if it can avoid it, so that jit can drop them.
        if weights is None or not dropout:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
        else:
            heads = weights @ v
        y = self.out_proj(moveaxis(heads, 1, 2).reshape(q.shape[0], q.shape[2], self.embed_dim))
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        return moveaxis(y, 1, time_axis) if batched else y[0], weights

    def _check(self, inputs: list[Tensor], time_axis: int) -> None:
        q, k, v = (x.shape for x in inputs)
        if not (
            len(q) == len(k) == len(v) in (2, 3)
            and (q[-1], k[-1], v[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and k[:-1] == v[:-1]
            and (len(q) == 2 or q[1 - time_axis] == k[1 - time_axis])
        ):
            lead = "N, {}" if self.batch_first else "{}, N"
            wanted = zip("LSS", (self.embed_dim, self.kdim, self.vdim), strict=True)
            shapes = ", ".join(f"({lead.format(length)}, {width})" for length, width in wanted)
            raise ShapeError(f"{_NAME}: query, key and value must be {shapes}, not {q}, {k}, {v}")

    def _project(self, inputs: list[Tensor], same: bool) -> list[Tensor]:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if same and weight is not None:
            packed = F.linear(inputs[0], weight, bias)
            return list(unstack(packed.reshape(*packed.shape[:-1], 3, self.embed_dim), axis=-2))
        separate: Any = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weight = weight.dequantize() if isinstance(weight, Quantized) else weight
        weights = separate if weight is None else unstack(weight.reshape(3, self.embed_dim, -1))
        biases = [None] * 3 if bias is None else unstack(bias.reshape(3, -1))
        return list(map(F.linear, inputs, weights, biases))

    def _masks(
        self, q: Tensor, k: Tensor, attn_mask: Any, padding_mask: Any, batched: bool
    ) -> list[Tensor]:
        """Return the masks to add to the scores, which have the shape (N, heads, L, S)."""
        (batch, queries), keys, masks = q.shape[:2], k.shape[1], []
        if attn_mask is not None:
            mask = _additive_mask(attn_mask, q)
            shapes = (queries, keys), (batch * self.num_heads, queries, keys)
            if mask.shape not in shapes:
                wanted = " or ".join(map(str, shapes))
                raise ShapeError(f"{_NAME}: attn_mask must be {wanted}, not {mask.shape}")
            masks.append(
                mask if mask.ndim == 2 else mask.reshape(batch, self.num_heads, queries, keys)
            )
        if padding_mask is not None:
            mask, shape = _additive_mask(padding_mask, q), (batch, keys) if batched else (keys,)
            if mask.shape != shape:
                raise ShapeError(f"{_NAME}: key_padding_mask must be {shape}, not {mask.shape}")
            masks.append(mask.reshape(batch, 1, 1, keys))
        return masks

    def _append_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
        """Apply `add_bias_kv` and `add_zero_attn`. Also return how many keys they added."""

        def extended(x: Tensor, bias: Tensor | None) -> Tensor:
            if bias is not None:
                x = concat([x, broadcast_to(bias, (len(x), 1, self.embed_dim))], axis=1)
            return pad_constant(x, [(0, int(self.add_zero_attn)), (0, 0)])

        keys = extended(k, self.bias_k)
        return keys, extended(v, self.bias_v), keys.shape[1] - k.shape[1]


def _additive_mask(given: ArrayLike, q: Tensor) -> Tensor:
    mask = as_tensors(given, q)[0]
    if mask.dtype == bool_:
        return where(mask, -math.inf, zeros_like(mask, dtype=q.dtype))
    if kind(mask.dtype) != "f":
        raise DTypeError(f"{_NAME}: a mask must hold bools or floats, not {mask.dtype}")
    return mask.astype(q.dtype)


def _attention_weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """Return the softmax of the scores, with zeros for a query whose keys are all masked."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is None:
        return F.softmax(scores)
    masked = mask == -math.inf
    fully_masked = masked.all(-1, keepdims=True)
    return where(
        fully_masked, 0, F.softmax(where(fully_masked, 0, where(masked, mask, scores + mask)))
    )
