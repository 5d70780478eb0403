"""A workload's inputs and correct result, which are generated once and shared through a file."""

from __future__ import annotations

import importlib.util
import pickle
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

import polytape as pt
from benchmarks.checks import Observed, observe
from benchmarks.contender import open_contender
from benchmarks.device_lock import DeviceLock
from benchmarks.inputs import Inputs
from benchmarks.loading import language_model, packed_weights
from benchmarks.pool import Result
from benchmarks.workloads import WORKLOADS, Workload
from polytape import nn

_HALVES = pt.float16, pt.bfloat16


class Problem(NamedTuple):
    given: Inputs
    expected: Observed


@dataclass(frozen=True)
class Store:
    """A folder of problems at one size.

    A file holds the answer and, if they take PyTorch to make, the inputs. Other inputs are drawn
    again from their seed, which is about as quick as reading gigabytes of weights.
    """

    folder: Path
    shrink: int

    def path(self, name: str) -> Path:
        return self.folder / f"{WORKLOADS[name].same_as or name}.{self.shrink}.pickle"

    def write(self, name: str, lock: DeviceLock) -> Result:
        oracle = "torch:plain" if importlib.util.find_spec("torch") else "polytape:reference"
        given, expected = make(name, self.shrink, oracle)
        partial = self.path(name).with_suffix(".partial")  # The job may be killed at any time.
        with partial.open("wb") as file:
            pickle.dump((given if WORKLOADS[name].needs else None, expected), file, protocol=5)
        partial.replace(self.path(name))
        return {"oracle": "numpy" if WORKLOADS[name].answer else oracle}

    def read(self, name: str) -> Problem:
        with self.path(name).open("rb") as file:
            given, expected = pickle.load(file)
        return Problem(given or _inputs(name, self.shrink), expected)


def make(name: str, shrink: int, oracle: str) -> Problem:
    """Generate a problem. If NumPy has no answer, the contender `oracle` runs in a wider dtype.

    PyTorch's oracle uses a GPU if there is one.
    """
    workload, given = WORKLOADS[name], _inputs(name, shrink)
    if workload.answer:
        return Problem(given, Observed(workload.answer(given)))
    wide = _widened(_rounded(given, workload.quantize) if workload.quantize else given, workload)
    contender = open_contender(
        oracle, replace(workload, autocast=None, quantize=None), DeviceLock()
    )
    step = getattr(contender, workload.method)(wide)
    return Problem(given, observe(contender, wide, step, step()))


def _inputs(name: str, shrink: int) -> Inputs:
    return WORKLOADS[name].inputs(np.random.default_rng(0), shrink)


def _rounded(given: Inputs, format: str) -> Inputs:
    """Quantize and dequantize the weights, so that quantization error is not counted."""
    with pt.Engine("reference", pool_bytes=0):
        packed = packed_weights(nn.utils.skip_init(language_model, given.config), given, format)
        unpacked = {id(x): x.to(pt.float32).numpy() for x in set(packed.values())}
    return replace(given, weights=given.weights | {k: unpacked[id(x)] for k, x in packed.items()})


def _widened(given: Inputs, workload: Workload) -> Inputs:
    arrays = *given.arrays, *given.weights.values()
    is_16_bit = workload.autocast or any(x.dtype in _HALVES for x in arrays)

    def wider(x: np.ndarray) -> np.ndarray:
        if x.dtype not in (*_HALVES, np.float32):
            return x
        return x.astype(np.float32 if is_16_bit else np.float64, copy=False)

    weights = {key: wider(x) for key, x in given.weights.items()}
    return Inputs([wider(x) for x in given.arrays], weights, given.config)
