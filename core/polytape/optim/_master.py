"""Master weights: float32 copies of half-precision parameters, which keep small updates."""

from __future__ import annotations

import functools
from collections import UserDict
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

import numpy as np

from polytape._base.dtypes import float16, float32
from polytape._base.errors import DTypeError
from polytape._ops.casts import widened
from polytape._ops.creation import asarray
from polytape._ops.logic import where
from polytape._tensor import context
from polytape._tensor.replicas import shares_data
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape.optim._optimizer import Optimizer

# The loss scale that `GradScaler` has divided the gradients by, during its `step`.
loss_scale: ContextVar[Tensor | None] = ContextVar("loss_scale", default=None)
_running: ContextVar[_Float32Step | None] = ContextVar("running", default=None)


class MasterWeight:
    """An element of `weight` counts only while it rounds to the parameter's.

    So whatever else writes to the parameter wins, and zeros stand for "no copy yet".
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
        """The parameter's value in float32."""
        value = self._parameter.detach()
        return where(self.weight.astype(value.dtype) == value, self.weight, widened(value))

    def write(self, value: Tensor) -> None:
        """Keep a float32 value, and round it into the parameter."""
        self.weight.assign(value)
        self._parameter.assign(value.astype(self._parameter.dtype))

    def widened_grad(self, grad: Tensor) -> Tensor:
        """In float32, with what unscaling rounded away, unless it has been changed since."""
        scale = loss_scale.get()
        if scale is None or self.scaled_grad is None:
            return widened(grad)
        exact = self.scaled_grad * (1 / scale)
        return where((exact.astype(float16) == grad).all(), exact, widened(grad))


class Float32State(UserDict[str, Any]):
    """The state of a half-precision parameter, which widens what `zeros_like(parameter)` gives."""

    def __setitem__(self, name: str, value: Any) -> None:
        self.data[name] = widened(value) if isinstance(value, Tensor) else value


class _Float32Step:
    """One call of a subclass's `step`, which works on float32 `copies` of the half parameters."""

    def __init__(self, owner: str, masters: Mapping[Tensor, MasterWeight]) -> None:
        self.masters, self._owner = masters, owner
        self.copies: dict[Tensor, Tensor] = {}
        self.delegated = False  # Whether a built-in rule has made the update.
        self._seen: dict[Tensor, tuple[Tensor, Tensor | None]] = {}
        self._load()

    @context.as_written()
    def _load(self) -> None:
        for parameter, master in self.masters.items():
            value, grad = master.read(), parameter.grad
            copy = self.copies.setdefault(parameter, value)
            copy._live()._hold(value._data)
            copy.name, copy.requires_grad = parameter.name, parameter.requires_grad
            copy.grad = None if grad is None else master.widened_grad(grad)
            self._seen[parameter], self._seen[copy] = _snapshot(parameter), _snapshot(copy)

    @context.as_written()
    def store(self) -> None:
        """Pass what the step did to the copies on to the parameters."""
        for parameter, copy in self.copies.items():
            (value, grad), (old_value, old_grad) = _snapshot(copy), self._seen[copy]
            written = not _is_same(value, old_value)
            bypassed = not _is_same(parameter.detach(), self._seen[parameter][0])
            if bypassed and (written or not self.delegated):
                raise DTypeError(
                    f"{self._owner}.step wrote to a {parameter.dtype} parameter through a "
                    "reference of its own, where small updates are rounded away: take the "
                    "parameters from self.param_groups or self.state, which give float32 copies"
                )
            if written:
                self.masters[parameter].write(value)
            if not _is_same(grad, old_grad):
                parameter.grad = None if grad is None else grad.astype(parameter.dtype)

    def outside(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Call what works on the parameters themselves, such as a closure."""
        self.store()
        try:
            with context.setting(_running, None):
                return function(*args, **kwargs)
        finally:
            self._load()


def _snapshot(tensor: Tensor) -> tuple[Tensor, Tensor | None]:
    """These share the data, so that a later write moves the tensor to other data."""
    return tensor.detach(), None if tensor.grad is None else tensor.grad.detach()


def _is_same(a: Tensor | None, b: Tensor | None) -> bool:
    return a is b if a is None or b is None else shares_data(a, b)


def float32_copies(masters: Mapping[Tensor, MasterWeight]) -> Mapping[Tensor, Tensor]:
    """What takes the place of an optimizer's half parameters, while a subclass's `step` runs."""
    running = _running.get()
    return running.copies if running is not None and running.masters is masters else {}


def step_on_float32_copies(optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
    """Call the `step` of a subclass, which knows nothing of master weights."""
    step = type(optimizer).step
    if hasattr(step, "tape"):
        raise DTypeError(
            f"{type(optimizer).__name__}.step is a jit function, which cannot be given the master "
            "weights of half-precision parameters: put jit on the function that calls it"
        )
    if float32_copies(optimizer._masters):
        return step(optimizer, *args, **kwargs)
    running = _Float32Step(type(optimizer).__name__, optimizer._masters)

    def passed(x: Any) -> Any:
        return functools.partial(running.outside, x) if callable(x) else x

    with context.setting(_running, running):
        result = step(optimizer, *map(passed, args), **{n: passed(x) for n, x in kwargs.items()})
    running.store()
    return result


def on_parameters(
    masters: Mapping[Tensor, MasterWeight], method: Callable[[], None], *, updates: bool
) -> None:
    """Call a built-in method, which a subclass's `step` may have called, on the parameters."""
    running = _running.get()
    if running is None or running.masters is not masters:
        return method()
    running.outside(method)
    running.delegated |= updates
