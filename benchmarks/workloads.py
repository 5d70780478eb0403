"""The table of workloads, which all contenders share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks import answers, inputs
from benchmarks.inputs import Inputs

_SINGLE = 5e-5  # TF32 is near 3e-4, so it cannot pass as float32.
_HALF = 1e-3  # Rounding the result costs 2e-4, and summing in float16 several times this.
_HALF_MODEL = 6e-3  # Rounding through GPT-2 costs 1.5e-3.


@dataclass(frozen=True)
class Workload:
    """A tolerance bounds the norm of the error over that of the right answer."""

    method: str  # Of a contender, which makes the step.
    inputs: Callable[[np.random.Generator, int], Inputs]
    tolerance: float
    answer: Callable[[Inputs], np.ndarray] | None = None  # Without one, an oracle is run.
    autocast: str | None = None
    quantize: str | None = None
    libraries: bool = True  # Whether Polytape may call a vendor's matmul.
    same_as: str | None = None  # The workload whose inputs, answer and peers it shares.
    watched: str | None = None  # A weight whose change is checked, as well as the losses.
    slow: bool = False  # To compile.
    large: bool = False  # So much device memory that few can be prepared at once.

    @property
    def trains(self) -> bool:
        return self.method.endswith("_train")


def _mlp(*layers: int, batch: int) -> Workload:
    return Workload("mlp_train", partial(inputs.mlp, layers, batch), _SINGLE, answers.mlp_losses)


def _matmul(m: int, k: int, n: int, dtype: str = "float32") -> Workload:
    tolerance = _SINGLE if dtype == "float32" else _HALF
    return Workload("matmul", partial(inputs.matmul, (m, k, n), dtype), tolerance, answers.matmul)


def _norm(rows: int, width: int) -> Workload:
    return Workload("fused_norm", partial(inputs.norm, rows, width), _SINGLE, answers.norm)


_DECODE = Workload("decode", inputs.gpt2_token, _HALF_MODEL, slow=True)

WORKLOADS = {
    "mlp-train": _mlp(784, 256, 128, 10, batch=128),
    "cnn-train": Workload("cnn_train", inputs.cnn, _SINGLE),
    # The loss hardly shows a wrong gradient, and the first block's has passed through the rest.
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
    "resnet18": Workload("resnet", inputs.resnet18, _HALF_MODEL, slow=True),
    "matmul-f32": _matmul(4096, 4096, 4096),
    "matmul-f32-own": replace(_matmul(4096, 4096, 4096), libraries=False, same_as="matmul-f32"),
    "matmul-f16": _matmul(4096, 4096, 4096, "float16"),
    "fused-norm": _norm(16384, 4096),
    "attention": Workload("attention", inputs.attention, 2 * _HALF, answers.attention),
    "frames": Workload("frames", inputs.frame, _SINGLE, answers.frame),
    "mlp-train-odd": _mlp(300, 500, 70, 7, batch=100),
    "matmul-f32-odd": _matmul(3000, 1000, 5000),
    "fused-norm-odd": _norm(10000, 1000),
    # Rounding through its thirty layers costs 7e-3, and one wrong head of values ten times that.
    "smollm2-decode": replace(_DECODE, inputs=inputs.smollm2_token, tolerance=2e-2),
    "gpt2-decode-int8": replace(_DECODE, quantize="int8"),
    "gpt2-decode-int4": replace(_DECODE, quantize="int4"),
}
