"""Arrays in raw memory, and the DLPack capsules that describe them.

NumPy makes the capsules, and only their fields are changed here. So no deleter is ever Python
code, which other libraries would call from any thread and while the interpreter ends.
"""

from __future__ import annotations

import ctypes
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from polytape._base.dtypes import NAMES, DType, Spec, named

# DLPack's name for a device: its type, and its index.
Place = tuple[int, int]
CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
HOST: Place = (CPU, 0)
VERSION = (1, 0)

_BFLOAT = 4
_FAMILIES = {0: "int", 1: "uint", 2: "float", _BFLOAT: "bfloat", 5: "complex", 6: "bool"}
_READ_ONLY, _IS_COPIED = 1, 2


class _Tensor(ctypes.Structure):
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


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_signature = ctypes.py_object, ctypes.c_char_p
_is_named = ctypes.PYFUNCTYPE(ctypes.c_int, *_signature)(("PyCapsule_IsValid", ctypes.pythonapi))
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_signature)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class View(NamedTuple):
    """An array at an address, which stays good while `owner` lives. `strides` count bytes."""

    address: int
    spec: Spec
    owner: object
    place: Place = HOST
    strides: tuple[int, ...] | None = None
    read_only: bool = False

    @property
    def is_dense(self) -> bool:
        """Whether the elements follow each other in row-major order."""
        shape, dtype = self.spec
        return all(
            shape[axis] == 1 or stride == math.prod(shape[axis + 1 :]) * dtype.itemsize
            for axis, stride in enumerate(self.strides or ())
        )

    def array(self, dtype: DType | None = None) -> np.ndarray:
        """NumPy's view of it. Unless the place is the host, its elements must not be touched."""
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
        holder = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(holder).view(dtype)


def view_of(array: np.ndarray) -> View:
    spec = Spec(array.shape, array.dtype)
    return View(array.ctypes.data, spec, array, HOST, array.strides, not array.flags.writeable)


def to_capsule(view: View, max_version: tuple[int, int] | None, *, copied: bool) -> Any:
    is_bfloat = view.spec.dtype.kind == "V"
    array: Any = view.array(np.dtype(np.uint16) if is_bfloat else None)
    capsule = array.__dlpack__(max_version=max_version)
    tensor, versioned = _opened(capsule)
    tensor.device[:] = view.place
    if not view.spec.size and view.place != HOST:
        tensor.data = 0
    if is_bfloat:
        tensor.code = _BFLOAT
    if copied and versioned:
        versioned.flags |= _IS_COPIED
    return capsule


def from_capsule(capsule: Any) -> View:
    """The capsule is left unconsumed as the owner, so that its maker's destructor frees it.

    One with no version cannot say that it is read-only, and so is taken to be, as NumPy does.
    """
    tensor, versioned = _opened(capsule)
    family = _FAMILIES.get(tensor.code, f"type {tensor.code} of ")
    name = family if (family, tensor.bits) == ("bool", 8) else f"{family}{tensor.bits}"
    if name not in NAMES or tensor.lanes != 1:
        lanes = f" in {tensor.lanes} lanes" * (tensor.lanes != 1)
        raise BufferError(f"no dtype matches DLPack's {name}{lanes}: convert the array first")
    spec, strides = Spec(tuple(tensor.shape[: tensor.ndim]), named(name)), None
    if tensor.strides:
        # CuPy's negative strides are right only once they have wrapped around, as they do in C.
        steps = tensor.strides[: tensor.ndim]
        strides = tuple(ctypes.c_int64(step * spec.dtype.itemsize).value for step in steps)
    read_only = versioned is None or bool(versioned.flags & _READ_ONLY)
    place = tensor.device[0], tensor.device[1]
    return View(tensor.data + tensor.byte_offset, spec, capsule, place, strides, read_only)


def _opened(capsule: Any) -> tuple[_Tensor, _Versioned | None]:
    if _is_named(capsule, b"dltensor"):
        return _Tensor.from_address(_contents(capsule, b"dltensor")), None
    if not _is_named(capsule, b"dltensor_versioned"):
        raise BufferError(f"__dlpack__ gave {capsule!r}, which is no unused DLPack capsule")
    versioned = _Versioned.from_address(_contents(capsule, b"dltensor_versioned"))
    if versioned.version[0] != VERSION[0]:
        raise BufferError(f"DLPack {versioned.version[0]} is not known; {VERSION[0]} is")
    return versioned.tensor, versioned
