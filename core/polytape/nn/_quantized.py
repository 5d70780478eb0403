"""Quantized weights, and giving them to a module's layers."""

from __future__ import annotations

import math
from typing import Any, TypeVar

import numpy as np

from polytape._base.dtypes import finfo, float16, float32, kind
from polytape._base.errors import ArgumentError, DTypeError, PolytapeError, ShapeError
from polytape._engine.engine import Engine
from polytape._ops.arguments import as_integer, check_choice
from polytape._ops.creation import asarray
from polytape._ops.packing import FORMATS, GROUP_STEP, pack
from polytape._ops.quantized import HALF, Quantized
from polytape._tensor import context
from polytape._tensor.dispatch import as_operand
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn._attention import MultiheadAttention
from polytape.nn._basic import Embedding, Linear
from polytape.nn._convolution import _Sliding
from polytape.nn._layer import Layer
from polytape.nn._module import Module
from polytape.nn._recurrent import _Recurrent

M = TypeVar("M", bound=Module)
_LAYERS = Linear, Embedding, _Sliding, MultiheadAttention, _Recurrent


class QuantizedWeight(Layer, Quantized):
    """A weight that stays packed, and that a layer or its function takes in place of a tensor.

    Each row has a scale for every `group` weights, or with None just one. The codes are the
    buffer that is named after the format, so a state dict fits no other format.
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
            raise ShapeError(f"a quantized weight has rows and columns, and this is {given.shape}")
        self.format, self.shape, self.dtype = format, given.shape, given.dtype
        device = device or (given.device if isinstance(given, Tensor) else None)
        values = given.detach() if isinstance(given, Tensor) else given
        matrix = _within_range(np.asarray(values).reshape(len(given), -1), format)
        whole = matrix.shape[1] + -matrix.shape[1] % GROUP_STEP
        self.group = None if format == HALF else min(int(group or whole), whole)
        parts = [matrix] if self.group is None else pack(matrix, FORMATS[format], self.group)
        for name, part in zip((format, "scales"), parts, strict=False):
            self.register_buffer(name, asarray(part, device=device))
        # It has no elements. Loading checks its shape, as padded rows cannot tell the weight's.
        self.register_buffer("extent", asarray(np.zeros((0, *self.shape), bool), device=device))

    def _parts(self) -> list[Tensor]:
        return [x for name, x in self._own_tensors().items() if name != "extent"]

    @property
    def device(self) -> Engine:
        """The engine that holds the codes."""
        return self._parts()[0].device

    @property
    def ndim(self) -> int:
        """The number of axes of the unpacked weight."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """Of the codes and the scales."""
        return sum(part.spec.nbytes for part in self._parts())

    def dequantize(self) -> Tensor:
        """The weight as a tensor. Under `jit`, it is not stored if just one kernel reads it."""
        return self._unpacked(self.dtype)

    def numpy(self) -> np.ndarray:
        """The unpacked weight, on the host."""
        return self.dequantize().numpy()

    @property
    def T(self) -> Tensor:
        """`dequantize().T`, so that `x @ layer.weight.T` goes on working."""
        return self.dequantize().T

    def __getitem__(self, key: Any) -> Tensor:
        return self.dequantize()[key]


def _check(format: str, group: int | None) -> None:
    check_choice(format, (HALF, *FORMATS), "the format of quantized weights")
    if group is not None and as_integer(group, "quantize: group", 1) % GROUP_STEP:
        raise ArgumentError(f"quantize: group is a multiple of {GROUP_STEP} or None, not {group}")


def _within_range(matrix: np.ndarray, format: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        narrow = matrix.astype(float16 if format == HALF else float32, copy=False)
    # With a scale, a weight may be rounded up by a tenth, and must still fit its dtype.
    largest = 0.9 * min(float(finfo(matrix.dtype).max), float(finfo(float32).max))
    if not float(np.abs(narrow).max()) < (math.inf if format == HALF else largest):
        raise ArgumentError(f"{format} cannot hold a weight of {np.abs(matrix).max()}")
    return narrow


def quantize(module: M, format: str, *, group: int | None = 32, embeddings: str | None = None) -> M:
    """Give the module's layers quantized weights, in place. After an error, nothing has changed.

    Embeddings, and layers that share their weight, get the format `embeddings`. A coarser one
    than int8 can ruin a tied output layer, so that is the default for all but float16. Weights
    that are quantized already stay.
    """
    if not isinstance(module, Module):
        raise DTypeError(f"quantize takes a module, not {type(module).__name__}")
    _check(format, group)
    if embeddings is None:
        embeddings = HALF if format == HALF else "int8"
    _check(embeddings, group)
    places = [
        (f"{prefix}.{name}".lstrip("."), layer, name, weight)
        for prefix, layer in module.named_modules()
        if isinstance(layer, _LAYERS)
        for name, weight in layer.named_parameters(recurse=False)
        if "weight" in name and weight.ndim > 1 and weight.size
    ]
    if not places:
        raise ArgumentError(
            f"quantize: {type(module).__name__} has no linear, embedding, convolution, attention "
            "or recurrent layer whose weights are not quantized yet"
        )
    tables = {id(weight) for _, layer, _, weight in places if isinstance(layer, Embedding)}
    packed: dict[int, QuantizedWeight] = {}
    for key, _, _, weight in places:
        if id(weight) not in packed:
            try:
                chosen = embeddings if id(weight) in tables else format
                packed[id(weight)] = QuantizedWeight(weight, chosen, group=group)
            except PolytapeError as error:
                raise type(error)(f"quantize: {key}: {error}") from None
    for _, layer, name, weight in places:
        setattr(layer, name, packed[id(weight)])
    return module
