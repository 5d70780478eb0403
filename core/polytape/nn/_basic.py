"""Linear maps, embeddings, dropout and changes of shape."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, Self

from polytape._base.errors import ArgumentError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops.arguments import as_axis
from polytape._ops.nn.dropout import as_probability
from polytape._tensor.context import no_grad
from polytape._tensor.dispatch import as_tensor
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._layer import Factory, Layer, options
from polytape.nn._module import Parameter


class Identity(Layer):
    """Gives back its input. Its arguments are ignored, so that it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Linear(Layer):
    """`x @ weight.T + bias`, with both drawn uniformly within 1 / sqrt(in_features)."""

    in_features: int
    out_features: int

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._sizes(in_features=in_features, out_features=out_features)
        make = Factory(device, dtype)
        self.weight = make.uniform((out_features, in_features), in_features)
        self.bias = make.uniform(out_features, in_features) if bias else None

    def forward(self, input: ArrayLike) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Embedding(Layer):
    """A trained vector for each token. That of `padding_idx` starts as zeros, and stays."""

    num_embeddings: int
    embedding_dim: int

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._set_options(num_embeddings, embedding_dim, padding_idx)
        self.weight = Factory(device, dtype).normal((num_embeddings, embedding_dim))
        if padding_idx is not None:
            with no_grad():
                self.weight[padding_idx] = 0

    def _set_options(self, count: int, width: int, padding_idx: int | None) -> None:
        self._sizes(num_embeddings=count, embedding_dim=width)
        if padding_idx is not None and not -count <= padding_idx < count:
            raise ArgumentError(f"Embedding: padding_idx {padding_idx} is not one of {count} rows")
        self.padding_idx = None if padding_idx is None else padding_idx % count

    @classmethod
    def from_pretrained(
        cls, embeddings: ArrayLike, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """An embedding with these rows."""
        weight, layer = Parameter(embeddings, not freeze), cls.__new__(cls)
        if weight.ndim != 2:
            raise ShapeError(f"Embedding: the embeddings must be a matrix, not {weight.shape}")
        layer._set_options(weight.shape[0], weight.shape[1], padding_idx)
        layer.weight = weight
        return layer

    def forward(self, input: ArrayLike) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)


@options
class _Dropout(Layer):
    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        as_probability(self.p, f"{type(self).__name__}: p")


class Dropout(_Dropout):
    """In training, zeroes each element with the probability `p`, and scales up the rest."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.dropout(input, self.p, self.training)


class Dropout1d(_Dropout):
    """`Dropout` of whole channels of (N, C, L)."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.dropout1d(input, self.p, self.training)


class Dropout2d(_Dropout):
    """`Dropout` of whole channels of (N, C, H, W)."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.dropout2d(input, self.p, self.training)


@options
class Flatten(Layer):
    """Makes one axis of those from `start_dim` to `end_dim`."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: ArrayLike) -> Tensor:
        x = as_tensor(input)
        start, end = (as_axis(dim, x.shape, "Flatten") for dim in (self.start_dim, self.end_dim))
        if start > end:
            raise ShapeError(f"Flatten: in {x.shape}, the axis {start} comes after {end}")
        return x.reshape(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])


@options
class Unflatten(Layer):
    """Makes several axes of one."""

    dim: int
    unflattened_size: Sequence[int]

    def forward(self, input: ArrayLike) -> Tensor:
        x = as_tensor(input)
        axis = as_axis(self.dim, x.shape, "Unflatten")
        return x.reshape((*x.shape[:axis], *self.unflattened_size, *x.shape[axis + 1 :]))


@options
class Upsample(Layer):
    """`functional.interpolate`, with its options fixed."""

    size: int | Sequence[int] | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def forward(self, input: ArrayLike) -> Tensor:
        how = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, self.size, self.scale_factor, *how)
