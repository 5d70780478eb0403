"""Describes arrays in raw memory, and converts them to and from DLPack capsules.

NumPy creates the capsules, and this module only edits their fields. The deleter is therefore never
Python code, which matters because other libraries call it from any thread and during shutdown.
"""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from polytape._base.dtypes import NAMES, DType, Spec, named

# A DLPack device: its type and its index.
Place = tuple[int, int]
CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
HOST: Place = (CPU, 0)
VERSION = (1, 0)

_BFLOAT = 4
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", _BFLOAT: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY, _IS_COPIED = 1, 2


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device", ctypes.c_int32 * 2),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _DLManagedTensorVersioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _DLTensor),
    )


_signature = ctypes.py_object, ctypes.c_char_p
_capsule_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, *_signature)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_signature)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    """An array in raw memory.

    Attributes:
        address: The address of the first element.
        spec: The shape and the dtype.
        owner: An object that keeps the memory valid for as long as it lives.
        place: The DLPack device type and index.
        strides: The strides in bytes, or None for row-major order.
        read_only: Whether the memory must not be written.
    """

    address: int
    spec: Spec
    owner: object
    place: Place = HOST
    strides: tuple[int, ...] | None = None
    read_only: bool = False

    @property
    def is_dense(self) -> bool:
        """Whether the array is contiguous in row-major order."""
        shape, dtype = self.spec
        return all(
            shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) * dtype.itemsize
            for axis, stride in enumerate(self.strides or ())
        )

    def array(self, dtype: DType | None = None) -> np.ndarray:
        """Wrap the memory in a NumPy array. Its elements may be accessed only on the host."""
        dtype = dtype or self.spec.dtype
        if not self.spec.size:
            return np.empty(self.spec.shape, dtype)
        interface = {
            "shape": self.spec.shape,
            "typestr": f"|V{dtype.itemsize}",
            "data": (self.address, self.read_only),
            "strides": self.strides,
            "version": 3,
        }
        wrapper = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(wrapper).view(dtype)


def view_of(array: np.ndarray) -> View:
    spec = Spec(array.shape, array.dtype)
    return View(array.ctypes.data, spec, array, HOST, array.strides, not array.flags.writeable)


def to_capsule(view: View, max_version: tuple[int, int] | None, *, copied: bool) -> Any:
    is_bfloat = view.spec.dtype.kind == "V"
    array: Any = view.array(np.dtype(np.uint16) if is_bfloat else None)
    capsule = array.__dlpack__(max_version=max_version)
    tensor, versioned = _open_capsule(capsule)
    tensor.device[:] = view.place
    if not view.spec.size and view.place != HOST:
        tensor.data = 0
    if is_bfloat:
        tensor.code = _BFLOAT
    if copied and versioned:
        versioned.flags |= _IS_COPIED
    return capsule


def from_capsule(capsule: Any) -> View:
    """Describe a capsule's array. The capsule is not consumed, so its own destructor frees it.

    An unversioned capsule has no read-only flag, so it is treated as read-only, as in NumPy.
    """
    tensor, versioned = _open_capsule(capsule)
    family = _TYPE_CODES.get(tensor.code, f"type {tensor.code} of ")
    name = family if (family, tensor.bits) == ("bool", 8) else f"{family}{tensor.bits}"
    if name not in NAMES or tensor.lanes != 1:
        lanes = f" in {tensor.lanes} lanes" if tensor.lanes != 1 else ""
        raise BufferError(f"no dtype matches DLPack's {name}{lanes}: convert the array first")
    spec, strides = Spec(tuple(tensor.shape[: tensor.ndim]), named(name)), None
    if tensor.strides:
        # CuPy's negative strides are correct only after wrapping to int64, as they would in C.
        steps = tensor.strides[: tensor.ndim]
        strides = tuple(ctypes.c_int64(step * spec.dtype.itemsize).value for step in steps)
    read_only = versioned is None or bool(versioned.flags & _READ_ONLY)
    place = tensor.device[0], tensor.device[1]
    return View(tensor.data + tensor.byte_offset, spec, capsule, place, strides, read_only)


def _open_capsule(capsule: Any) -> tuple[_DLTensor, _DLManagedTensorVersioned | None]:
    if _capsule_is_valid(capsule, b"dltensor"):
        return _DLTensor.from_address(_capsule_pointer(capsule, b"dltensor")), None
    if not _capsule_is_valid(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ returned {capsule!r}, which is not an unused DLPack capsule")
    versioned = _DLManagedTensorVersioned.from_address(
        _capsule_pointer(capsule, b"dltensor_versioned")
    )
    if versioned.version[0] != VERSION[0]:
        raise BufferError(
            f"DLPack version {versioned.version[0]} is not supported, only version {VERSION[0]}"
        )
    return versioned.tensor, versioned
