"""Activations as layers. `inplace` changes nothing: the compiler reuses memory by itself."""

from __future__ import annotations

from typing import Any

from polytape._engine.engine import Engine
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._layer import Factory, Layer, options


@options
class _InPlace(Layer):
    inplace: bool = False


class ReLU(_InPlace):
    """`max(x, 0)`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.relu(input)


class ReLU6(_InPlace):
    """`x` held between 0 and 6."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.relu6(input)


class SiLU(_InPlace):
    """`x * sigmoid(x)`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.silu(input)


class Mish(_InPlace):
    """`x * tanh(softplus(x))`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.mish(input)


class Hardsigmoid(_InPlace):
    """`relu6(x + 3) / 6`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardsigmoid(input)


class Hardswish(_InPlace):
    """`x * hardsigmoid(x)`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardswish(input)


class Sigmoid(Layer):
    """`1 / (1 + exp(-x))`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.sigmoid(input)


class LogSigmoid(Layer):
    """The logarithm of the sigmoid."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.logsigmoid(input)


class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.tanh(input)


@options
class LeakyReLU(Layer):
    """`x`, times the slope where it is negative."""

    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, input: ArrayLike) -> Tensor:
        return F.leaky_relu(input, self.negative_slope)


@options
class ELU(Layer):
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""

    alpha: float = 1.0
    inplace: bool = False

    def forward(self, input: ArrayLike) -> Tensor:
        return F.elu(input, self.alpha)


@options
class GELU(Layer):
    """The Gaussian error linear unit, exact or with `approximate="tanh"`."""

    approximate: str = "none"

    def forward(self, input: ArrayLike) -> Tensor:
        return F.gelu(input, self.approximate)


@options
class Softplus(Layer):
    """`log(1 + exp(beta * x)) / beta`."""

    beta: float = 1.0
    threshold: float = 20.0

    def forward(self, input: ArrayLike) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


@options
class Hardtanh(Layer):
    """`x` held between two numbers."""

    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val)


@options
class Softmax(Layer):
    """Exponentials that sum to 1 along an axis."""

    dim: int = -1

    def forward(self, input: ArrayLike) -> Tensor:
        return F.softmax(input, self.dim)


@options
class LogSoftmax(Layer):
    """The logarithm of the softmax."""

    dim: int = -1

    def forward(self, input: ArrayLike) -> Tensor:
        return F.log_softmax(input, self.dim)


class PReLU(Layer):
    """`LeakyReLU` with a slope that is trained: one, or one for each channel."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._sizes(1, num_parameters=num_parameters)
        self.weight = Factory(device, dtype).constant(num_parameters, init)

    def forward(self, input: ArrayLike) -> Tensor:
        return F.prelu(input, self.weight)
