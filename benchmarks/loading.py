"""Builds Polytape's models with the weights of a workload."""

from __future__ import annotations

import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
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
        layers = [x for x in model.modules() if isinstance(x, nn.Linear | nn.Embedding)]
        with ThreadPoolExecutor() as threads:  # One thread packs 40 million weights a second.
            list(threads.map(functools.partial(nn.quantize, format=quantize), layers))
    return model
