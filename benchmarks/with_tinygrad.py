"""The workloads in tinygrad under TinyJit, on the device that its DEV variable names.

Its kernel search is off. It would speed up the matmul.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np
from tinygrad import Context, Device, Tensor, TinyJit
from tinygrad.nn.optim import AdamW

from benchmarks.contender import Contender, Step
from benchmarks.device_lock import DeviceLock
from benchmarks.inputs import Inputs
from benchmarks.workloads import Workload


class Tinygrad(Contender):
    def __init__(self, variant: str, workload: Workload, lock: DeviceLock) -> None:
        super().__init__(variant, workload, lock)
        self.description = f"tinygrad {version('tinygrad')} on {Device.DEFAULT}"
        self.on_cpu = Device.DEFAULT == "CPU"

    def mlp_train(self, given: Inputs) -> Step:
        x, labels, *params = given.arrays
        tensors = [Tensor(p).realize() for p in params]
        optimizer = AdamW(tensors, lr=1e-3, weight_decay=0.01)

        def step(x: Any, labels: Any) -> Any:
            with Context(TRAINING=1):
                optimizer.zero_grad()
                for weight, bias in zip(tensors[::2], tensors[1::2], strict=True):
                    scores = x.linear(weight.T, bias)
                    x = scores.relu()
                loss = scores.sparse_categorical_crossentropy(labels).backward()
                return loss.realize(*optimizer.schedule_step())

        return _bound(step, x, labels)

    def matmul(self, given: Inputs) -> Step:
        return _bound(lambda a, b: (a @ b).realize(), *given.arrays)

    def fused_norm(self, given: Inputs) -> Step:
        def step(x: Any, bias: Any, residual: Any, scale: Any, shift: Any) -> Any:
            return (((x + bias).gelu() + residual).layernorm() * scale + shift).realize()

        return _bound(step, *given.arrays)

    def fetch(self, result: Any) -> np.ndarray:
        return result.numpy()

    def wait(self, result: Any) -> None:
        Device[Device.DEFAULT].synchronize()


def _bound(function: Callable[..., Any], *arrays: np.ndarray) -> Step:
    return functools.partial(TinyJit(function), *(Tensor(array).realize() for array in arrays))
