"""Linear, embedding, dropout and reshaping layers."""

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
from polytape.nn._layer import Factory, Layer, dataclass_layer
from polytape.nn._module import Parameter


class Identity(Layer):
    """Returns its input. It ignores its constructor's arguments, so it can replace any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def forward(self, input: Any) -> Any:
        return input


class Linear(Layer):
    """Applies `x @ weight.T + bias`. Both are initialized uniformly in ±1 / sqrt(in_features).

    Args:
        in_features: The size of the input's last axis.
        out_features: The size of the output's last axis.
        bias: Whether to learn a bias.
        device: The engine for the parameters, by default the current one. Every layer that has
            weights takes this argument.
        dtype: The dtype of the parameters, by default float32. Every layer that has weights takes
            this argument too.

    Example:
        >>> nn.Linear(4, 2)(pt.ones((3, 4))).shape
        (3, 2)
    """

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
        self._store_sizes(in_features=in_features, out_features=out_features)
        make = Factory(device, dtype)
        self.weight = make.uniform((out_features, in_features), in_features)
        self.bias = make.uniform(out_features, in_features) if bias else None

    def forward(self, input: ArrayLike) -> Tensor:
        return F.linear(input, self.weight, self.bias)


class Embedding(Layer):
    """A lookup table of learned vectors, initialized from a standard normal distribution.

    Args:
        num_embeddings: The number of rows.
        embedding_dim: The length of each row.
        padding_idx: A row that starts as zeros and gets no gradient.

    Example:
        >>> nn.Embedding(100, 8)(pt.asarray([[3, 1, 4]])).shape
        (1, 3, 8)
    """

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
        self._store_sizes(num_embeddings=count, embedding_dim=width)
        if padding_idx is not None and not -count <= padding_idx < count:
            raise ArgumentError(
                f"Embedding: padding_idx {padding_idx} is out of range for {count} rows"
            )
        self.padding_idx = None if padding_idx is None else padding_idx % count

    @classmethod
    def from_pretrained(
        cls, embeddings: ArrayLike, freeze: bool = True, padding_idx: int | None = None
    ) -> Self:
        """Create an embedding from a matrix of rows. It is trained only with `freeze=False`."""
        weight, layer = Parameter(embeddings, not freeze), cls.__new__(cls)
        if weight.ndim != 2:
            raise ShapeError(f"Embedding: the embeddings must be a matrix, not {weight.shape}")
        layer._set_options(weight.shape[0], weight.shape[1], padding_idx)
        layer.weight = weight
        return layer

    def forward(self, input: ArrayLike) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)


@dataclass_layer
class _Dropout(Layer):
    p: float = 0.5
    inplace: bool = False

    def __post_init__(self) -> None:
        as_probability(self.p, f"{type(self).__name__}: p")


class Dropout(_Dropout):
    """In training mode, zeroes each element with probability `p` and divides the rest by 1 - p.

    Example:
        >>> nn.Dropout(0.5).eval()(pt.ones(3)).tolist()
        [1.0, 1.0, 1.0]
    """

    def forward(self, input: ArrayLike) -> Tensor:
        return F.dropout(input, self.p, self.training)


class Dropout1d(_Dropout):
    """Applies dropout to whole channels of an (N, C, L) input."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.dropout1d(input, self.p, self.training)


class Dropout2d(_Dropout):
    """Applies dropout to whole channels of an (N, C, H, W) input."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.dropout2d(input, self.p, self.training)


@dataclass_layer
class Flatten(Layer):
    """Merges the axes from `start_dim` to `end_dim`, inclusive, into one."""

    start_dim: int = 1
    end_dim: int = -1

    def forward(self, input: ArrayLike) -> Tensor:
        x = as_tensor(input)
        start, end = (as_axis(dim, x.shape, "Flatten") for dim in (self.start_dim, self.end_dim))
        if start > end:
            raise ShapeError(f"Flatten: in {x.shape}, the axis {start} comes after {end}")
        return x.reshape(*x.shape[:start], math.prod(x.shape[start : end + 1]), *x.shape[end + 1 :])


@dataclass_layer
class Unflatten(Layer):
    """Splits the axis `dim` into axes of the sizes `unflattened_size`."""

    dim: int
    unflattened_size: Sequence[int]

    def forward(self, input: ArrayLike) -> Tensor:
        x = as_tensor(input)
        axis = as_axis(self.dim, x.shape, "Unflatten")
        return x.reshape((*x.shape[:axis], *self.unflattened_size, *x.shape[axis + 1 :]))


@dataclass_layer
class Upsample(Layer):
    """Resizes its input by calling `functional.interpolate` with these arguments."""

    size: int | Sequence[int] | None = None
    scale_factor: float | Sequence[float] | None = None
    mode: str = "nearest"
    align_corners: bool | None = None
    recompute_scale_factor: bool | None = None

    def forward(self, input: ArrayLike) -> Tensor:
        settings = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, self.size, self.scale_factor, *settings)
