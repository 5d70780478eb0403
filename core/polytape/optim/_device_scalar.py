"""A scalar that the host sets and kernels read, so that changing it needs no recompilation."""

from __future__ import annotations

from typing import Any

from polytape._base.dtypes import DType
from polytape._engine.engine import Engine
from polytape._ops.creation import asarray
from polytape._tensor import context
from polytape._tensor.tensor import Tensor


class DeviceScalar:
    """A 0-d tensor whose value is cached on the host until a tensor or a `jit` function sets it."""

    def __init__(self, name: str, value: float, dtype: DType, device: Engine) -> None:
        self.tensor = asarray(value, dtype=dtype, device=device)
        self.tensor.name = name
        self._value, self._set_on_device = value, False

    def get(self) -> Any:
        """Return the value as a Python number, or as a tensor inside a `jit` function."""
        if context.recording.get() is not None:
            return self.tensor.detach()
        return self.tensor.item() if self._set_on_device else self._value

    def set(self, value: float | Tensor) -> None:
        self.tensor.assign(value if isinstance(value, float | int) else value.detach())
        if isinstance(value, Tensor) or context.recording.get() is not None:
            self._set_on_device = True
        else:
            self._value = value
