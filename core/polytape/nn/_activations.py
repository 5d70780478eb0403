"""Activation layers. `inplace` is ignored, because the compiler reuses memory by itself."""

from __future__ import annotations

from typing import Any

from polytape._engine.engine import Engine
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn import functional as F
from polytape.nn._layer import Factory, Layer, dataclass_layer


@dataclass_layer
class _InPlace(Layer):
    inplace: bool = False


class ReLU(_InPlace):
    """Applies `max(x, 0)`. As in all layers, `inplace` is accepted and ignored."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.relu(input)


class ReLU6(_InPlace):
    """Clamps the input to the range from 0 to 6."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.relu6(input)


class SiLU(_InPlace):
    """Applies `x * sigmoid(x)`, also known as swish."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.silu(input)


class Mish(_InPlace):
    """Applies `x * tanh(softplus(x))`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.mish(input)


class Hardsigmoid(_InPlace):
    """Applies `relu6(x + 3) / 6`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardsigmoid(input)


class Hardswish(_InPlace):
    """Applies `x * hardsigmoid(x)`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardswish(input)


class Sigmoid(Layer):
    """Applies `1 / (1 + exp(-x))`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.sigmoid(input)


class LogSigmoid(Layer):
    """Applies `log(sigmoid(x))`."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.logsigmoid(input)


class Tanh(Layer):
    """Applies the hyperbolic tangent."""

    def forward(self, input: ArrayLike) -> Tensor:
        return F.tanh(input)


@dataclass_layer
class LeakyReLU(Layer):
    """Multiplies the negative elements by `negative_slope`."""

    negative_slope: float = 0.01
    inplace: bool = False

    def forward(self, input: ArrayLike) -> Tensor:
        return F.leaky_relu(input, self.negative_slope)


@dataclass_layer
class ELU(Layer):
    """Applies `alpha * (exp(x) - 1)` to the elements that are not positive."""

    alpha: float = 1.0
    inplace: bool = False

    def forward(self, input: ArrayLike) -> Tensor:
        return F.elu(input, self.alpha)


@dataclass_layer
class GELU(Layer):
    """Applies the Gaussian error linear unit, exactly or with `approximate="tanh"`."""

    approximate: str = "none"

    def forward(self, input: ArrayLike) -> Tensor:
        return F.gelu(input, self.approximate)


@dataclass_layer
class Softplus(Layer):
    """Applies `log(1 + exp(beta * x)) / beta`, or the identity where `beta * x > threshold`."""

    beta: float = 1.0
    threshold: float = 20.0

    def forward(self, input: ArrayLike) -> Tensor:
        return F.softplus(input, self.beta, self.threshold)


@dataclass_layer
class Hardtanh(Layer):
    """Clamps the input to the range from `min_val` to `max_val`."""

    min_val: float = -1.0
    max_val: float = 1.0
    inplace: bool = False

    def forward(self, input: ArrayLike) -> Tensor:
        return F.hardtanh(input, self.min_val, self.max_val)


@dataclass_layer
class Softmax(Layer):
    """Applies the softmax along the axis `dim`."""

    dim: int = -1

    def forward(self, input: ArrayLike) -> Tensor:
        return F.softmax(input, self.dim)


@dataclass_layer
class LogSoftmax(Layer):
    """Applies the logarithm of the softmax along the axis `dim`."""

    dim: int = -1

    def forward(self, input: ArrayLike) -> Tensor:
        return F.log_softmax(input, self.dim)


class PReLU(Layer):
    """A `LeakyReLU` whose slope is learned.

    Args:
        num_parameters: 1 for a shared slope, or the number of channels.
        init: The initial slope.
    """

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: Engine | None = None,
        dtype: Any = None,
    ) -> None:
        self._store_sizes(1, num_parameters=num_parameters)
        self.weight = Factory(device, dtype).constant(num_parameters, init)

    def forward(self, input: ArrayLike) -> Tensor:
        return F.prelu(input, self.weight)
