"""The workloads, which all contenders share.

Polytape runs them through its public API, on a strict engine with the default autotuning. The
inputs and weights are seeded, and are on the device before timing starts.

- bert, vit, convnext, mobilenet, whisper and unet: ONNX exports in float16, of transformers'
  BERT-base without its pooler, timm's ViT-B/16, ConvNeXt-T and MobileNetV2, the encoder of
  transformers' Whisper-small, and the U-Net in `unet.py`. Making them needs PyTorch.
- resnet50-train: under `autocast`, with cross-entropy and SGD with momentum.
- llama-decode: one greedy token of Llama 3.2 1B for each sequence. llama-prefill appends 512 tokens
  to the KV cache, and computes the last one's logits.
- mlp-train: 784-256-128-10 with ReLU, batch 128, cross-entropy and AdamW.
- cnn-train: three blocks of 3x3 convolution without bias, batch norm, ReLU and 2x2 max pooling,
  with 32, 64 and 128 channels, then a global average and a linear layer.
- gpt2-train: GPT-2 124M with a vocabulary of 50,304, under `autocast`, with AdamW.
- gpt2-decode: one greedy token at position 256 of a KV cache of 1024.
- fused-norm: `layer_norm(gelu_tanh(x + bias) + residual)`, with weight and bias.
- frames: uploads an NV12 frame from pinned memory, converts it by BT.709, resizes it to 640x360
  and normalizes it. Neither Polytape nor PyTorch waits for the upload.
- sort: PyTorch's also returns the indices.
- The `-odd` workloads and smollm2-decode have shapes for which no kernel was tuned.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from benchmarks import answers, exported, inputs
from benchmarks.inputs import Inputs

_FP32 = 5e-5  # TF32's error is about 3e-4, so it cannot pass as float32.
_FP16 = 1e-3  # Rounding the result gives 2e-4. Accumulating in fp16 would exceed the bound.
_FP16_MODEL = 6e-3  # Rounding errors add up to 1.5e-3 in GPT-2.
_FP16_ONNX = 1e-2  # Every node of an export rounds its result.
_BF16_MODEL = 6e-2  # Rounding errors add up to 3e-2 in Llama, in PyTorch too.

GROUPS = "Real models", "Other models and sizes", "Small models and single ops"
_REAL, _OTHER, _SMALL = GROUPS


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
        compiled: Whether compiled PyTorch is a peer. It is not where the step is one library call.
        same_as: The workload whose inputs and answer this one shares.
        peers_of: The workload whose peer results this one is compared with.
        watched: A weight whose update is checked, in addition to the losses.
        change_tolerance: The same as `tolerance`, for that update. Adam's first updates are about
            the gradient's sign, so rounding affects them more than the loss.
        channels_last: Whether PyTorch runs it in that layout.
        needs: The optional packages that generating its inputs takes.
        group: Its heading in the tables and the chart.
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
    compiled: bool = True
    same_as: str | None = None
    peers_of: str | None = None
    watched: str | None = None
    change_tolerance: float = 0.2
    channels_last: bool = False
    needs: tuple[str, ...] = ()
    group: str = _SMALL
    slow: bool = False
    large: bool = False

    @property
    def trains(self) -> bool:
        return self.method.endswith("_train")

    @property
    def missing(self) -> list[str]:
        """The packages that it needs and that are not installed."""
        return [name for name in self.needs if importlib.util.find_spec(name) is None]


def _mlp(*layers: int, batch: int) -> Workload:
    return Workload("mlp_train", partial(inputs.mlp, layers, batch), _FP32, answers.mlp_losses)


def _matmul(m: int, k: int, n: int, dtype: str = "float32") -> Workload:
    tolerance = _FP32 if dtype == "float32" else _FP16
    return Workload("matmul", partial(inputs.matmul, (m, k, n), dtype), tolerance, answers.matmul)


def _norm(rows: int, width: int) -> Workload:
    return Workload("fused_norm", partial(inputs.norm, rows, width), _FP32, answers.norm)


def _onnx(network: str, batch: exported.Batch, *needs: str, conv: bool = False) -> Workload:
    make, needs = partial(exported.export, network, batch), ("torch", "onnx", "onnxscript", *needs)
    return Workload("onnx", make, _FP16_ONNX, channels_last=conv, needs=needs, slow=True)


def _bert(batch: int, length: int) -> Workload:
    return _onnx("bert", partial(exported.sentences, batch, length), "transformers")


def _resnet50(batch: int, height: int, width: int) -> Workload:
    make = partial(inputs.resnet50, (batch, height, width))
    return Workload("resnet", make, _FP16_MODEL, slow=True)


def _llama(batch: int, length: int = 1, position: int = 512, slots: int = 1024) -> Workload:
    make = partial(inputs.llama, batch, length, position, slots)
    return Workload("decode" if length == 1 else "prefill", make, _BF16_MODEL, slow=True)


def _grouped(group: str, workloads: dict[str, Workload]) -> dict[str, Workload]:
    return {name: replace(workload, group=group) for name, workload in workloads.items()}


_DECODE = Workload("decode", inputs.gpt2_token, _FP16_MODEL, slow=True)
_PREFILL = _llama(1, length=512, position=0)

_REAL_MODELS = {
    "bert": _bert(32, 128),
    "vit": _onnx("vit", exported.images, "timm"),
    "convnext": _onnx("convnext", exported.images, "timm", conv=True),
    "resnet50": _resnet50(64, 224, 224),
    # The first convolution's gradient depends on all the later ones.
    "resnet50-train": Workload(
        "resnet_train",
        inputs.resnet50_batch,
        2e-3,
        autocast="bfloat16",
        watched="conv1.weight",
        change_tolerance=0.4,  # Rounding flips ReLUs, which gives 0.2 in PyTorch too.
        slow=True,
        large=True,
    ),
    "llama-decode": _llama(1),
    "llama-decode-16": _llama(16),
    "llama-prefill": _PREFILL,
    "llama-decode-int4": replace(_llama(1), quantize="int4"),
    "llama-prefill-int4": replace(_PREFILL, quantize="int4"),
}

_OTHER_MODELS = {
    "bert-7x77": _bert(7, 77),
    "bert-4x512": _bert(4, 512),
    "resnet50-5x200x300": _resnet50(5, 200, 300),
    "mobilenet": _onnx("mobilenet", exported.images, "timm", conv=True),
    "whisper": _onnx("whisper", exported.spectrogram, "transformers"),
    "unet": _onnx("unet", exported.latents, conv=True),
    "llama-decode-3x3000": _llama(3, position=1500, slots=3000),
}

WORKLOADS = {
    **_grouped(_REAL, _REAL_MODELS),
    **_grouped(_OTHER, _OTHER_MODELS),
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
    "matmul-f32-own": replace(
        _matmul(4096, 4096, 4096), libraries=False, same_as="matmul-f32", peers_of="matmul-f32"
    ),
    "matmul-f16": _matmul(4096, 4096, 4096, "float16"),
    "matmul-f16-gelu-own": Workload(
        "matmul_gelu",
        partial(inputs.gelu_layer, 4096),
        _FP16,
        answers.matmul_gelu,
        libraries=False,
        peers_of="matmul-f16",
    ),
    "fused-norm": _norm(16384, 4096),
    "attention": Workload("attention", inputs.attention, 2 * _FP16, answers.attention),
    "attention-masked": Workload(
        "attention", inputs.masked_attention, 2 * _FP16, answers.attention, compiled=False
    ),
    "sort": Workload("sort", inputs.vector, 0, answers.sort, compiled=False),
    "cumsum": Workload("cumsum", inputs.vector, _FP32, answers.cumsum, compiled=False),
    "fft": Workload("fft", inputs.signals, _FP32, answers.fft, compiled=False),
    "frames": Workload("frames", inputs.frame, _FP32, answers.frame),
    "mlp-train-odd": _mlp(300, 500, 70, 7, batch=100),
    "matmul-f32-odd": _matmul(3000, 1000, 5000),
    "fused-norm-odd": _norm(10000, 1000),
    # Rounding errors add up to 7e-3 over thirty layers. One wrong value head gives ten times that.
    "smollm2-decode": replace(_DECODE, inputs=inputs.smollm2_token, tolerance=2e-2),
    "gpt2-decode-int8": replace(_DECODE, quantize="int8"),
    "gpt2-decode-int4": replace(_DECODE, quantize="int4"),
}
