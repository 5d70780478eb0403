"""Maps ONNX's element types to dtypes, and checks values against a model's declared inputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx

import polytape as pt
from polytape.op import Spec
from polytape_onnx._errors import ModelError, decode_text
from polytape_onnx._limits import MAX_AXES, check_limit

_NAMES = (
    *("BOOL", "FLOAT16", "BFLOAT16", "FLOAT", "DOUBLE", "COMPLEX64", "COMPLEX128"),
    *(f"{sign}INT{bits}" for sign in ("", "U") for bits in (8, 16, 32, 64)),
)
_CODES = {onnx.TensorProto.DataType.Value(name) for name in _NAMES}
_MAX_SIZE, _MAX_NAME = 2**31 - 1, 100
# The dtype kinds that accept each kind of Python number. NumPy gives bfloat16 the kind V.
_ACCEPTING_KINDS = {"b": "b", "i": "uifVc", "u": "uifVc", "f": "fVc", "c": "c"}


def dtype_of(code: int) -> np.dtype:
    """Return the dtype for an ONNX element type."""
    if code in _CODES:
        return onnx.helper.tensor_dtype_to_np_dtype(code)
    known = code in onnx.TensorProto.DataType.values()
    name = onnx.TensorProto.DataType.Name(code).lower() if known else f"number {code}"
    raise pt.UnsupportedError(f"the dtype {name}")


@dataclass(frozen=True)
class Port:
    """An input or output of a model, as the model declares it.

    Attributes:
        name: Its name in the model.
        dtype: Its dtype, or None for an output that declares none.
        shape: Its sizes, or None if the rank is unknown. A dynamic size is its symbolic name, or
            `"?"` if it has none.
    """

    name: str
    dtype: np.dtype | None
    shape: tuple[int | str, ...] | None

    def __str__(self) -> str:
        sizes = "..." if self.shape is None else ", ".join(map(str, self.shape))
        return f"{'tensor' if self.dtype is None else self.dtype.name}[{sizes}]"


def check_input(port: Port, given: Any) -> pt.Tensor | np.ndarray:
    """Check a value against its port and return it. Python numbers get the port's dtype."""
    x = given if isinstance(given, pt.Tensor) else _array(port, given)
    wrong_shape = port.shape is not None and (
        len(port.shape) != x.ndim
        or any(isinstance(a, int) and a != b for a, b in zip(port.shape, x.shape, strict=True))
    )
    if wrong_shape or x.dtype != port.dtype:
        error = pt.ShapeError if wrong_shape else pt.DTypeError
        raise error(f"the input {port.name!r} must be {port}, but got {Spec(x.shape, x.dtype)}")
    return x


def dimensions_of(ports: Mapping[str, Port], *, shared: bool) -> dict[str, list[pt.Dim | None]]:
    """Return `jit`'s `dynamic`. With `shared`, the sizes that have one name are one dimension."""
    dims: dict[object, pt.Dim] = {}
    taken: set[str] = set()

    def dim(port: Port, axis: int, size: str) -> pt.Dim:
        key = size if shared and size != "?" else (port.name, axis)
        if key not in dims:
            name = size if key == size else f"{port.name}.shape[{axis}]"
            while name in taken or not name.isprintable() or len(name) > _MAX_NAME:
                name = f"size{len(dims)}" + "_" * (name.count("_") + 1 if name in taken else 0)
            taken.add(name)
            dims[key] = pt.Dim(name, max=_MAX_SIZE, optional=True)
        return dims[key]

    return {
        name: [
            dim(port, axis, size) if isinstance(size, str) else None
            for axis, size in enumerate(port.shape or ())
        ]
        for name, port in ports.items()
    }


def conflicting_sizes(ports: Mapping[str, Port], arguments: Mapping[str, Any]) -> str | None:
    """Describe two sizes that have the same name and differ, if there are any."""
    first: dict[str, tuple[int, str]] = {}
    for name, x in arguments.items():
        for declared, size in zip(ports[name].shape or (), x.shape, strict=False):
            if isinstance(declared, str) and declared != "?":
                known, source = first.setdefault(declared, (size, name))
                if known != size:
                    sizes = f"{known} in {source!r}, and {size} in {name!r}"
                    return f"the dimension {declared!r} is {sizes}"
    return None


def example(port: Port, shape: tuple[Any, ...]) -> np.ndarray:
    """Return zeros to record with in place of a real input."""
    try:
        return np.zeros(shape, port.dtype)
    except (MemoryError, ValueError) as error:
        raise pt.ShapeError(f"the input {port.name!r} cannot be {shape}: {error}") from None


def _array(port: Port, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given)
        if port.dtype is not None and not hasattr(given, "__array__"):
            accepting = _ACCEPTING_KINDS.get(array.dtype.kind, "")
            if port.dtype.kind in accepting or not array.size:
                return _convert_in_range(array, port.dtype)
    except (TypeError, ValueError, OverflowError) as error:
        raise pt.DTypeError(f"the input {port.name!r} is {port}: {error}") from None
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def _convert_in_range(numbers: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Convert to `dtype`. Floats may be rounded, but a value out of range raises."""
    with np.errstate(over="ignore"):
        converted = numbers.astype(dtype)
    is_exact = dtype.kind in "bui"
    lost = converted != numbers if is_exact else np.isinf(converted) & np.isfinite(numbers)
    if lost.any():
        raise OverflowError(f"{numbers[lost][0]} is out of bounds for {dtype}")
    return converted


def port_of(info: onnx.ValueInfoProto, *, typed: bool) -> Port:
    """Convert a ValueInfoProto. With `typed`, as for an input, it must declare a dtype."""
    kind, tensor = info.type.WhichOneof("value"), info.type.tensor_type
    if kind not in (None, "tensor_type"):
        raise pt.UnsupportedError(f"an input or output of the kind {kind.removesuffix('_type')}")
    if typed and not tensor.elem_type:
        raise ModelError(f"the input {info.name!r} has no type")
    check_limit(len(tensor.shape.dim), MAX_AXES, f"axes of {info.name!r}")
    sizes = tuple(
        size.dim_value
        if size.HasField("dim_value") and size.dim_value >= 0
        else decode_text(size.dim_param, f"a size of {info.name!r}") or "?"
        for size in tensor.shape.dim
    )
    dtype = dtype_of(tensor.elem_type) if tensor.elem_type else None
    return Port(info.name, dtype, sizes if tensor.HasField("shape") else None)
