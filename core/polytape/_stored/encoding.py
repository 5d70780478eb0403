"""Encodes nested data as JSON, with its tensors stored separately under their dotted paths."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from polytape._base.errors import CheckpointError, DTypeError
from polytape._base.tree import check_depth
from polytape._stored.tensors import storable


def checksum(array: np.ndarray) -> int:
    return zlib.crc32(array.reshape(-1).view(np.uint8).data)


def encode(value: Any, path: str, arrays: dict[str, np.ndarray], depth: int = 0) -> Any:
    """Convert a value to JSON data, moving its tensors into `arrays`.

    Tensors, tuples and dicts become objects that are tagged with "tensor", "tuple" or "dict".
    """
    if isinstance(value, np.bool_ | np.integer | np.floating):
        return value.item()
    if isinstance(value, int | float | str | None):
        return value
    if hasattr(value, "__array__"):
        while path in arrays:  # Paths can collide, as in {"a.b": x, "a": {"b": y}}.
            path += "_"
        array = arrays[path] = storable(path, value)
        return {"tensor": path, "shape": array.shape, "crc32": checksum(array)}
    depth = check_depth(depth)
    if isinstance(value, list | tuple):
        items = [encode(item, f"{path}.{i}", arrays, depth) for i, item in enumerate(value)]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, Mapping):
        if invalid := [key for key in value if not isinstance(key, int | str)]:
            raise DTypeError(
                f"{path} has the key {invalid[0]!r}, which is not a string or an integer"
            )
        return {
            "dict": [[key, encode(x, f"{path}.{key}", arrays, depth)] for key, x in value.items()]
        }
    raise DTypeError(
        f"{path} is a {type(value).__name__}, but a checkpoint holds only tensors, numbers, "
        "strings, None, and lists, tuples and dicts of these"
    )


def decode(data: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    match data:
        case {"tensor": str(name), "shape": list(shape), "crc32": int(expected)}:
            if name not in arrays:
                raise CheckpointError(f"the tensor {name!r} is missing")
            if (found := arrays[name].shape) != tuple(shape):
                raise CheckpointError(f"{name!r} was saved as {tuple(shape)}, but is {found}")
            if checksum(arrays[name]) != expected:
                raise CheckpointError(f"the tensor {name!r} has changed since it was saved")
            return arrays[name]
        case {"tuple": list(items)}:
            return tuple(decode(items, arrays))
        case {"dict": list(pairs)}:
            return {key: decode(value, arrays) for key, value in pairs}
        case list():
            return [decode(item, arrays) for item in data]
        case dict():
            raise CheckpointError(f"its contents are damaged at {data!r:.60}")
    return data
