"""Weight-only quantization of a module's layers."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from polytape._base.dtypes import finfo, float16, float32, kind
from polytape._base.errors import ArgumentError, DTypeError, PolytapeError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops.arguments import as_integer, check_choice
from polytape._ops.creation import asarray
from polytape._ops.linalg.packing import FORMATS, GROUP_STEP, pack
from polytape._ops.linalg.quantized import FLOAT16_FORMAT, Quantized, dequantize_weight
from polytape._tensor import context
from polytape._tensor.dispatch import as_operand
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn._attention import MultiheadAttention
from polytape.nn._basic import Embedding, Linear
from polytape.nn._convolution import _ConvBase
from polytape.nn._layer import Layer
from polytape.nn._module import Module
from polytape.nn._recurrent import _Recurrent

M = TypeVar("M", bound=Module)
_LAYERS = Linear, Embedding, _ConvBase, MultiheadAttention, _Recurrent


class QuantizedWeight(Layer, Quantized):
    """A packed weight that a layer uses in place of a tensor.

    `F.linear`, `F.embedding` and the convolutions accept one as their weight. It is not trained,
    but gradients pass through it to the layers around it.

    A matmul computes in its input's dtype. With a single input row the unpacked weights stay in
    float32, and otherwise they are rounded to that dtype. An embedding returns the weight's
    `dtype`, which `Module.to` can change without repacking. A convolution, and attention to another
    sequence, unpack the weight for the duration of the call.

    The weight is stored as a matrix with one row for each index of its first axis, zero-padded to
    whole groups. An element's value is its code's value times its group's scale. There are three
    buffers:

    - One is named after the format, such as `int4`, so that a state dict loads only into the same
      format. It holds each row's codes in uint32 words, from the low bits up, with integers in
      two's complement. For `float16`, it is the matrix itself.
    - `scales` is bfloat16 with the shape (rows, groups). A scale may be negative.
    - `extent` is empty, and has the shape (0, *shape).

    Args:
        weight: A floating-point tensor or array with at least two axes.
        format: One of the formats of `quantize`.
        group: How many weights of a row share a scale: a multiple of 8, or None for all.
        device: The engine, by default that of `weight` or the current one.

    Attributes:
        format: The name of the format.
        group: The group size, or None for `float16`.
        shape: The shape of the unpacked weight.
        dtype: The dtype of the unpacked weight.

    Example:
        >>> weight = nn.QuantizedWeight(pt.ones((4, 32)), "int8")
        >>> weight.nbytes, weight.dequantize().shape
        (136, (4, 32))
    """

    def __init__(
        self,
        weight: ArrayLike,
        format: str,
        *,
        group: int | None = 32,
        device: Engine | None = None,
    ) -> None:
        context.refuse_recording("a quantized weight")
        _check(format, group)
        given = as_operand(weight)
        if kind(given.dtype) != "f":
            raise DTypeError(f"only floats can be quantized, not {given.dtype}")
        if given.ndim < 2 or not given.size:
            raise ShapeError(
                "a quantized weight needs at least two axes and one element, not the shape "
                f"{given.shape}"
            )
        self.format, self.shape, self.dtype = format, given.shape, given.dtype
        device = device or (given.device if isinstance(given, Tensor) else None)
        values = given.detach() if isinstance(given, Tensor) else given
        matrix = _within_range(np.asarray(values).reshape(len(given), -1), format)
        padded_width = matrix.shape[1] + -matrix.shape[1] % GROUP_STEP
        self.group = (
            None if format == FLOAT16_FORMAT else min(int(group or padded_width), padded_width)
        )
        parts = [matrix] if self.group is None else pack(matrix, FORMATS[format], self.group)
        for name, part in zip((format, "scales"), parts, strict=False):
            self.register_buffer(name, asarray(part, device=device))
        # Padded rows do not determine the weight's shape, so this empty buffer lets a load check
        # it.
        self.register_buffer("extent", asarray(np.zeros((0, *self.shape), bool), device=device))

    def parts(self) -> list[Tensor]:
        """Return the stored tensors: the codes and, if the format has them, the scales."""
        return [x for name, x in self._own_tensors().items() if name != "extent"]

    @property
    def device(self) -> Engine:
        """The engine that holds the codes."""
        return self.parts()[0].device

    @property
    def ndim(self) -> int:
        """The number of axes of the unpacked weight."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the codes and the scales, in bytes."""
        return sum(part.spec.nbytes for part in self.parts())

    def dequantize(self) -> Tensor:
        """Unpack the weight. Under `jit`, it is not materialized if only one kernel reads it."""
        return dequantize_weight(self, self.dtype)

    def numpy(self) -> np.ndarray:
        """Return the unpacked weight as a NumPy array."""
        return self.dequantize().numpy()

    @property
    def T(self) -> Tensor:
        """The transpose of the unpacked weight, so that `x @ layer.weight.T` still works."""
        return self.dequantize().T

    def __getitem__(self, key: Any) -> Tensor:
        return self.dequantize()[key]


