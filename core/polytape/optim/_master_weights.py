"""Master weights: float32 copies of half-precision parameters, which preserve small updates."""

from __future__ import annotations

import functools
from collections import UserDict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import Any

import numpy as np

from polytape._base.dtypes import float16, float32
from polytape._base.errors import DTypeError
from polytape._ops.creation import asarray
from polytape._ops.elementwise.casts import upcast_half
from polytape._ops.elementwise.comparison import where
from polytape._tensor import context
from polytape._tensor.replicas import shares_data
from polytape._tensor.tensor import Tensor

# During `GradScaler.step`, this is the scale by which the gradients were divided.
loss_scale: ContextVar[Tensor | None] = ContextVar("loss_scale", default=None)
_current_step: ContextVar[_Float32Step | None] = ContextVar("running", default=None)


class MasterWeight:
    """The float32 copy of one parameter.

    An element of `weight` is used only while it rounds to the parameter's element. Any other write
    to the parameter therefore takes precedence, and `weight` can start as zeros.
    """

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self.weight = self._zeros("master_weight", float32)
        # `GradScaler` keeps the scaled gradient here, since the unscaled one underflows in float16.
        self.scaled_grad = (
            self._zeros("scaled_grad", float16) if parameter.dtype == float16 else None
        )

    def _zeros(self, name: str, dtype: np.dtype) -> Tensor:
        tensor = asarray(np.zeros(self._parameter.shape, dtype), device=self._parameter.device)
        tensor.name = f"{self._parameter.name or 'state'}.{name}"
        return tensor

    def read(self) -> Tensor:
        """Return the parameter's value in float32."""
        value = self._parameter.detach()
        return where(self.weight.astype(value.dtype) == value, self.weight, upcast_half(value))

    def write(self, value: Tensor) -> None:
        """Store a float32 value, and round it into the parameter."""
        self.weight.assign(value)
        self._parameter.assign(value.astype(self._parameter.dtype))

    def widened_grad(self, grad: Tensor) -> Tensor:
        """Return the gradient in float32, unscaled exactly unless it has changed since."""
        scale = loss_scale.get()
        if scale is None or self.scaled_grad is None:
            return upcast_half(grad)
        exact = self.scaled_grad * (1 / scale)
        return where((exact.astype(float16) == grad).all(), exact, upcast_half(grad))


class Float32State(UserDict[str, Any]):
    """The optimizer state of a half-precision parameter. It upcasts the tensors stored in it."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = upcast_half(value) if isinstance(value, Tensor) else value


class _Float32Step:
    """One call of a subclass's `step`, which sees float32 copies of half-precision parameters."""

    def __init__(self, owner: str, masters: Mapping[Tensor, MasterWeight]) -> None:
        self.masters, self._owner = masters, owner
        self.copies: dict[Tensor, Tensor] = {}
        self.delegated = False  # Whether a built-in rule has made the update.
        self._seen: dict[Tensor, tuple[Tensor, Tensor | None]] = {}
        self._load()

    @context.no_grad_or_autocast()
    def _load(self) -> None:
        for parameter, master in self.masters.items():
            value, grad = master.read(), parameter.grad
            copy = self.copies.setdefault(parameter, value)
            copy.traced().set_impl(value.impl)
            copy.name, copy.requires_grad = parameter.name, parameter.requires_grad
            copy.grad = None if grad is None else master.widened_grad(grad)
            self._seen[parameter], self._seen[copy] = _snapshot(parameter), _snapshot(copy)

    @context.no_grad_or_autocast()
    def store(self) -> None:
        """Propagate the step's changes from the copies to the parameters."""
        for parameter, copy in self.copies.items():
            (value, grad), (old_value, old_grad) = _snapshot(copy), self._seen[copy]
            written = not _is_same(value, old_value)
            bypassed = not _is_same(parameter.detach(), self._seen[parameter][0])
            if bypassed and (written or not self.delegated):
                raise DTypeError(
                    f"{self._owner}.step wrote to a {parameter.dtype} parameter through its own "
                    "reference, which rounds small updates away: take the parameters from "
                    "self.param_groups or self.state, which hold float32 copies"
                )
            if written:
                self.masters[parameter].write(value)
            if not _is_same(grad, old_grad):
                parameter.grad = None if grad is None else grad.astype(parameter.dtype)

    def call_outside(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call a function that must see the real parameters, such as a closure."""
        self.store()
        try:
            with context.setting(_current_step, None):
                return function(*args, **kwargs)
        finally:
            self._load()


def _snapshot(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return aliases of a tensor and its gradient. `shares_data` then detects a later write."""
    return tensor.detach(), None if tensor.grad is None else tensor.grad.detach()


def _is_same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else shares_data(a, b)


def float32_copies(masters: Mapping[Tensor, MasterWeight]) -> Mapping[Tensor, Tensor]:
    """Return the copies that replace the parameters while a subclass's `step` is running."""
    running = _current_step.get()
    return running.copies if running is not None and running.masters is masters else {}


def step_on_float32_copies(
    optimizer: Any, masters: Mapping[Tensor, MasterWeight], /, *args: Any, **kwargs: Any
) -> Any:
    """Call a subclass's `step`, which is unaware of master weights, on float32 copies."""
    step = type(optimizer).step
    if hasattr(step, "tape"):
        raise DTypeError(
            f"{type(optimizer).__name__}.step is a jit function, so it cannot use the master "
            "weights of half-precision parameters: apply jit to the function that calls it"
        )
    if float32_copies(masters):
        return step(optimizer, *args, **kwargs)
    running = _Float32Step(type(optimizer).__name__, masters)

    def wrap(x: Any) -> Any:
        return functools.partial(running.call_outside, x) if callable(x) else x

    with context.setting(_current_step, running):
        result = step(optimizer, *map(wrap, args), **{n: wrap(x) for n, x in kwargs.items()})
    running.store()
    return result


def call_on_parameters(
    masters: Mapping[Tensor, MasterWeight], method: Callable[[], None], *, updates: bool
) -> None:
    """Call a built-in method on the real parameters, even from inside a subclass's `step`."""
    running = _current_step.get()
    if running is None or running.masters is not masters:
        return method()
    running.call_outside(method)
    running.delegated |= updates
