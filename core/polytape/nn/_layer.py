"""What the built-in layers share: options, and the making of parameters."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, dataclass_transform

import numpy as np

from polytape import random
from polytape._base.dtypes import Shape, Spec, as_dtype, float32
from polytape._base.versioned import own_dict
from polytape._engine.engine import Engine, current_engine
from polytape._engine.storage import Storage
from polytape._ops.arguments import as_integer, as_integers, unboxed
from polytape._ops.creation import asarray, on
from polytape._tensor.context import setting
from polytape._tensor.dispatch import together
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn._module import Module, Parameter

T = TypeVar("T")
_skipping = ContextVar("skipping", default=False)
_OPTION = int | float | str | tuple | list


class Layer(Module):
    """Its plain attributes are options: they are printed, and NumPy scalars become Python's."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value if name in self._buffers else unboxed(value))

    def extra_repr(self) -> str:
        shown = {name: x for name, x in own_dict(self).items() if isinstance(x, _OPTION)}
        if isinstance(bias := own_dict(self).get("bias", False), Parameter | None):
            shown["bias"] = bias is not None
        return ", ".join(f"{name}={x!r}" for name, x in shown.items() if name[0] != "_")

    def _here(self, *inputs: ArrayLike) -> list[Tensor]:
        """Tensors all, with host data put on this layer's engine."""
        return together(*inputs, next(iter(self._tensors().values())))[:-1]

    def _sizes(self, least: int = 0, **sizes: int) -> None:
        """Keep these as options, if each is an integer of at least so much."""
        for name, size in sizes.items():
            setattr(self, name, as_integer(size, f"{type(self).__name__}: {name}", least))


@dataclass_transform(eq_default=False)
def options(cls: type[T]) -> type[T]:
    """Makes the annotated attributes of a layer with no parameters its arguments."""
    return dataclass(eq=False, repr=False)(cls)


class Factory:
    """Makes a layer's tensors, for its arguments `device` and `dtype`."""

    def __init__(self, device: Engine | None, dtype: Any) -> None:
        with on(device):  # It checks that this is an engine.
            self._engine = device or current_engine()
        self._dtype = float32 if dtype is None else as_dtype(dtype)

    def full(self, shape: int | Shape, value: float, dtype: Any = None) -> Tensor:
        return asarray(np.full(shape, value, dtype or self._dtype), device=self._engine)

    def constant(self, shape: int | Shape, value: float) -> Parameter:
        return Parameter(self.full(shape, value))

    def uniform(self, shape: int | Shape, fan: float) -> Parameter:
        """Within 1 / sqrt(fan)."""
        bound = 1 / math.sqrt(fan) if fan else 0.0
        return self._drawn(random.uniform, shape, -bound, bound)

    def normal(self, shape: int | Shape, std: float = 1.0) -> Parameter:
        return self._drawn(random.normal, shape, 0.0, std)

    def _drawn(self, draw: Callable[..., Tensor], shape: int | Shape, *how: float) -> Parameter:
        if _skipping.get():
            spec = Spec(as_integers(shape, "a parameter's shape"), self._dtype)
            with self._engine._guard():
                return Parameter(Tensor(spec, Storage(self._engine, spec.nbytes)))._blanked()
        with self._engine.activate():
            return Parameter(draw(shape, *how).astype(self._dtype))


def skip_init(module_cls: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Make a module whose layers draw no weights, and so hold anything until they are loaded."""
    with setting(_skipping, True):
        return module_cls(*args, **kwargs)
