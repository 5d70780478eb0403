"""Dynamic loss scaling, which keeps float16 gradients from underflowing."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from polytape._base.errors import ArgumentError, GradientError
from polytape._engine.engine import Engine
from polytape._ops.arguments import as_integer
from polytape._ops.creation import asarray
from polytape._ops.elementwise.comparison import isfinite, where
from polytape._tensor import context
from polytape._tensor.restore import assign_all, check_keys
from polytape._tensor.tensor import Tensor
from polytape.optim._master_weights import loss_scale
from polytape.optim._optimizer import Optimizer

_OPTIONS = ("growth_factor", "backoff_factor", "growth_interval")


class GradScaler:
    """Scales the loss up and the gradients back down, and skips steps whose gradients overflow.

    It decides on the device, so it never waits and can be used inside `jit`. With several
    optimizers, an overflow also skips the steps of those that follow before `update`.

    Args:
        device: The engine that holds the scale, by default the current one.
        init_scale: The initial scale.
        growth_factor: Multiplies the scale after `growth_interval` steps without an overflow.
        backoff_factor: Multiplies the scale after an overflow.
        growth_interval: The number of consecutive good steps before the scale grows.
        enabled: With False, nothing is scaled and `step` simply calls the optimizer.

    Example:
        >>> w = nn.Parameter([1.0])
        >>> optimizer, scaler = pt.optim.SGD([w], lr=0.25), pt.optim.GradScaler()
        >>> scaler.scale((w * w).sum()).backward()
        >>> scaler.step(optimizer)
        >>> scaler.update()
        >>> w.tolist(), scaler.get_scale()
        ([0.5], 65536.0)
    """

    def __init__(
        self,
        device: Engine | None = None,
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        context.refuse_recording("a scaler")
        if not init_scale > 0:
            raise ArgumentError(f"init_scale must be positive, not {init_scale}")
        self._options = _checked(growth_factor, backoff_factor, growth_interval)
        self._enabled = enabled
        self._scale, self._good_steps, self._overflows = (
            asarray(value, device=device) for value in (float(init_scale), 0, 0)
        )
        self._scale.name, self._good_steps.name = "scaler.scale", "scaler.good_steps"
        self._overflows.name = "scaler.overflows"
        # The last method called for each optimizer since `update`.
        self._stages: dict[Optimizer, str] = {}

    def scale(self, outputs: Tensor) -> Tensor:
        """Return the scaled loss, on which to call `backward`."""
        return outputs * self._scale if self._enabled else outputs

    def get_scale(self) -> float:
        """Return the current scale. This waits for the device."""
        return self._scale.item() if self._enabled else 1.0

    @context.no_grad()
    def unscale_(self, optimizer: Optimizer) -> None:
        """Divide the gradients by the scale. Call this before clipping, or leave it to `step`."""
        if not self._enabled:
            return
        self._advance(optimizer, None, "unscale_")
        for parameter in optimizer.state:
            if (grad := parameter.grad) is not None:
                master = optimizer._masters.get(parameter)
                if master is not None and master.scaled_grad is not None:
                    master.scaled_grad.assign(grad)
                parameter.grad = grad = (grad * (1 / self._scale)).astype(grad.dtype)
                self._overflows += ~isfinite(grad).all()

    @context.no_grad()
    def step(self, optimizer: Optimizer) -> None:
        """Call `optimizer.step()`, and undo it if a gradient since `update` was not finite."""
        if not self._enabled:
            return optimizer.step()
        if optimizer not in self._stages:
            self.unscale_(optimizer)
        self._advance(optimizer, "unscale_", "step")
        before = [
            (x, x.detach())
            for parameter in optimizer.state
            if parameter.grad is not None
            for x in (parameter, *optimizer._state_with_master(parameter).values())
            if isinstance(x, Tensor)
        ]
        with context.setting(loss_scale, self._scale):
            optimizer.step()
        overflowed = self._overflows > 0
        for tensor, old in before:
            tensor.assign(where(overflowed, old, tensor))

    def _advance(self, optimizer: Optimizer, before: str | None, stage: str) -> None:
        if (found := self._stages.get(optimizer)) != before:
            raise GradientError(
                f"{found}() has already been called for this optimizer since update()"
            )
        self._stages = {**self._stages, optimizer: stage}

    def update(self) -> None:
        """Lower the scale after an overflow, and raise it after enough steps without one."""
        if not self._enabled:
            return
        self._stages = {}
        growth, backoff, interval = self._options
        overflowed, good = self._overflows > 0, self._good_steps + 1
        grown = self._scale * growth
        grown = where((good >= interval) & isfinite(grown), grown, self._scale)
        self._scale.assign(where(overflowed, self._scale * backoff, grown))
        self._good_steps.assign(where(overflowed | (good >= interval), 0, good))
        self._overflows.assign(0)

    def state_dict(self) -> dict[str, Any]:
        """Return the scale, the options and the count of good steps, under PyTorch's keys."""
        options = dict(zip(_OPTIONS, self._options, strict=True))
        return {"scale": self._scale.item(), **options, "_growth_tracker": self._good_steps.item()}

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restore a state dict. If a key or a value is wrong, nothing changes."""
        check_keys(state_dict, ("scale", *_OPTIONS, "_growth_tracker"))
        options = _checked(*(state_dict[name] for name in _OPTIONS))
        tensors = {"scale": self._scale, "_growth_tracker": self._good_steps}
        assign_all({name: (tensor, state_dict[name]) for name, tensor in tensors.items()})
        self._options = options


def _checked(growth: float, backoff: float, interval: int) -> tuple[float, float, int]:
    if not 0 < backoff < 1 < growth:
        raise ArgumentError(
            f"backoff_factor must be between 0 and 1 and growth_factor above 1, not {backoff} and "
            f"{growth}"
        )
    return float(growth), float(backoff), as_integer(interval, "growth_interval", 1)
