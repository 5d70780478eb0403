"""The ONNX workloads in ONNX Runtime's WebGPU provider, from the wheel `onnxruntime-webgpu`.

A step is a call of `InferenceSession.run`, which also uploads the inputs and reads the result.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import onnxruntime

import polytape as pt
from benchmarks.contender import Contender, Step
from benchmarks.device_lock import DeviceLock
from benchmarks.inputs import Inputs
from benchmarks.workloads import Workload

_PROVIDER = "WebGpuExecutionProvider"


class Onnxruntime(Contender):
    warm_up_seconds = 1.25
    tolerance_factor = 10  # Its float16 errors are 4 to 10 times PyTorch's.

    def __init__(self, variant: str, workload: Workload, lock: DeviceLock) -> None:
        super().__init__(variant, workload, lock)
        # The provider does not name its adapter. Like Polytape, it asks for the fastest one.
        with pt.Engine("webgpu") as engine:
            adapter = engine.device
        self.description = f"ONNX Runtime {onnxruntime.__version__} on {adapter.name}, WebGPU"
        self.on_cpu = adapter.kind == "software"

    def onnx(self, given: Inputs) -> Step:
        session = onnxruntime.InferenceSession(given.config.onnx, providers=[_PROVIDER])
        if _PROVIDER not in session.get_providers():
            raise RuntimeError("the WebGPU provider did not start, so the CPU would be measured")
        feeds = {port.name: x for port, x in zip(session.get_inputs(), given.arrays, strict=True)}
        return lambda: session.run(None, feeds)[0]

    def fetch(self, result: np.ndarray) -> np.ndarray:
        return result

    def wait(self, result: Any) -> None:
        """`run` has already waited."""
