"""Carries a model to Ray's workers."""

from __future__ import annotations

import pickle
import sys
from typing import Any

import numpy as np


def running_ray() -> Any:
    """Ray, if this process is part of a cluster, or else None."""
    ray = sys.modules.get("ray")
    return ray if ray is not None and ray.is_initialized() else None


class Parcel:
    """A pickled value. In a cluster it is put in the object store once, and fetched from there."""

    def __init__(self, contents: Any) -> None:
        """The contents are the bytes as an array, which Ray maps with no copy, or a reference."""
        self._contents = contents
        self._stored: tuple[object, Any] = None, None

    @classmethod
    def of(cls, value: object) -> Parcel:
        return cls(np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8))

    def open(self) -> Any:
        local = isinstance(self._contents, np.ndarray)
        return pickle.loads(self._contents if local else running_ray().get(self._contents))

    def __reduce__(self) -> tuple[type[Parcel], tuple[Any]]:
        if (ray := running_ray()) is None or not isinstance(self._contents, np.ndarray):
            return Parcel, (self._contents,)
        context = ray.get_runtime_context()
        owner = context.get_node_id(), context.get_job_id()  # A reference ends with its job.
        if self._stored[0] != owner:
            self._stored = owner, ray.put(self._contents)
        return Parcel, (self._stored[1],)
