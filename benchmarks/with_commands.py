"""mlp-train as forward, backward and Adam command buffers, with a patched step count."""

from __future__ import annotations

import itertools

import numpy as np

import polytape as pt
from benchmarks.contender import Step
from benchmarks.device_lock import DeviceLock
from benchmarks.inputs import Inputs
from benchmarks.with_polytape import Polytape
from benchmarks.workloads import Workload
from polytape_commands import CommandBuffer, Slot, run


class Commands(Polytape):
    def __init__(self, variant: str, workload: Workload, lock: DeviceLock) -> None:
        mode, _, device = variant.partition(":")
        super().__init__(device, workload, lock)
        self._together = mode == "together"

    def mlp_train(self, given: Inputs) -> Step:
        x, labels, *params = given.arrays
        engine, layers = self._engine, len(params) // 2
        forward, backward, adam = CommandBuffer(), CommandBuffer(), CommandBuffer()
        named = {"h0": x, "labels": labels, "losses": labels, "loss": 0}
        named["shares"] = np.full(len(x), 1 / len(x))
        for i, (weight, bias) in enumerate(zip(params[::2], params[1::2], strict=True)):
            for name, value in ((f"w{i}", weight.T), (f"b{i}", bias)):
                named |= {name: value} | dict.fromkeys(
                    (f"d{name}", f"m{name}", f"v{name}"), 0 * value
                )
                moments = f"m{name}", f"v{name}"
                adam.adam_update(
                    name, f"d{name}", *moments, 1e-3, 0.9, 0.999, 1e-8, Slot("step", 1), 0.01
                )
            outputs = (f"z{i}", f"dz{i}", f"h{i + 1}", f"dh{i + 1}")
            named |= dict.fromkeys(outputs, np.zeros((len(x), len(bias))))
        for name, array in named.items():
            engine.load(name, np.asarray(array, np.float32))

        last = layers - 1
        for i in range(last):
            forward.matmul_bias_relu_forward(f"h{i}", f"w{i}", f"b{i}", f"h{i + 1}", f"z{i}")
        forward.matmul(f"h{last}", f"w{last}", f"z{last}", False, False, 1, 0, False)
        forward.broadcast_add(f"z{last}", f"b{last}", f"z{last}")
        forward.cross_entropy_forward(f"z{last}", "labels", "losses")
        forward.sum_reduce("losses", "loss").scale_matrix("loss", "loss", 1 / len(x))
        for i in range(layers):
            backward.zero_grad(f"dz{i}")
        backward.cross_entropy_backward("shares", f"z{last}", "labels", f"dz{last}")
        for i in reversed(range(layers)):
            backward.matmul(f"h{i}", f"dz{i}", f"dw{i}", True, False, 1, 0, False)
            backward.sum_reduce_columns(f"dz{i}", f"db{i}")
            if i:
                backward.matmul(f"dz{i}", f"w{i}", f"dh{i}", False, True, 1, 0, False)
                backward.relu_backward(f"z{i - 1}", f"dh{i}", f"dz{i - 1}")
        steps, loss = itertools.count(1), engine.tensor("loss")
        self._stepping = True

        def step() -> pt.Tensor:
            adam.patch(step=next(steps))
            if self._together:
                run(engine, forward, backward, adam)
            else:
                for buffer in (forward, backward, adam):
                    run(engine, buffer)
            return loss

        return step
