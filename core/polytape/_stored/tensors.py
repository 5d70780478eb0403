"""Plain safetensors files: named arrays and some text, as other libraries read and write them."""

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
        raise DTypeError(f"a stored tensor's name is a string of its own, not {name!r}")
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
    """Write tensors or arrays, such as a state dict. A failure leaves the old file whole."""
    import safetensors.numpy  # Slow to import.

    if not isinstance(tensors, Mapping):
        raise DTypeError(f"tensors are given as a dict, such as a state dict, not {tensors!r:.40}")
    if not all(isinstance(text, str) for pair in (metadata or {}).items() for text in pair):
        raise DTypeError("the keys and the values of metadata are strings")
    arrays = {name: storable(name, value) for name, value in tensors.items()}
    data = safetensors.numpy.save(arrays, dict(metadata) if metadata else None)
    write_atomically(path, [data])


def load_safetensors(path: File) -> dict[str, np.ndarray]:
    """The arrays of a safetensors file, as `load_state_dict` takes them."""
    return read(path)[0]


def read(path: File) -> tuple[dict[str, np.ndarray], dict[str, str]]:
    """The arrays and the metadata."""
    import safetensors

    Path(path).open("rb").close()  # For Python's own errors, which name the file.
    try:
        with safetensors.safe_open(os.fspath(path), framework="np") as file:
            dtypes = {name: file.get_slice(name).get_dtype() for name in file.offset_keys()}
            for name, dtype in dtypes.items():
                if dtype not in _DTYPES:
                    raise CheckpointError(f"{path}: {name!r} has the unsupported dtype {dtype}")
                if dtype == "BF16":
                    named("bfloat16")  # From then on, NumPy knows it by its name.
            return {name: file.get_tensor(name) for name in dtypes}, file.metadata() or {}
    except safetensors.SafetensorError as error:
        raise CheckpointError(f"{path} is damaged, or is no safetensors file: {error}") from None
