"""The base class of the built-in layers, and the creation of their parameters."""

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
from polytape._ops.arguments import as_integer, as_integers, unwrap_scalar
from polytape._ops.creation import asarray, on_device
from polytape._tensor.context import setting
from polytape._tensor.dispatch import as_tensors
from polytape._tensor.tensor import ArrayLike, Tensor
from polytape.nn._module import Module, Parameter

T = TypeVar("T")
_skip_init = ContextVar("skipping", default=False)
_OPTION_TYPES = int | float | str | tuple | list


class Layer(Module):
    """A module whose plain attributes are options: `repr` shows them, as Python scalars."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value if name in self._buffers else unwrap_scalar(value))

    def extra_repr(self) -> str:
        shown = {name: x for name, x in own_dict(self).items() if isinstance(x, _OPTION_TYPES)}
        if isinstance(bias := own_dict(self).get("bias", False), Parameter | None):
            shown["bias"] = bias is not None
        return ", ".join(f"{name}={x!r}" for name, x in shown.items() if name[0] != "_")

    def _as_tensors(self, *inputs: ArrayLike) -> list[Tensor]:
        """Convert inputs to tensors, uploading host data to this layer's engine."""
        return as_tensors(*inputs, next(iter(self._tensors().values())))[:-1]

    def _store_sizes(self, minimum: int = 0, **sizes: int) -> None:
        """Check that each size is an integer of at least `minimum`, and store it."""
        for name, size in sizes.items():
            setattr(self, name, as_integer(size, f"{type(self).__name__}: {name}", minimum))


@dataclass_transform(eq_default=False)
def dataclass_layer(cls: type[T]) -> type[T]:
    """Turn the annotated attributes of a layer without parameters into constructor arguments."""
    return dataclass(eq=False, repr=False)(cls)


class Factory:
    """Creates a layer's tensors according to its `device` and `dtype` arguments."""

    def __init__(self, device: Engine | None, dtype: Any) -> None:
        with on_device(device):  # This checks that `device` is an engine.
            self._engine = device or current_engine()
        self._dtype = float32 if dtype is None else as_dtype(dtype)

    def full(self, shape: int | Shape, value: float, dtype: Any = None) -> Tensor:
        return asarray(np.full(shape, value, dtype or self._dtype), device=self._engine)

    def constant(self, shape: int | Shape, value: float) -> Parameter:
        return Parameter(self.full(shape, value))

    def uniform(self, shape: int | Shape, fan: float) -> Parameter:
        """Draw a parameter uniformly from ±1 / sqrt(fan)."""
        bound = 1 / math.sqrt(fan) if fan else 0.0
        return self._random(random.uniform, shape, -bound, bound)

    def normal(self, shape: int | Shape, std: float = 1.0) -> Parameter:
        return self._random(random.normal, shape, 0.0, std)

    def _random(self, draw: Callable[..., Tensor], shape: int | Shape, *args: float) -> Parameter:
        if _skip_init.get():
            spec = Spec(as_integers(shape, "a parameter's shape"), self._dtype)
            return Parameter(self._engine.context.allocate(spec))._mark_uninitialized()
        with self._engine.activate():
            return Parameter(draw(shape, *args).astype(self._dtype))


def skip_init(module_cls: Callable[..., T], *args: Any, **kwargs: Any) -> T:
    """Create a module without initializing the weights of its layers, which saves time.

    The weights hold arbitrary values until you load them.

    Args:
        module_cls: The module's class.
        *args: Passed to its constructor.
        **kwargs: Passed to its constructor.

    Example:
        >>> layer = nn.utils.skip_init(nn.Linear, 1, 1, bias=False)
        >>> _ = layer.load_state_dict({"weight": [[2.0]]})
    """
    with setting(_skip_init, True):
        return module_cls(*args, **kwargs)
