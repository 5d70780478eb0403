"""Every target, and nothing else."""

from __future__ import annotations

from typing import NamedTuple

BACKENDS = {"cuda": "CUDA", "webgpu": "WebGPU", "opencl": "OpenCL"}

# On a GPU, the speed as a multiple of the best peer's, in the order of the backends.
_SPEEDS: dict[str, tuple[float, ...]] = {
    "mlp-train": (1.5, 0.6, 0.6),
    "cnn-train": (1.1, 0.6, 0.6),
    "gpt2-train": (0.8,),
    "gpt2-decode": (2.0, 1.0, 1.0),
    "resnet18": (1.0, 0.35, 0.35),
    "matmul-f32": (0.97, 0.72, 0.72),
    "matmul-f32-own": (0.85,),
    "matmul-f16": (0.97,),
    "fused-norm": (1.0, 0.85, 0.9),
    "attention": (0.7,),
    "frames": (1.3, 0.4, 0.7),
}
# Shapes that nothing was tuned for, and the workloads whose targets they must come near.
_UNTUNED = {
    "mlp-train-odd": "mlp-train",
    "matmul-f32-odd": "matmul-f32",
    "fused-norm-odd": "fused-norm",
    "smollm2-decode": "gpt2-decode",
}
_NEAR = 0.8


class Target(NamedTuple):
    """A bound, which holds on one backend or, with None, on all."""

    bound: float
    at_most: bool = False
    backend: str | None = None

    def is_met(self, figure: float) -> bool:
        return figure <= self.bound if self.at_most else figure >= self.bound


OTHERS = {
    "first-call-cold": Target(1.5, at_most=True, backend="cuda"),
    "first-call-warm": Target(0.25, at_most=True, backend="cuda"),
    "import": Target(2, at_most=True),
    "eager-op": Target(25, at_most=True, backend="cuda"),
    "long-tape": Target(12, at_most=True),
    "peak-memory": Target(1, at_most=True),
    "quantized-speed": Target(1),
    # Their bits a weight, with the scales and with embeddings in int8, give 0.53 and 0.37.
    "int8-memory": Target(0.55, at_most=True),
    "int4-memory": Target(0.38, at_most=True),
    "cpu-speed": Target(1, backend="opencl"),
}


def speed_target(name: str, backend: str) -> Target | None:
    bounds = dict(zip(BACKENDS, _SPEEDS.get(_UNTUNED.get(name, name), ()), strict=False))
    share = _NEAR if name in _UNTUNED else 1
    return Target(round(bounds[backend] * share, 3)) if backend in bounds else None
