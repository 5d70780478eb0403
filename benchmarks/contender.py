"""The interface of a library under measurement, and the workloads that each one supports.

A contender is named `family:variant`, such as `polytape:cuda` or `torch:eager`.
"""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.device_lock import DeviceLock
from benchmarks.workloads import WORKLOADS, Workload

Step = Callable[[], Any]

PEERS = "torch:eager", "torch:compiled", "jax", "tinygrad", "onnxruntime"
CPU_PEER = "torch:cpu"
_IN_EVERY_PEER = "mlp-train", "matmul-f32", "fused-norm"
# Where a peer's best setting depends on the card, both are run, and the faster one counts.
_OTHER_SETTINGS = {
    ("torch:eager", "cnn_train"): "channels-last",
    ("torch:compiled", "cnn_train"): "channels-last",
    ("torch:compiled", "decode"): "library-attention",
    ("torch:compiled", "prefill"): "causal",
}


class Contender:
    """A library under measurement.

    A subclass has a method for each kind of workload, from `Inputs` to a `Step`.
    """

    description: str
    on_cpu: bool
    warm_up_seconds = 0.25
    tolerance_factor = 1  # Above 1 for a peer that is less precise than a workload requires.

    def __init__(self, variant: str, workload: Workload, lock: DeviceLock) -> None:
        self.workload = workload

    def fetch(self, result: Any) -> np.ndarray:
        raise NotImplementedError

    def wait(self, result: Any) -> None:
        raise NotImplementedError

    def weight(self, key: str) -> np.ndarray:
        """Return the current value of one of the model's weights."""
        raise NotImplementedError

    def figures(self) -> dict[str, Any]:
        """Return further measurements of the steps so far, such as peak memory."""
        return {}


def open_contender(name: str, workload: Workload, lock: DeviceLock) -> Contender:
    family, _, variant = name.partition(":")
    module = importlib.import_module(f"benchmarks.with_{family}")
    return getattr(module, family.title())(variant, workload, lock)


def is_peer(contender: str) -> bool:
    return not contender.startswith(("polytape:", "commands:"))


def entries(contender: str, name: str) -> list[str]:
    """Return one name for each of a contender's settings, or none if it lacks the workload."""
    workload, family = WORKLOADS[name], contender.partition(":")[0]
    compiles_needlessly = contender == "torch:compiled" and not workload.compiled
    supported = {
        "polytape": workload.libraries or contender.startswith("polytape:cuda"),
        "commands": name == "mlp-train",
        "torch": workload.libraries and not (workload.quantize or compiles_needlessly),
        "onnxruntime": workload.method == "onnx",
    }.get(family, name.removesuffix("-odd") in _IN_EVERY_PEER)
    other = _OTHER_SETTINGS.get((contender, workload.method))
    return [contender, *([f"{contender}:{other}"] if other else [])] if supported else []
