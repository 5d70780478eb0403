"""Reads and writes plain safetensors files, for exchanging weights with other libraries."""

from __future__ import annotations

import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from polytape._base.dtypes import as_array, complex128, named
from polytape._base.errors import CheckpointError, DTypeError
from polytape._base.files import write_atomically
from polytape._tensor.tensor import ArrayLike

File = str | os.PathLike[str]
_DTYPES = {"BOOL", "BF16", "F16", "F32", "F64", "C64"}
_DTYPES |= {f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64)}


def storable(name: str, value: ArrayLike) -> np.ndarray:
    if not isinstance(name, str) or name == "__metadata__":
        raise DTypeError(
            f"a stored tensor's name must be a string other than '__metadata__', not {name!r}"
        )
    try:
        array = as_array(value)
    except DTypeError as error:
        raise DTypeError(f"{name!r}: {error}") from None
    if array.dtype == complex128:
        raise DTypeError(f"{name!r}: safetensors has no complex128")
    return array


def save_safetensors(
    path: File, tensors: Mapping[str, ArrayLike], metadata: Mapping[str, str] | None = None
) -> None:
    """Write named tensors to a safetensors file. A failure leaves an existing file intact.

    Args:
        path: The file to write.
        tensors: Tensors or arrays by name, such as a state dict. The format has no complex128.
        metadata: Strings to store in the file's header.

    Example:
        >>> pt.save_safetensors("weights.safetensors", {"w": pt.ones(2)})
        >>> pt.load_safetensors("weights.safetensors")
        {'w': array([1., 1.], dtype=float32)}
    """
    import safetensors.numpy  # Slow to import.

    if not isinstance(tensors, Mapping):
        raise DTypeError(f"tensors must be a dict, such as a state dict, not {tensors!r:.40}")
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise DTypeError("the keys and values of metadata must be strings")
    arrays = {name: storable(name, value) for name, value in tensors.items()}
    data = safetensors.numpy.save(arrays, dict(metadata) if metadata else None)
    write_atomically(path, [data])


def load_safetensors(path: File) -> dict[str, np.ndarray]:
    """Read a safetensors file into a dict of NumPy arrays, which `load_state_dict` accepts.

    Raises:
        CheckpointError: If the file is damaged or has an unsupported dtype. bfloat16 is supported.
    """
    return read(path)[0]


def read(path: File) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """Return a file's arrays and its metadata."""
    import safetensors

    Path(path).open("rb").close()  # Raises Python's own errors, which name the file.
    try:
        with safetensors.safe_open(os.fspath(path), framework="np") as file:
            dtypes = {name: file.get_slice(name).get_dtype() for name in file.offset_keys()}
            for name, dtype in dtypes.items():
                if dtype not in _DTYPES:
                    raise CheckpointError(f"{path}: {name!r} has the unsupported dtype {dtype}")
                if dtype == "BF16":
                    named("bfloat16")  # This registers the dtype's name with NumPy.
            return {name: file.get_tensor(name) for name in dtypes}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is damaged or is not a safetensors file: {error}") from None
