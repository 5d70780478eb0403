"""The workloads in PyTorch.

The modes are `eager`, `compiled` (one graph, replayed as a CUDA graph), `cpu` (eager, even
if there is a GPU) and `plain` (the oracle, without any optimization).

All modes but `plain` use fused optimizers, fold ResNet's batch norms into its convolutions for
inference, and run the convolutional models with channels last. Compiled decoding uses
coordinate-descent tuning. Some workloads are run with a second setting, and the faster one counts:
decoding with the library's attention, prefill with causal attention over only the new tokens, and
the small CNN with channels last.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import polytape as pt
from benchmarks import torch_models
from benchmarks.contender import Contender, Step
from benchmarks.device_lock import DeviceLock
from benchmarks.inputs import CHROMA, DEVIATION, LUMA, MEAN, Inputs
from benchmarks.networks import NETWORKS
from benchmarks.workloads import Workload
from polytape_models import GPT2Config


class Torch(Contender):
    def __init__(self, variant: str, workload: Workload, lock: DeviceLock) -> None:
        super().__init__(variant, workload, lock)
        mode, _, self._setting = variant.partition(":")
        self._compiled, self._plain = mode == "compiled", mode == "plain"
        self.on_cpu = mode == "cpu" or not torch.cuda.is_available()
        self._device = "cpu" if self.on_cpu else "cuda"
        self._graphs = self._compiled and not self.on_cpu
        torch.backends.cuda.matmul.allow_tf32 = torch.backends.cudnn.allow_tf32 = False
        torch.backends.cudnn.benchmark = not self._plain
        torch.set_grad_enabled(workload.trains)
        threads = f"the CPU, {torch.get_num_threads()} threads"
        name = threads if self.on_cpu else torch.cuda.get_device_name()
        self.description = f"PyTorch {torch.__version__} on {name}"
        torch.zeros(1, device=self._device)  # Opens the device, which no first call includes.

    def mlp_train(self, given: Inputs) -> Step:
        x, labels, *params = map(self._tensor, given.arrays)

        def loss(x: Any, labels: Any) -> Any:
            for weight, bias in zip(params[:-2:2], params[1:-2:2], strict=True):
                x = F.relu(F.linear(x, weight, bias))
            return F.cross_entropy(F.linear(x, *params[-2:]), labels)

        return self._training(self._bound(loss, x, labels), params)

    def cnn_train(self, given: Inputs) -> Step:
        last, stages = self._setting == "channels-last", len(given.config)
        w = self._loaded(given, last)
        x, labels = (self._tensor(array, last) for array in given.arrays)

        def loss(x: Any, labels: Any) -> Any:
            return F.cross_entropy(torch_models.cnn(w, x, stages), labels)

        forward = self._bound(loss, x, labels, layout_optimization=last)
        return self._training(forward, _parameters(w))

    def resnet_train(self, given: Inputs) -> Step:
        w, config, last = self._loaded(given, not self._plain), given.config, not self._plain
        autocast = self._autocast()

        def loss(images: Any, labels: Any) -> Any:
            with autocast():
                return F.cross_entropy(torch_models.resnet(w, images, config, True), labels)

        forward = self._bound(loss, *(self._tensor(x, last) for x in given.arrays))
        optimizer = torch.optim.SGD(_parameters(w), 1e-3, momentum=0.9, fused=not self._plain)
        return self._optimized(forward, optimizer)

    def onnx(self, given: Inputs) -> Step:
        """Run the module that the ONNX file was exported from."""
        last = self.workload.channels_last and not self._plain
        with torch.device(self._device):
            module = NETWORKS[given.config.network](given.config.shrink)
        state = self._loaded(given, last)
        module.load_state_dict(state, strict=False, assign=True)
        tensors = [self._tensor(x, last) for x in given.arrays]
        return self._graphed(self._bound(module.eval(), *tensors))

    def gpt2_train(self, given: Inputs) -> Step:
        w, layers, heads = self._loaded(given), given.config.n_layer, given.config.n_head
        autocast = self._autocast()
        positions = self._tensor(np.arange(given.arrays[0].shape[1]))

        def attend(layer: int, q: Any, k: Any, v: Any) -> Any:
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)

        def loss(tokens: Any, targets: Any) -> Any:
            with autocast():
                logits = torch_models.gpt2(w, tokens, positions, attend, layers, heads)
                return F.cross_entropy(logits.flatten(0, 1), targets)

        return self._training(self._bound(loss, *map(self._tensor, given.arrays)), w.values(), 1e-4)

    def decode(self, given: Inputs) -> Step:
        step = self._cached_step(given, coordinate_descent_tuning=True)
        if self._compiled and self._setting != "library-attention":
            # The math backend lets Inductor fuse and tune single-query attention with the rest.
            step = sdpa_kernel(SDPBackend.MATH)(step)
        return self._graphed(step)

    def prefill(self, given: Inputs) -> Step:
        return self._graphed(self._cached_step(given))

    def resnet(self, given: Inputs) -> Step:
        w, config, last = self._loaded(given), given.config, not self._plain
        if not self._plain:
            w = {key: _laid_out(x, last) for key, x in torch_models.fold_batch_norms(w).items()}
        picture = self._tensor(given.arrays[0], last)
        return self._graphed(self._bound(lambda x: torch_models.resnet(w, x, config), picture))

    def matmul(self, given: Inputs) -> Step:
        return self._inference(lambda a, b: a @ b, given)

    def fused_norm(self, given: Inputs) -> Step:
        def step(x: Any, bias: Any, residual: Any, *affine: Any) -> Any:
            hidden = F.gelu(x + bias, approximate="tanh") + residual
            return F.layer_norm(hidden, x.shape[-1:], *affine)

        return self._inference(step, given)

    def attention(self, given: Inputs) -> Step:
        causal = len(given.arrays) == 3
        return self._inference(
            lambda *tensors: F.scaled_dot_product_attention(*tensors, is_causal=causal), given
        )

    def sort(self, given: Inputs) -> Step:
        return self._inference(lambda x: x.sort().values, given)

    def cumsum(self, given: Inputs) -> Step:
        return self._inference(lambda x: x.cumsum(0), given)

    def fft(self, given: Inputs) -> Step:
        return self._inference(torch.fft.fft, given)

    def frames(self, given: Inputs) -> Step:
        host, size = torch.from_numpy(given.arrays[0]), given.config
        host = host if self.on_cpu else host.pin_memory()
        uploaded = torch.empty(host.shape, dtype=host.dtype, device=self._device)
        mean, deviation = (
            torch.tensor(x, device=self._device).reshape(3, 1, 1) for x in (MEAN, DEVIATION)
        )

        def convert(nv12: Any) -> Any:
            return (resized(nv12, size) - mean) / deviation

        converted = self._bound(convert, uploaded)

        def step() -> Any:
            uploaded.copy_(host, non_blocking=True)
            return converted()

        return self._graphed(step)

    def fetch(self, result: Any) -> np.ndarray:
        return (result.float() if result.dtype == torch.bfloat16 else result).numpy(force=True)

    def wait(self, result: Any) -> None:
        if not self.on_cpu:
            torch.cuda.synchronize()

    def weight(self, key: str) -> np.ndarray:
        return self.fetch(self._weights[key])

    def figures(self) -> dict[str, Any]:
        return {} if self.on_cpu else {"peak_bytes": torch.cuda.max_memory_allocated()}

    def _cached_step(self, given: Inputs, **options: bool) -> Step:
        """Return a step that appends tokens to the KV cache, and picks the next one."""
        tokens, position, *cached = given.arrays
        keys, values = ([self._tensor(layer) for layer in x] for x in cached)
        w, config, slots = self._loaded(given), given.config, cached[0].shape[-2]
        numbers = self._tensor(np.arange(slots).reshape(1, 1, 1, slots))
        is_gpt2, causal = isinstance(config, GPT2Config), self._setting == "causal"
        if not is_gpt2:
            w |= torch_models.rope_tables(config, slots, keys[0])

        def step(tokens: Any, positions: Any) -> tuple[Any, Any]:
            mask = numbers <= positions[:, None]

            def attend(layer: int, q: Any, k: Any, v: Any) -> Any:
                keys[layer][:, :, positions] = k
                values[layer][:, :, positions] = v
                seen = (k, v) if causal else (keys[layer], values[layer], mask)
                return F.scaled_dot_product_attention(
                    q, *seen, is_causal=causal, enable_gqa=not is_gpt2
                )

            if is_gpt2:
                logits = torch_models.gpt2(
                    w, tokens, positions, attend, config.n_layer, config.n_head
                )
            else:
                logits = torch_models.llama(w, tokens, positions, attend, config)
            return logits.argmax(-1), logits

        positions = position + np.arange(tokens.shape[1])
        return self._bound(step, self._tensor(tokens), self._tensor(positions), **options)

    def _autocast(self) -> Callable[[], Any]:
        half, device = self.workload.autocast, self._device
        dtype = getattr(torch, half or "bfloat16")
        return lambda: torch.autocast(device, dtype, enabled=half is not None, cache_enabled=False)

    def _tensor(self, array: np.ndarray, channels_last: bool = False) -> Any:
        if array.dtype == pt.bfloat16:
            tensor = torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        else:
            tensor = torch.from_numpy(array)
        return _laid_out(tensor.to(self._device, copy=True), channels_last)

    def _loaded(self, given: Inputs, channels_last: bool = False) -> torch_models.Weights:
        self._weights = {key: self._tensor(x, channels_last) for key, x in given.weights.items()}
        return self._weights

    def _bound(self, function: Callable[..., Any], *tensors: Any, **options: bool) -> Step:
        if self._compiled:
            from torch._inductor import config

            # Some options are read during tracing, before those passed to `compile` take effect.
            for name, value in options.items():
                setattr(config, name, value)
            function = torch.compile(function, fullgraph=True, dynamic=False)
        return functools.partial(function, *tensors)

    def _inference(self, function: Callable[..., Any], given: Inputs) -> Step:
        return self._graphed(self._bound(function, *map(self._tensor, given.arrays)))

    def _training(self, forward: Step, weights: Iterable[Any], lr: float = 1e-3) -> Step:
        params = [weight.requires_grad_() for weight in weights]
        optimizer = torch.optim.AdamW(params, lr, fused=not self._plain, capturable=self._graphs)
        return self._optimized(forward, optimizer)

    def _optimized(self, forward: Step, optimizer: Any) -> Step:
        def step() -> Any:
            optimizer.zero_grad()
            loss = forward()
            loss.backward()
            optimizer.step()
            return loss.detach()

        return self._graphed(step)

    def _graphed(self, step: Step) -> Step:
        """Capture the step in a CUDA graph, after the three warm-up steps that this requires."""
        if not self._graphs:
            return step
        side, graph, calls, result = torch.cuda.Stream(), torch.cuda.CUDAGraph(), 0, None

        def replay() -> Any:
            nonlocal calls, result
            calls += 1
            if calls <= 3:
                torch.cuda.synchronize()
                with torch.cuda.stream(side):
                    result = step()
                torch.cuda.synchronize()
                return result
            if calls == 4:
                torch.cuda.reset_peak_memory_stats()  # Leave out the autotuners' scratch memory.
                with torch.cuda.graph(graph):
                    result = step()
            graph.replay()
            return result

        return replay


def _parameters(w: torch_models.Weights) -> list[Any]:
    return [x.requires_grad_() for key, x in w.items() if "running" not in key]


def _laid_out(x: Any, channels_last: bool) -> Any:
    return x.contiguous(memory_format=torch.channels_last) if channels_last and x.ndim == 4 else x


def resized(nv12: Any, size: Any) -> Any:
    """Convert an NV12 frame to RGB in NCHW layout, and resize it to `size`."""
    height, width = len(nv12) * 2 // 3, nv12.shape[1]
    y = nv12[:height].float().reshape(height // 2, 2, width // 2, 2)
    uv = nv12[height:].float().reshape(height // 2, 1, width // 2, 2) - 128
    luma, u, v = LUMA * (y - 16), uv[..., :1], uv[..., 1:]
    rgb = torch.stack([luma + (of_u * u + of_v * v) for of_u, of_v in CHROMA])
    rgb = rgb.clamp(0, 255).reshape(1, 3, height, width)
    return F.interpolate(rgb, size, mode="bilinear")
