"""The workloads in Polytape."""

from __future__ import annotations

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import polytape as pt
from benchmarks.contender import Contender, Step
from benchmarks.device_lock import DeviceLock
from benchmarks.inputs import DEVIATION, MEAN, Inputs, cnn_model
from benchmarks.loading import language_model, loaded
from benchmarks.workloads import Workload
from polytape import nn, optim
from polytape.nn import functional as F
from polytape_media import Frame, change_layout, normalize, resize
from polytape_models import GPT2, Cache, ResNet

Loss = Callable[[pt.Tensor, pt.Tensor], pt.Tensor]


class Polytape(Contender):
    def __init__(self, device: str, workload: Workload, lock: DeviceLock) -> None:
        super().__init__(device, workload, lock)
        self._lock, self._stepping, self._figures = lock, False, dict[str, float]()
        self._program: Callable[[], pt.Program] | None = None
        self._engine = pt.use(pt.Engine(device, strict=True, wrap=self._adapted))
        info = self._engine.device
        self.description = f"Polytape {pt.__version__} on {info.name}, {info.driver}"
        self.on_cpu = info.kind in ("software", "host")
        if info.backend == "webgpu":  # Under Vulkan, an idle GPU takes a second to speed up.
            self.warm_up_seconds = 1.25

    def mlp_train(self, given: Inputs) -> Step:
        x, labels, *params = given.arrays
        layers = [m for w in params[::2] for m in (nn.Linear(*w.shape[::-1]), nn.ReLU())]
        model = nn.Sequential(*layers[:-1])
        model.load_state_dict(dict(zip(model.state_dict(), params, strict=True)))
        return self._bound(training(model, lambda x, y: F.cross_entropy(model(x), y)), x, labels)

    def cnn_train(self, given: Inputs) -> Step:
        model = self._loaded(cnn_model, given)
        return self._bound(
            training(model, lambda x, y: F.cross_entropy(model(x), y)), *given.arrays
        )

    def gpt2_train(self, given: Inputs) -> Step:
        model, half = self._loaded(GPT2, given), self.workload.autocast
        optimizer = optim.AdamW(model.parameters(), lr=1e-4)

        def loss(tokens: pt.Tensor, targets: pt.Tensor) -> pt.Tensor:
            with pt.autocast(half, enabled=half is not None):
                return F.cross_entropy(model(tokens).reshape(-1, model.vocabulary), targets)

        return self._bound(training(model, loss, optimizer), *given.arrays)

    def resnet_train(self, given: Inputs) -> Step:
        model, half = self._loaded(ResNet, given), self.workload.autocast
        optimizer = optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)

        def loss(images: pt.Tensor, labels: pt.Tensor) -> pt.Tensor:
            with pt.autocast(half, enabled=half is not None):
                return F.cross_entropy(model(images), labels)

        return self._bound(training(model, loss, optimizer), *given.arrays)

    def onnx(self, given: Inputs) -> Step:
        import polytape_onnx  # Only these workloads need the `onnx` extra.

        start = time.perf_counter()
        model = polytape_onnx.load(given.config.onnx)
        self._figures["load_seconds"] = time.perf_counter() - start
        (output,) = model.outputs

        def step(*tensors: pt.Tensor) -> pt.Tensor:
            return model(dict(zip(model.inputs, tensors, strict=True)))[output]

        return self._jitted(step, *(pt.asarray(x, dtype=x.dtype) for x in given.arrays))

    def decode(self, given: Inputs) -> Step:
        tokens, position, keys, values = given.arrays
        model = self._loaded(language_model, given)
        cache = Cache(model, capacity=keys.shape[-2], batch=len(tokens))
        state = {f"keys_{i}": x for i, x in enumerate(keys)}
        state |= {f"values_{i}": x for i, x in enumerate(values)}
        cache.load_state_dict({**state, "position": position})

        def step(tokens: pt.Tensor) -> tuple[pt.Tensor, pt.Tensor]:
            logits = model(tokens, cache, only=-1)
            cache.position.assign(int(position))
            return pt.argmax(logits, axis=-1), logits

        return self._bound(step, tokens)

    prefill = decode

    def resnet(self, given: Inputs) -> Step:
        return self._bound(self._loaded(ResNet, given), *given.arrays)

    def matmul(self, given: Inputs) -> Step:
        return self._bound(pt.matmul, *given.arrays)

    def matmul_gelu(self, given: Inputs) -> Step:
        return self._bound(lambda a, b: F.gelu(a @ b), *given.arrays)

    def fused_norm(self, given: Inputs) -> Step:
        def step(
            x: pt.Tensor, bias: pt.Tensor, residual: pt.Tensor, *affine: pt.Tensor
        ) -> pt.Tensor:
            hidden = F.gelu(x + bias, approximate="tanh") + residual
            return F.layer_norm(hidden, x.shape[-1:], affine[0], affine[1])

        return self._bound(step, *given.arrays)

    def attention(self, given: Inputs) -> Step:
        causal = len(given.arrays) == 3
        attend = functools.partial(F.scaled_dot_product_attention, is_causal=causal)
        return self._bound(attend, *given.arrays)

    def sort(self, given: Inputs) -> Step:
        return self._bound(pt.sort, *given.arrays)

    def cumsum(self, given: Inputs) -> Step:
        return self._bound(pt.cumulative_sum, *given.arrays)

    def fft(self, given: Inputs) -> Step:
        return self._bound(pt.fft.fft, *given.arrays)

    def frames(self, given: Inputs) -> Step:
        pinned = self._engine.pinned(given.arrays[0].shape, pt.uint8, wait=False)
        pinned[:] = given.arrays[0]
        frame = Frame.from_array(pinned, "nv12", matrix="bt709", range="limited")
        height, width = given.config

        def step(frame: Frame) -> pt.Tensor:
            return change_layout(normalize(resize(frame, width, height), MEAN, DEVIATION, scale=1))

        return self._jitted(step, frame)

    def fetch(self, result: pt.Tensor) -> np.ndarray:
        return result.numpy()

    def wait(self, result: Any) -> None:
        self._engine.synchronize()

    def weight(self, key: str) -> np.ndarray:
        return dict(self._model.named_parameters())[key].numpy()

    def figures(self) -> dict[str, Any]:
        figures = {**self._figures, "peak_bytes": self._engine.memory().peak_bytes}
        if self._program is None:
            return figures
        kernels = self._program().kernels
        if not (self.workload.libraries or all(kernel.source for kernel in kernels)):
            raise RuntimeError("a library was called, where only Polytape's own kernels may be")
        chosen = {part.rpartition(": ")[2] for kernel in kernels for part in kernel.parts}
        return {**figures, "launches": len(kernels), "candidates": " ".join(sorted(chosen))}

    def _loaded(self, kind: Callable[[Any], nn.Module], given: Inputs) -> Any:
        """Build the model on the host, so that the device holds only the final weights."""
        with pt.Engine("reference", pool_bytes=0):
            model = loaded(kind, given, self.workload.quantize)
            self._model = model.train(self.workload.trains).to(self._engine)
        self._figures["weight_bytes"] = self._engine.memory().live_bytes
        return model.requires_grad_(self.workload.trains)

    def _bound(self, function: Callable[..., Any], *arrays: np.ndarray) -> Step:
        return self._jitted(function, *map(pt.asarray, arrays))

    def _jitted(self, function: Callable[..., Any], *arguments: Any) -> Step:
        jitted, self._stepping = pt.jit(function), True
        self._program = functools.partial(jitted.program, *arguments)
        return functools.partial(jitted, *arguments)

    def _adapted(self, device: Any) -> Any:
        """Modify the device in place, because a proxy would add host time to every step."""
        if not self.workload.libraries:
            device.spec = dataclasses.replace(device.spec, libraries=())
        compile = device.compile

        def compile_and_lock(*arguments: Any) -> Any:
            self._lock.release()
            kernels = compile(*arguments)
            # Autotuning comes next, and it times candidates by the wall clock.
            if self._stepping:
                self._lock.acquire()
            return kernels

        if self._lock.shared:
            device.compile = compile_and_lock
        return device


def training(model: nn.Module, loss_of: Loss, chosen: optim.Optimizer | None = None) -> Loss:
    optimizer = chosen or optim.AdamW(model.parameters(), lr=1e-3)

    def step(x: pt.Tensor, labels: pt.Tensor) -> pt.Tensor:
        optimizer.zero_grad()
        loss = loss_of(x, labels)
        loss.backward()
        optimizer.step()
        return loss

    return step
