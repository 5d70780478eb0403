"""A workload's inputs and correct result, which are generated once and shared through a file."""

from __future__ import annotations

import importlib.util
import pickle
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import polytape as pt
from benchmarks.checks import Observed, observe
from benchmarks.contender import open_contender
from benchmarks.device_lock import DeviceLock
from benchmarks.inputs import Inputs
from benchmarks.pool import Result
from benchmarks.workloads import WORKLOADS, Workload
from polytape import nn
from polytape_models import GPT2


class Problem(NamedTuple):
    given: Inputs
    expected: Observed


def make(name: str, shrink: int, oracle: str) -> Problem:
    """Generate a problem. If NumPy has no answer, the contender `oracle` runs in a wider dtype."""
    workload = WORKLOADS[name]
    given = workload.inputs(np.random.default_rng(0), shrink)
    if workload.answer:
        return Problem(given, Observed(workload.answer(given)))
    wide = _widened(_rounded(given, workload.quantize) if workload.quantize else given, workload)
    contender = open_contender(
        oracle, replace(workload, autocast=None, quantize=None), DeviceLock()
    )
    step = getattr(contender, workload.method)(wide)
    return Problem(given, observe(contender, wide, step, step()))


def write(name: str, shrink: int, folder: Path, lock: DeviceLock) -> Result:
    oracle = "torch:plain" if importlib.util.find_spec("torch") else "polytape:reference"
    with (folder / name).open("wb") as file:
        pickle.dump(make(name, shrink, oracle), file, protocol=5)
    return {"oracle": "numpy" if WORKLOADS[name].answer else oracle}


def read(name: str, folder: Path) -> Problem:
    with (folder / (WORKLOADS[name].same_as or name)).open("rb") as file:
        return pickle.load(file)


def _rounded(given: Inputs, format: str) -> Inputs:
    """Quantize and dequantize the weights, so that quantization error is not counted."""
    with pt.Engine("reference", pool_bytes=0):
        model = nn.utils.skip_init(GPT2, given.config)
        model.load_state_dict(given.weights)
        layers = nn.quantize(model, format).named_modules()
        packed = {key: x.numpy() for key, x in layers if isinstance(x, nn.QuantizedWeight)}
    return replace(given, weights=given.weights | packed)


def _widened(given: Inputs, workload: Workload) -> Inputs:
    is_16_bit = workload.autocast or any(x.dtype == np.float16 for x in given.arrays)

    def wider(x: np.ndarray) -> np.ndarray:
        return x.astype(np.float32 if is_16_bit else np.float64) if x.dtype.kind == "f" else x

    weights = {key: wider(x) for key, x in given.weights.items()}
    return Inputs([wider(x) for x in given.arrays], weights, given.config)
