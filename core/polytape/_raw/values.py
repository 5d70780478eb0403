"""Converts host values to kernel arguments, and describes the parameters of C kernels."""

from __future__ import annotations

import functools
import math
import re
from typing import Any

import numpy as np

from polytape._base.dtypes import DType, Shape, as_array, kind, named
from polytape._base.errors import ArgumentError, DTypeError, ShapeError
from polytape._raw.contract import Parameter, Triple
from polytape._tensor.tensor import Tensor

_INTEGERS = {"char": 8, "short": 16, "int": 32, "long": 64, "longlong": 64}
_C_TYPES = {
    **{name: f"int{bits}" for name, bits in _INTEGERS.items()},
    **{f"u{name}": f"uint{bits}" for name, bits in _INTEGERS.items()},
    **{f"{u}int{bits}_t": f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("half", "__half"), "float16"),
    **dict.fromkeys(("nv_bfloat16", "__nv_bfloat16"), "bfloat16"),
    **{"float": "float32", "double": "float64", "bool": "bool"},
    **{"size_t": "uint64", "ptrdiff_t": "int64"},
}
_QUALIFIER = re.compile(r"\b(const|volatile|signed|_*restrict_*|__grid_constant__)\b|\*")


def numbers(value: Any, dtype: DType, shape: Shape, name: str) -> np.ndarray:
    """Convert host numbers to a declared dtype and shape.

    Args:
        value: A number, a sequence or an array. A flat one is reshaped if its size matches.
        dtype: The declared dtype.
        shape: The declared shape.
        name: What to call the value in error messages.

    Raises:
        ArgumentError: If an integer would wrap around or a float would overflow.

    Example:
        >>> from polytape import raw
        >>> raw.numbers([1, 2], pt.uint8, (2,), "size")
        array([1, 2], dtype=uint8)
    """
    try:
        array = np.asarray(None if isinstance(value, Tensor) else value)
    except ValueError:
        array = np.asarray(None)
    if kind(array.dtype) not in ("buif" if kind(dtype) == "f" else "bui") or array.dtype.names:
        raise DTypeError(f"{name} takes {dtype} from the host, and got {_describe(value)}")
    if array.shape != shape and not (array.ndim == 1 and array.size == math.prod(shape)):
        raise ShapeError(f"{name} takes numbers of the shape {shape}, and got {array.shape}")
    with np.errstate(over="ignore"):
        converted = as_array(array, dtype).reshape(shape)
    if kind(dtype) == "f":
        fits = np.array_equal(np.isfinite(converted).ravel(), np.isfinite(array).ravel())
    else:
        fits = converted.ravel().tolist() == array.ravel().tolist()
    if not fits:
        raise ArgumentError(f"{name} takes {dtype}, which cannot hold {_describe(value)}")
    return converted


def _describe(value: object) -> str:
    return "a tensor" if isinstance(value, Tensor) else f"{value!r:.60}"


def c_parameter(
    name: str,
    position: int,
    type: str,
    source: str,
    *,
    writable: bool,
    size: int | None = None,
    padded: bool = False,
) -> Parameter:
    """Describe a pointer or value argument of a C kernel.

    Args:
        name: The argument's name.
        position: Its position in the signature.
        type: Its type as the source spells it.
        source: The whole source, which is searched for typedefs.
        writable: Whether the kernel may write through the pointer.
        size: The size of a value in bytes, if the driver reports it.
        padded: Whether a vector of three takes the space of four in this language.
    """
    dtype, lanes = _c_type(type, source)
    padded = padded and lanes == 3
    if "*" in type:
        dtype = None if type.count("*") > 1 else dtype
        convert = functools.partial(_convert_pointer_argument, name, dtype)
        dtypes, unit = ((), 1) if dtype is None else ((dtype,), dtype.itemsize * lanes)
        slot = 0, position
        return Parameter(name, slot, "buffer", convert, writable, dtypes, unit, padded=padded)

    def pack(value: Any) -> bytes:
        if dtype is not None and not isinstance(value, bytes):
            data = numbers(value, dtype, (lanes,) if lanes > 1 else (), repr(name)).tobytes()
            if padded:
                data += bytes(dtype.itemsize)
        elif isinstance(value, bytes | np.generic | np.ndarray):
            data = bytes(value) if isinstance(value, bytes) else value.tobytes()
        else:
            raise DTypeError(
                f"{name!r} is a {type}, whose layout is not known: give a NumPy scalar, such as "
                f"np.float32(1), a structured one, or bytes, and not {_describe(value)}"
            )
        if size not in (None, len(data)):
            raise ArgumentError(f"{name!r} is a {type} of {size} bytes, and got {len(data)}")
        return data

    return Parameter(name, (0, position), "value", pack)


def local_parameter(name: str, position: int) -> Parameter:
    """Describe workgroup memory that is sized at launch. The user binds its size in bytes."""

    def pack(value: Any) -> bytes:
        size = numbers(value, named("uint32"), (), f"{name!r}, a number of bytes,")
        if not size:
            raise ArgumentError(f"{name!r} is workgroup memory, and needs more than 0 bytes")
        return size.tobytes()

    return Parameter(name, (0, position), "value", pack)


def check_threads(threads: Triple, each: Triple, total: int) -> None:
    """Raise ArgumentError unless a workgroup fits the limits on `each` axis and in `total`."""
    if math.prod(threads) > total or any(n > limit for n, limit in zip(threads, each, strict=True)):
        raise ArgumentError(
            f"a workgroup of {threads} threads is beyond this kernel's limits: {each} on the "
            f"axes, and {total} in all"
        )


def _c_type(type: str, source: str) -> tuple[DType | None, int]:
    """Return a C type's dtype and vector width, following plain typedefs in the source."""
    words = _QUALIFIER.sub(" ", type.replace("std::", "")).split()
    sign = "u" if "unsigned" in words else ""
    words = [word for word in words if word != "unsigned"] or ["int"]
    base = sign + "".join(word for word in words if word != "int" or len(words) == 1)
    if base in _C_TYPES:
        return named(_C_TYPES[base]), 1
    vector = re.fullmatch(r"(.+?)(2|3|4|8|16)", base)
    if vector and vector[1] in _C_TYPES:
        return named(_C_TYPES[vector[1]]), int(vector[2])
    typedefs = re.findall(
        rf"^\s*typedef\s+([\w\s]+?)\s+{re.escape(base)}\s*;", source, re.MULTILINE
    )
    return _c_type(typedefs[0], "") if len(typedefs) == 1 else (None, 1)


def _convert_pointer_argument(name: str, dtype: DType | None, value: Any) -> np.ndarray | bytes:
    if isinstance(value, np.ndarray | bytes):
        return value
    if dtype is None or not isinstance(value, list | tuple):
        raise DTypeError(
            f"{name!r} is a pointer, and takes a tensor or a Buffer, not {value!r:.60}"
        )
    return numbers(value, dtype, np.shape(value), repr(name))
