"""Builds Polytape's models with the weights of a workload."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any

from benchmarks.inputs import Inputs
from polytape import nn
from polytape_models import GPT2, GPT2Config, Llama, LlamaConfig


def language_model(config: GPT2Config | LlamaConfig) -> nn.Module:
    return GPT2(config) if isinstance(config, GPT2Config) else Llama(config)


def loaded(kind: Callable[[Any], nn.Module], given: Inputs, quantize: str | None) -> nn.Module:
    """Return the model on the current engine, in the dtype of its weights."""
    model = nn.utils.skip_init(kind, given.config).to(next(iter(given.weights.values())).dtype)
    model.load_state_dict(given.weights, strict=False)
    if quantize:
        packed = packed_weights(model, given, quantize)
        for name, layer in list(model.named_modules()):
            if f"{name}.weight" in packed:
                layer.weight = copy.deepcopy(packed[f"{name}.weight"])
    return model


def packed_weights(model: nn.Module, given: Inputs, format: str) -> dict[str, nn.QuantizedWeight]:
    """Quantize the weights as `nn.quantize` does, but an array that has several keys only once."""
    keys, by_array = {}, dict[int, nn.QuantizedWeight]()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding):
            array = given.weights[f"{name}.weight"]
            if id(array) not in by_array:
                chosen = "int8" if isinstance(layer, nn.Embedding) else format
                by_array[id(array)] = nn.QuantizedWeight(array, chosen)
            keys[f"{name}.weight"] = by_array[id(array)]
    return keys
