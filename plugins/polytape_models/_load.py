"""Builds the module that a model's settings describe, and gives it the stored weights."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack, closing
from typing import Any

import numpy as np

import polytape as pt
from polytape import nn
from polytape_models import _gpt2, _llama, _resnet_files
from polytape_models._folder import Folder, ModelError, Settings, Source
from polytape_models._generation_config import configure
from polytape_models._language import LanguageModel
from polytape_models._weights import Plan, Weights

_LANGUAGES = {"gpt2": _gpt2.plan, **dict.fromkeys(("llama", "mistral", "qwen2"), _llama.plan)}
_MOST_LAYERS = 1024
_DTYPES = "float32", "float16", "bfloat16", "float64"


def load(
    model: Source,
    *,
    dtype: Any = "float32",
    quantize: str | None = None,
    group: int | None = 32,
    device: pt.Engine | str | None = None,
) -> Any:
    """The model in a folder, or with a name on Hugging Face, frozen and in evaluation mode.

    It computes in `dtype`, whatever the files hold. `quantize` and `group` are as for
    `nn.quantize`, which is done on the way: the device never holds the unpacked weights.
    """
    name = dtype if isinstance(dtype, str) else pt.result_type(dtype).name
    if name not in _DTYPES:
        raise pt.DTypeError(f"a model computes in one of {', '.join(_DTYPES)}, not in {name!r}")
    engine = device or pt.current_engine()
    engine = engine if isinstance(engine, pt.Engine) else pt.Engine(engine)
    # What is allocated on the host and never written takes no memory.
    with pt.Engine("reference", pool_bytes=0), ExitStack() as stack:
        if quantize is not None:  # Bad options are refused before anything is downloaded.
            nn.quantize(nn.Linear(1, 1), quantize, group=group)
        folder = Folder(model)
        plan = _plan(folder)  # Settings that are refused cost no download of the weights.
        weights = stack.enter_context(closing(Weights(folder, plan.place)))
        weights.check_size(plan)
        module = nn.utils.skip_init(plan.build)
        if isinstance(module, LanguageModel):
            configure(module, folder)
            if module.lm_head is None:
                table = next(key for key, x in module.named_modules() if x is module._embedding)
                weights.drop_copy("lm_head.weight", f"{table}.weight")
        weights.check({key: x.shape for key, x in module.state_dict().items() if x.ndim})
        for prefix, layer in module.named_modules():
            if not any(True for _ in layer.children()):
                _fill(layer, prefix, weights, getattr(pt, name), quantize, group)
                layer.to(engine)
    return module.eval()


def _plan(folder: Folder) -> Plan:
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
    read: Callable[[Settings], Plan]
    if kind in _LANGUAGES:
        read = _LANGUAGES[kind]
    elif kind in _resnet_files.TIMM:
        read = _resnet_files.of_timm
    elif kind == "resnet":
        pictures = folder.settings("processor_config.json", optional=True).section(
            "image_processor"
        )
        if not pictures.values:
            pictures = folder.settings("preprocessor_config.json", optional=True)
        read = functools.partial(_resnet_files.of_transformers, preprocessing=pictures)
    else:
        known = ", ".join([*_LANGUAGES, "resnet", *_resnet_files.TIMM])
        found = (
            "names no architecture" if kind is None else f"has the unknown architecture {kind!r}"
        )
        raise ModelError(
            f"{folder} {found}. Polytape has {known}; polytape_onnx runs an export of another"
        )
    try:
        plan = read(settings)
    except pt.ArgumentError as error:
        raise ModelError(f"{settings.where}: {error}") from None
    if plan.layers > _MOST_LAYERS:
        raise ModelError(
            f"{settings.where}: a model has at most {_MOST_LAYERS} layers, not {plan.layers}"
        )
    return plan


def _fill(
    layer: nn.Module,
    prefix: str,
    weights: Weights,
    dtype: np.dtype,
    format: str | None,
    group: int | None,
) -> None:
    """On the host. Weights are quantized from what is stored, and not from a rounded copy."""
    packs = format is not None and isinstance(layer, nn.Linear | nn.Embedding | nn.Conv2d)
    for name, old in [*layer.named_parameters(), *layer.named_buffers()]:
        if not old.ndim:  # A count of batches.
            continue
        array = weights.read(key := f"{prefix}.{name}")
        if not (packs and name == "weight"):
            array = _converted(array, dtype, key)
        is_parameter = isinstance(old, nn.Parameter)
        setattr(layer, name, nn.Parameter(array, False) if is_parameter else array)
    if format is not None and packs:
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
