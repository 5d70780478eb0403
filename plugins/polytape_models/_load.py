"""Builds the module that a model's config.json describes, and loads its weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

import polytape as pt
from polytape import nn
from polytape_models import _gpt2, _llama, _resnet_checkpoints
from polytape_models._folder import Folder, ModelError, Settings, Source
from polytape_models._generation_config import configure
from polytape_models._language import LanguageModel
from polytape_models._weights import ModelPlan, Weights

_LANGUAGE_MODELS = {"gpt2": _gpt2.plan, **dict.fromkeys(("llama", "mistral", "qwen2"), _llama.plan)}
_MAX_LAYERS = 1024
_DTYPES = "float32", "float16", "bfloat16", "float64"


def load(
    model: Source,
    *,
    dtype: Any = "float32",
    quantize: str | None = None,
    group: int | None = 32,
    device: pt.Engine | str | None = None,
) -> Any:
    """Load a model from a folder or from Hugging Face.

    The result is frozen and in evaluation mode; call `requires_grad_()` to train it. Weights are
    read and quantized one layer at a time, so neither the host nor the device ever holds the whole
    unquantized model.

    These architectures are supported, by their name in config.json:

    - `gpt2`, as `GPT2`. Not supported: cross-attention, and activations other than GELU and ReLU.
    - `llama`, `mistral` and `qwen2`, as `Llama`. Not supported: RoPE scaling other than `linear`
      and `llama3`, partial RoPE, activations other than SiLU, and a sliding window in only some
      layers.
    - Transformers' `resnet`, as `ResNet`. Not supported: downsampling in the first stage or in the
      first 1x1 convolution, activations other than ReLU, and image processors other than
      ConvNeXt's.
    - timm's `resnet18`, `resnet26`, `resnet34`, `resnet50`, `resnet101`, `resnet152`,
      `wide_resnet50_2`, `wide_resnet101_2`, `resnext50_32x4d` and `resnext101_32x8d`, as `ResNet`.
      These need average pooling, a center crop and three input channels.

    Only safetensors files are read, so a model that has only a `pytorch_model.bin` must be
    converted first. Models quantized by another library (GPTQ, AWQ, GGUF) and folders with an
    `adapter_config.json` are rejected. So is a config.json that describes far more weights than the
    files hold, more than 1,024 layers, a head size above 65,536, images resized beyond 4,096
    pixels, or an integer of 2³¹ or more.

    Args:
        model: A folder, or a model name on Hugging Face. An existing folder takes precedence.
            Downloads use huggingface_hub, so its cache, `HF_TOKEN` and `HF_HUB_OFFLINE` apply. For
            a specific revision, pass the folder that its `snapshot_download` returns.
        dtype: The dtype to compute in, whatever the files hold: float32, float16, bfloat16 or
            float64.
        quantize: A weight format, as for `nn.quantize`: "float16", "int8", "int4", "fp8" or "fp4".
        group: The quantization group size, as for `nn.quantize`.
        device: An engine or a device name. The default is the current engine.

    Returns:
        A `GPT2`, a `Llama` or a `ResNet`.

    Raises:
        ModelError: If a file is missing, truncated or inconsistent, or if the architecture or a
            setting is not supported.
    """
    name = dtype if isinstance(dtype, str) else pt.result_type(dtype).name
    if name not in _DTYPES:
        raise pt.DTypeError(f"dtype must be one of {', '.join(_DTYPES)}, not {name!r}")
    engine = device or pt.current_engine()
    engine = engine if isinstance(engine, pt.Engine) else pt.Engine(engine)
    # The module is built on the host, where pages that are never written take no memory.
    with pt.Engine("reference", pool_bytes=0), ExitStack() as stack:
        if quantize is not None:  # Reject bad options before any download.
            nn.quantize(nn.Linear(1, 1), quantize, group=group)
        folder = Folder(model)
        plan = _read_plan(folder)  # Reject bad settings before downloading the weights.
        weights = stack.enter_context(closing(Weights(folder, plan.map_key)))
        weights.check_size(plan)
        module = nn.utils.skip_init(plan.build)
        if isinstance(module, LanguageModel):
            configure(module, folder)
            if module.lm_head is None:
                table = next(key for key, x in module.named_modules() if x is module._embedding)
                weights.drop_tied_copy("lm_head.weight", f"{table}.weight")
        weights.check({key: x.shape for key, x in module.state_dict().items() if x.ndim})
        for prefix, layer in module.named_modules():
            if not any(True for _ in layer.children()):
                _load_layer(layer, prefix, weights, getattr(pt, name), quantize, group)
                layer.to(engine)
    return module.eval()


def _read_plan(folder: Folder) -> ModelPlan:
    settings = folder.settings("config.json")
    if "quantization_config" in settings:
        raise ModelError(
            f"{folder} is stored in another library's quantized format: load the plain model, "
            "and quantize that"
        )
    settings.choice("transformers_weights", ["model.safetensors", "model.safetensors.index.json"])
    settings.choice("is_causal", [True])
    if folder.has("adapter_config.json"):
        raise ModelError(
            f"{folder} has an adapter_config.json, and adapters are not implemented: merge it into "
            "the weights with PEFT's merge_and_unload, or remove the file to run the base model"
        )
    kind = settings.get("model_type", str, None) or settings.get("architecture", str, None)
    read: Callable[[Settings], ModelPlan]
    if kind in _LANGUAGE_MODELS:
        read = _LANGUAGE_MODELS[kind]
    elif kind in _resnet_checkpoints.TIMM:
        read = _resnet_checkpoints.from_timm
    elif kind == "resnet":
        preprocessing = folder.settings("processor_config.json", optional=True).section(
            "image_processor"
        )
        if not preprocessing.values:
            preprocessing = folder.settings("preprocessor_config.json", optional=True)
        read = functools.partial(_resnet_checkpoints.from_transformers, preprocessing=preprocessing)
    else:
        known = ", ".join([*_LANGUAGE_MODELS, "resnet", *_resnet_checkpoints.TIMM])
        found = (
            "names no architecture" if kind is None else f"has the unknown architecture {kind!r}"
        )
        raise ModelError(
            f"{folder} {found}. Polytape supports {known}. For other models, export to ONNX and "
            "use polytape_onnx"
        )
    try:
        plan = read(settings)
    except pt.ArgumentError as error:
        raise ModelError(f"{settings.where}: {error}") from None
    if plan.layers > _MAX_LAYERS:
        raise ModelError(
            f"{settings.where}: a model can have at most {_MAX_LAYERS} layers, not {plan.layers}"
        )
    return plan


def _load_layer(
    layer: nn.Module,
    prefix: str,
    weights: Weights,
    dtype: np.dtype,
    format: str | None,
    group: int | None,
) -> None:
    """Load a layer on the host. Quantization starts from the stored weights, not rounded ones."""
    quantizes = format is not None and isinstance(layer, nn.Linear | nn.Embedding | nn.Conv2d)
    for name, old in [*layer.named_parameters(), *layer.named_buffers()]:
        if not old.ndim:  # Batch norm's `num_batches_tracked`.
            continue
        key = f"{prefix}.{name}"
        array = weights.read(key)
        if not (quantizes and name == "weight"):
            array = _converted(array, dtype, key)
        is_parameter = isinstance(old, nn.Parameter)
        setattr(layer, name, nn.Parameter(array, False) if is_parameter else array)
    if format is not None and quantizes:
        try:
            nn.quantize(layer, format, group=group).to(dtype)
        except pt.ArgumentError as error:
            raise ModelError(f"{prefix}: {error}") from None


def _converted(array: np.ndarray, dtype: np.dtype, key: str) -> np.ndarray:
    with np.errstate(over="ignore"):
        converted = array.astype(dtype, copy=False)
    if converted is not array and (np.isinf(converted) & np.isfinite(array)).any():
        wider = "float64" if array.dtype == pt.float64 else "bfloat16 or float32"
        raise ModelError(f"{key} has a weight that {dtype} cannot hold: use {wider}")
    return converted