def _check(format: str, group: int | None) -> None:
    check_choice(format, (FLOAT16_FORMAT, *FORMATS), "the format of quantized weights")
    if group is not None and as_integer(group, "quantize: group", 1) % GROUP_STEP:
        raise ArgumentError(
            f"quantize: group must be a multiple of {GROUP_STEP} or None, not {group}"
        )


def _within_range(matrix: np.ndarray, format: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = matrix.astype(float16 if format == FLOAT16_FORMAT else float32, copy=False)
    # Quantization can round a weight up by a tenth, and it must still fit its dtype.
    largest = 0.9 * min(float(finfo(matrix.dtype).max), float(finfo(float32).max))
    if not float(np.abs(narrow).max()) < (math.inf if format == FLOAT16_FORMAT else largest):
        raise ArgumentError(f"{format} cannot hold a weight of {np.abs(matrix).max()}")
    return narrow


def quantize(module: M, format: str, *, group: int | None = 32, embeddings: str | None = None) -> M:
    """Quantize the weights of a module's layers in place, and return the module.

    This covers linear, embedding, convolution, attention and recurrent layers. Biases, norms, your
    own parameters and weights that are already quantized are left alone. Layers that share a weight
    must be quantized in one call, or each gets its own copy.

    Weights are rounded to the nearest code, without calibration. Each group's scale maps its
    largest weight to the end of the format's range. The 4-bit formats try four scales and keep the
    one with the least squared error.

    Args:
        module: The module to change.
        format: "float16", "int8", "fp8", "int4" or "fp4".
        group: How many weights of a row share a scale: a multiple of 8, or None for all.
        embeddings: The format for embeddings and the layers tied to them. The default is int8, or
            float16 if that is `format`. A coarser one can ruin a tied output layer: fp8 for this
            weight alone more than doubles GPT-2's perplexity.

    Raises:
        ArgumentError: If a weight is not finite, or is too large for its format or dtype. The
            module is then unchanged.

    Example:
        >>> nn.quantize(nn.Linear(64, 8), "int4").weight.format
        'int4'
    """
    if not isinstance(module, Module):
        raise DTypeError(f"quantize takes a module, not {type(module).__name__}")
    _check(format, group)
    if embeddings is None:
        embeddings = FLOAT16_FORMAT if format == FLOAT16_FORMAT else "int8"
    _check(embeddings, group)
    weights = [
        (f"{prefix}.{name}".lstrip("."), layer, name, weight)
        for prefix, layer in module.named_modules()
        if isinstance(layer, _LAYERS)
        for name, weight in layer.named_parameters(recurse=False)
        if "weight" in name and weight.ndim > 1 and weight.size
    ]
    if not weights:
        raise ArgumentError(
            f"quantize: {type(module).__name__} has no linear, embedding, convolution, attention "
            "or recurrent layer whose weights are not quantized yet"
        )
    embedding_ids = {id(weight) for _, layer, _, weight in weights if isinstance(layer, Embedding)}
    packed: dict[int, QuantizedWeight] = {}
    for key, _, _, weight in weights:
        if id(weight) not in packed:
            try:
                chosen = embeddings if id(weight) in embedding_ids else format
                packed[id(weight)] = QuantizedWeight(weight, chosen, group=group)
            except PolytapeError as error:
                raise type(error)(f"quantize: {key}: {error}") from None
    for _, layer, name, weight in weights:
        setattr(layer, name, packed[id(weight)])
    return module
