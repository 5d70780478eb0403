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
from polytape._ops.joining import concat, unstack
from polytape._ops.logic import where
from polytape._ops.nn.dropout import as_probability
from polytape._ops.quantized import Quantized
from polytape._ops.ranges import coordinate
from polytape._ops.shapes import broadcast_to, moveaxis
from polytape._ops.slices import padded
from polytape._tensor.dispatch import together
from polytape._tensor.replicas import current_replicas
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._basic import Linear
from polytape.nn._layer import Factory, Layer
from polytape.nn._module import Parameter

_NAME = "MultiheadAttention"


class MultiheadAttention(Layer):
    """Attention of several heads, with linear maps on the way in and out."""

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
        self._sizes(1, embed_dim=embed_dim, num_heads=num_heads, kdim=kdim, vdim=vdim)
        embed_dim, num_heads = self.embed_dim, self.num_heads
        widths = [embed_dim, self.kdim, self.vdim]
        if embed_dim % num_heads:
            raise ArgumentError(f"{_NAME}: {embed_dim} features do not make {num_heads} heads")
        self.head_dim = embed_dim // num_heads
        self.dropout = as_probability(dropout, f"{_NAME}: dropout")
        self.add_zero_attn, self.batch_first = add_zero_attn, batch_first
        make, joined = Factory(device, dtype), len(set(widths)) == 1

        def xavier(rows: int, columns: int) -> Parameter:
            return make.uniform((rows, columns), (rows + columns) / 6)

        self.in_proj_weight = xavier(3 * embed_dim, embed_dim) if joined else None
        self.q_proj_weight, self.k_proj_weight, self.v_proj_weight = (
            None if joined else xavier(embed_dim, width) for width in widths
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
        """The result, and the weights if needed. A bool mask holds where a key is hidden."""
        inputs = self.out_proj._here(query, key, value)
        batched, time = inputs[0].ndim == 3, int(self.batch_first)
        self._check(inputs, time if batched else 0)
        if batched and not time and (replicas := current_replicas()) is not None:
            replicas.check_time_first(inputs[0].shape, _NAME)
        projected = self._project(inputs, query is key and key is value)
        q, k, v = (moveaxis(x, time, 1) if batched else x[None] for x in projected)
        masks = self._masks(q, k, attn_mask, key_padding_mask, batched)
        k, v, added = self._extended(k, v)
        dropout, weights = self.dropout if self.training else 0.0, None
        if is_causal and (added or need_weights):
            later = coordinate(shape := (q.shape[1], k.shape[1] - added), 1, q)
            masks, is_causal = [*masks, _additive(later > coordinate(shape, 0, q), q)], False
        mask = padded(functools.reduce(operator.add, masks), [(0, added)]) if masks else None
        q, k, v = (
            moveaxis(x.reshape(*x.shape[:2], self.num_heads, self.head_dim), 2, 1)
            for x in (q, k, v)
        )
        if need_weights:
            weights = F.dropout(_weights(q, k, mask), dropout)
        # Under jit, weights that nothing uses are then never computed.
        if weights is None or not dropout:
            heads = F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal)
        else:
            heads = weights @ v
        y = self.out_proj(moveaxis(heads, 1, 2).reshape(q.shape[0], q.shape[2], self.embed_dim))
        if weights is not None:
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        return moveaxis(y, 1, time) if batched else y[0], weights

    def _check(self, inputs: list[Tensor], time: int) -> None:
        q, k, v = (x.shape for x in inputs)
        if not (
            len(q) == len(k) == len(v) in (2, 3)
            and (q[-1], k[-1], v[-1]) == (self.embed_dim, self.kdim, self.vdim)
            and k[:-1] == v[:-1]
            and (len(q) == 2 or q[1 - time] == k[1 - time])
        ):
            lead = "N, {}" if self.batch_first else "{}, N"
            wanted = zip("LSS", (self.embed_dim, self.kdim, self.vdim), strict=True)
            shapes = ", ".join(f"({lead.format(length)}, {width})" for length, width in wanted)
            raise ShapeError(f"{_NAME}: query, key and value must be {shapes}, not {q}, {k}, {v}")

    def _project(self, inputs: list[Tensor], same: bool) -> list[Tensor]:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if same and weight is not None:
            joined = F.linear(inputs[0], weight, bias)
            return list(unstack(joined.reshape(*joined.shape[:-1], 3, self.embed_dim), axis=-2))
        apart: Any = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weight = weight.dequantize() if isinstance(weight, Quantized) else weight
        weights = apart if weight is None else unstack(weight.reshape(3, self.embed_dim, -1))
        biases = [None] * 3 if bias is None else unstack(bias.reshape(3, -1))
        return list(map(F.linear, inputs, weights, biases))

    def _masks(
        self, q: Tensor, k: Tensor, of_pairs: Any, of_keys: Any, batched: bool
    ) -> list[Tensor]:
        """What to add to the scores of (N, heads, L, S)."""
        (batch, queries), keys, masks = q.shape[:2], k.shape[1], []
        if of_pairs is not None:
            mask = _additive(of_pairs, q)
            shapes = (queries, keys), (batch * self.num_heads, queries, keys)
            if mask.shape not in shapes:
                wanted = " or ".join(map(str, shapes))
                raise ShapeError(f"{_NAME}: attn_mask must be {wanted}, and is {mask.shape}")
            masks.append(
                mask if mask.ndim == 2 else mask.reshape(batch, self.num_heads, queries, keys)
            )
        if of_keys is not None:
            mask, shape = _additive(of_keys, q), (batch, keys) if batched else (keys,)
            if mask.shape != shape:
                raise ShapeError(f"{_NAME}: key_padding_mask must be {shape}, and is {mask.shape}")
            masks.append(mask.reshape(batch, 1, 1, keys))
        return masks

    def _extended(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, int]:
        """With the keys and values that `add_bias_kv` and `add_zero_attn` add, and their number."""

        def extended(x: Tensor, bias: Tensor | None) -> Tensor:
            if bias is not None:
                x = concat([x, broadcast_to(bias, (len(x), 1, self.embed_dim))], axis=1)
            return padded(x, [(0, int(self.add_zero_attn)), (0, 0)])

        keys = extended(k, self.bias_k)
        return keys, extended(v, self.bias_v), keys.shape[1] - k.shape[1]


def _additive(given: ArrayLike, q: Tensor) -> Tensor:
    mask = together(given, q)[0]
    if mask.dtype == bool_:
        return where(mask, -math.inf, zeros_like(mask, dtype=q.dtype))
    if kind(mask.dtype) != "f":
        raise DTypeError(f"{_NAME}: a mask holds bools or floats, not {mask.dtype}")
    return mask.astype(q.dtype)


def _weights(q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """A query whose keys are all hidden has weights of zero."""
    scores = (q * q.shape[-1] ** -0.5) @ k.mT
    if mask is None:
        return F.softmax(scores)
    hidden = mask == -math.inf
    blind = hidden.all(-1, keepdims=True)
    return where(blind, 0, F.softmax(where(blind, 0, where(hidden, mask, scores + mask))))
