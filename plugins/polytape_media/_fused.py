"""Runs a function of tensors as one fused kernel, even outside a `jit` function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import polytape as pt
from polytape.plugin import is_recording


def engine_of(data: Iterable[object]) -> pt.Engine:
    """Return the engine of the first tensor, or else the current engine."""
    return next((x.device for x in data if isinstance(x, pt.Tensor)), None) or pt.current_engine()


def fused(function: Callable[..., Any], data: Iterable[object]) -> Callable[..., Any]:
    """Return `function` under `jit`, cached on the engine that holds `data`."""
    make = functools.partial(pt.jit, function, tune="off")
    return make() if is_recording() else engine_of(data).cached(function, make)
