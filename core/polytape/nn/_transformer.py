"""Transformer encoder layers."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from polytape._engine.engine import Engine
from polytape._ops.arguments import check_choice
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._attention import MultiheadAttention
from polytape.nn._basic import Dropout, Linear
from polytape.nn._containers import ModuleList
from polytape.nn._layer import Layer
from polytape.nn._module import Module
from polytape.nn._norms import LayerNorm


class TransformerEncoderLayer(Layer):
    """Self-attention followed by an MLP, each with a residual connection and a layer norm.

    Args:
        d_model: The number of features.
        nhead: The number of attention heads.
        dim_feedforward: The width of the MLP's hidden layer.
        dropout: The dropout probability.
        activation: "relu", "gelu" or a function.
        layer_norm_eps: The `eps` of the layer norms.
        batch_first: Use the layout (N, L, features) instead of (L, N, features).
        norm_first: Normalize before each block (pre-norm) instead of after it.
        bias: Whether the linear layers and the norms have biases.

    Example:
        >>> layer = nn.TransformerEncoderLayer(8, nhead=2, dim_feedforward=16, batch_first=True)
        >>> layer(pt.ones((1, 5, 8)), is_causal=True).shape
        (1, 5, 8)
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        common: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, batch_first=batch_first, **common
        )
        self.linear1 = Linear(d_model, dim_feedforward, **common)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **common)
        self.norm_first = norm_first
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, **common) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        if not callable(activation):
            check_choice(activation, ("relu", "gelu"), "TransformerEncoderLayer: activation")
        self.activation = activation

    def forward(
        self,
        src: ArrayLike,
        src_mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        activation = self.activation if callable(self.activation) else getattr(F, self.activation)

        def attend(x: Tensor) -> Tensor:
            y, _ = self.self_attn(
                x, x, x, src_key_padding_mask, False, src_mask, is_causal=is_causal
            )
            return self.dropout1(y)

        def feed_forward(x: Tensor) -> Tensor:
            return self.dropout2(self.linear2(self.dropout(activation(self.linear1(x)))))

        x = self.linear1._as_tensors(src)[0]
        for block, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            x = x + block(norm(x)) if self.norm_first else norm(x + block(x))
        return x


class TransformerEncoder(Layer):
    """A stack of encoder layers, followed by an optional norm.

    Args:
        encoder_layer: The layer to copy. All copies start with its weights.
        num_layers: The number of copies.
        norm: A module to apply to the output.
        enable_nested_tensor: Accepted for compatibility with PyTorch, and ignored.
        mask_check: Accepted for compatibility with PyTorch, and ignored.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        self._store_sizes(num_layers=num_layers)
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.norm = norm

    def forward(
        self,
        src: Any,
        mask: ArrayLike | None = None,
        src_key_padding_mask: ArrayLike | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, bool(is_causal))
        return src if self.norm is None else self.norm(src)
