"""The workloads, which all contenders share.

Polytape runs them through its public API, on a strict engine with the default autotuning. The
inputs and weights are seeded, and are on the device before timing starts.

- mlp-train: 784-256-128-10 with ReLU, batch 128, cross-entropy and AdamW.
- cnn-train: three blocks of 3x3 convolution without bias, batch norm, ReLU and 2x2 max pooling,
  with 32, 64 and 128 channels, then a global average and a linear layer.
- gpt2-train: GPT-2 124M with a vocabulary of 50,304, under `autocast`, with AdamW.
- gpt2-decode: one greedy token at position 256 of a KV cache of 1024.
- fused-norm: `layer_norm(gelu_tanh(x + bias) + residual)`, with weight and bias.
- frames: uploads an NV12 frame from pinned memory, converts it by BT.709, resizes it to 640x360
  and normalizes it. Neither Polytape nor PyTorch waits for the upload.
- The `-odd` workloads and smollm2-decode have shapes for which no kernel was tuned.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks import answers, inputs
from benchmarks.inputs import Inputs

_FP32 = 5e-5  # TF32's error is about 3e-4, so it cannot pass as float32.
_FP16 = 1e-3  # Rounding the result gives 2e-4. Accumulating in fp16 would exceed the bound.
_FP16_MODEL = 6e-3  # Rounding errors add up to 1.5e-3 in GPT-2.


@dataclass(frozen=True)
class Workload:
    """One benchmark.

    Attributes:
        method: The name of the contender's method that builds the step.
        inputs: Generates the inputs from a random generator and the `--shrink` factor.
        tolerance: The largest allowed norm of the error, relative to that of the correct result.
        answer: Computes the correct result. Without it, an oracle runs the step in a wider dtype.
        autocast: The dtype for mixed precision.
        quantize: The format of the weights.
        libraries: Whether Polytape may call a vendor's GEMM.
        same_as: The workload whose inputs, answer and peer results this one shares.
        watched: A weight whose update is checked, in addition to the losses.
        slow: It is slow to compile, so it is started early.
        large: It needs so much device memory that few contenders can prepare it at once.
    """

    method: str
    inputs: Callable[[np.random.Generator, int], Inputs]
    tolerance: float
    answer: Callable[[Inputs], np.ndarray] | None = None
    autocast: str | None = None
    quantize: str | None = None
    libraries: bool = True
    same_as: str | None = None
    watched: str | None = None
    slow: bool = False
    large: bool = False

    @property
    def trains(self) -> bool:
        return self.method.endswith("_train")


def _mlp(*layers: int, batch: int) -> Workload:
    return Workload("mlp_train", partial(inputs.mlp, layers, batch), _FP32, answers.mlp_losses)


def _matmul(m: int, k: int, n: int, dtype: str = "float32") -> Workload:
    tolerance = _FP32 if dtype == "float32" else _FP16
    return Workload("matmul", partial(inputs.matmul, (m, k, n), dtype), tolerance, answers.matmul)


def _norm(rows: int, width: int) -> Workload:
    return Workload("fused_norm", partial(inputs.norm, rows, width), _FP32, answers.norm)


_DECODE = Workload("decode", inputs.gpt2_token, _FP16_MODEL, slow=True)

WORKLOADS = {
    "mlp-train": _mlp(784, 256, 128, 10, batch=128),
    "cnn-train": Workload("cnn_train", inputs.cnn, _FP32),
    # The loss barely reveals a wrong gradient. The first block's depends on all the later ones.
    "gpt2-train": Workload(
        "gpt2_train",
        inputs.gpt2_batch,
        2e-3,
        autocast="bfloat16",
        watched="h.0.attn.c_attn.weight",
        slow=True,
        large=True,
    ),
    "gpt2-decode": _DECODE,
    "resnet18": Workload("resnet", inputs.resnet18, _FP16_MODEL, slow=True),
    "matmul-f32": _matmul(4096, 4096, 4096),
    "matmul-f32-own": replace(_matmul(4096, 4096, 4096), libraries=False, same_as="matmul-f32"),
    "matmul-f16": _matmul(4096, 4096, 4096, "float16"),
    "fused-norm": _norm(16384, 4096),
    "attention": Workload("attention", inputs.attention, 2 * _FP16, answers.attention),
    "frames": Workload("frames", inputs.frame, _FP32, answers.frame),
    "mlp-train-odd": _mlp(300, 500, 70, 7, batch=100),
    "matmul-f32-odd": _matmul(3000, 1000, 5000),
    "fused-norm-odd": _norm(10000, 1000),
    # Rounding errors add up to 7e-3 over thirty layers. One wrong value head gives ten times that.
    "smollm2-decode": replace(_DECODE, inputs=inputs.smollm2_token, tolerance=2e-2),
    "gpt2-decode-int8": replace(_DECODE, quantize="int8"),
    "gpt2-decode-int4": replace(_DECODE, quantize="int4"),
}
