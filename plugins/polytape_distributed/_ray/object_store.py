"""Sends a model to Ray's workers through the object store."""

from __future__ import annotations

import pickle
import sys
from typing import Any

import numpy as np


def running_ray() -> Any:
    """Return the `ray` module if this process is part of a cluster, or else None."""
    ray = sys.modules.get("ray")
    return ray if ray is not None and ray.is_initialized() else None


class SharedValue:
    """A pickled value that is put in the cluster's object store once, for all workers."""

    def __init__(self, contents: Any) -> None:
        """`contents` is a byte array, which Ray maps without a copy, or an object reference."""
        self._contents = contents
        self._stored: tuple[object, Any] = None, None

    @classmethod
    def of(cls, value: object) -> SharedValue:
        return cls(np.frombuffer(pickle.dumps(value, pickle.HIGHEST_PROTOCOL), np.uint8))

    def open(self) -> Any:
        local = isinstance(self._contents, np.ndarray)
        return pickle.loads(self._contents if local else running_ray().get(self._contents))

    def __reduce__(self) -> tuple[type[SharedValue], tuple[Any]]:
        ray = running_ray()
        if ray is None or not isinstance(self._contents, np.ndarray):
            return SharedValue, (self._contents,)
        context = ray.get_runtime_context()
        # A reference is valid only within its job.
        owner = context.get_node_id(), context.get_job_id()
        if self._stored[0] != owner:
            self._stored = owner, ray.put(self._contents)
        return SharedValue, (self._stored[1],)
