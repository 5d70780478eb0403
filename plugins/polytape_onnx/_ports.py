"""ONNX's element types, and a model's inputs and outputs as it declares them."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import polytape as pt
from polytape.op import Spec
from polytape_onnx._errors import ModelError, text_of
from polytape_onnx._limits import MOST_AXES, at_most

_NAMES = (
    *("BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", "COMPLEX64", "COMPLEX128"),
    *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
)
_CODES = {onnx.TensorProto.DataType.Value(name) for name in _NAMES}
# The kinds of dtype that take each kind of Python number. To NumPy, bfloat16 is of the kind V.
_TAKERS = {"b": "b", "i": "uifVc", "u": "uifVc", "f": "fVc", "c": "c"}


def dtype_of(code: int) -> np.dtype:
    """The dtype for one of ONNX's element types."""
    if code in _CODES:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    known = code in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(code).lower() if known else f"number {code}"
    raise pt.UnsupportedError(f"the dtype {name}")


@dataclass(frozen=True)
class Port:
    """An input or an output. A size that the model leaves open is a name, or `"?"`."""

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{'tensor' if self.dtype is None else self.dtype.name}[{sizes}]"


def admitted(port: Port, given: Any) -> pt.Tensor | np.ndarray:
    """What was given for an input, if it fits. Python's numbers take its dtype."""
    x = given if isinstance(given, pt.Tensor) else _array(port, given)
    wrong_shape = port.shape is not None and (
        len(port.shape) != x.ndim
        or any(isinstance(a, int) and a != b for a, b in zip(port.shape, x.shape, strict=True))
    )
    if wrong_shape or x.dtype != port.dtype:
        error = pt.ShapeError if wrong_shape else pt.DTypeError
        raise error(f"the input {port.name!r} is {port}, and got {Spec(x.shape, x.dtype)}")
    return x


def example(port: Port, shape: tuple[Any, ...]) -> np.ndarray:
    """Zeros that stand for an input in a recording."""
    try:
        return np.zeros(shape, port.dtype)
    except (MemoryError, ValueError) as error:
        raise pt.ShapeError(f"the input {port.name!r} cannot be {shape}: {error}") from None


def _array(port: Port, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
        if port.dtype is not None and not hasattr(given, "__array__"):
            takers = _TAKERS.get(array.dtype.kind, "")
            if port.dtype.kind in takers or not array.size:
                return _converted(array, port.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise pt.DTypeError(f"the input {port.name!r} is {port}: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _converted(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Floats are rounded, and no number leaves the dtype's range."""
    with np.errstate(over="ignore"):
        converted = numbers.astype(dtype)
    is_exact = dtype.kind in "bui"
    lost = converted != numbers if is_exact else np.isinf(converted) & np.isfinite(numbers)
    if lost.any():
        raise OverflowError(f"{numbers[lost][0]} is out of bounds for {dtype}")
    return converted


def port_of(info: onnx.ValueInfoProto, *, typed: bool) -> Port:
    """An input must be `typed`. An output need not say what it is."""
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    if kind not in (None, "tensor_type"):
        raise pt.UnsupportedError(f"an input or output of the kind {kind.removesuffix('_type')}")
    if typed and not tensor.elem_type:
        raise ModelError(f"the input {info.name!r} has no type")
    at_most(len(tensor.shape.dim), MOST_AXES, f"axes of {info.name!r}")
    sizes = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else text_of(size.dim_param, f"a size of {info.name!r}") or "?"
        for size in tensor.shape.dim
    )
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return Port(info.name, dtype, sizes if tensor.HasField("shape") else None)
