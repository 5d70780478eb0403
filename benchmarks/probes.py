"""Measures what a step's time hides: the first call, import, dispatch, compilation and memory."""

from __future__ import annotations

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

import polytape as pt
from benchmarks.attention_memory import attention_memory
from benchmarks.device_lock import DeviceLock
from benchmarks.measure import BATCHES, checked_step
from benchmarks.pool import Result
from benchmarks.problems import Store
from benchmarks.with_polytape import Polytape, training
from benchmarks.workloads import WORKLOADS
from polytape import nn
from polytape.nn import functional as F

_EAGER_CALLS = 500  # Few enough that the driver's queue does not fill up and block the host.
_SHORT_LAYERS = 10
_TIMED_IMPORT = "import time; t = time.perf_counter(); import {}; print(time.perf_counter() - t)"


def first_call(name: str, device: str, store: Store, lock: DeviceLock) -> Result:
    """Time a first call. For an ONNX model, `load_seconds` is the part that loads the file."""
    contender = Polytape(device, WORKLOADS[name], lock)
    _, result = checked_step(contender, store.read(name))
    return {"seconds": result["first_call_seconds"], **contender.figures()}


def imports(device: str, store: Store, lock: DeviceLock) -> Result:
    """Time the two imports alternately. The first round only fills a private bytecode cache.

    `import polytape` defers the ops and the compiler to the first use of a public name, which
    takes about as long again as importing NumPy.
    """

    def seconds(module: str) -> float:
        command = [sys.executable, "-c", _TIMED_IMPORT.format(module)]
        return float(subprocess.check_output(command, env=environment))

    with tempfile.TemporaryDirectory(prefix="polytape-bytecode-") as folder:
        environment = os.environ | {"PYTHONPYCACHEPREFIX": folder, "PYTHONDONTWRITEBYTECODE": ""}
        rounds = [(seconds("polytape"), seconds("numpy")) for _ in range(1 + BATCHES)]
    ours, numpy = np.median(rounds[1:], axis=0).tolist()
    return {"seconds": ours, "numpy_seconds": numpy}


def eager_op(device: str, store: Store, lock: DeviceLock) -> Result:
    """Time the dispatch of an addition of two small tensors, without waiting for the device."""
    with pt.Engine(device, strict=True) as engine:
        a, b, times = pt.ones(1024), pt.ones(1024), []
        for _ in range(1 + BATCHES):
            start = time.perf_counter()
            for _ in range(_EAGER_CALLS):
                total = a + b
            times.append((time.perf_counter() - start) / _EAGER_CALLS)
            engine.synchronize()
        if not (total.numpy() == 2).all():
            raise ArithmeticError("the sum is wrong")
    return {"microseconds": statistics.median(times[1:]) * 1e6}


def long_tape(device: str, store: Store, lock: DeviceLock) -> Result:
    """Time recording and compiling an MLP's training step, and that of an MLP ten times as deep.

    Autotuning and the driver's compiler are left out: their time depends on the distinct kernels.
    """
    in_driver = 0.0

    def time_the_driver(opened: Any) -> Any:
        compile = opened.compile

        def timed(*arguments: Any) -> Any:
            nonlocal in_driver
            start = time.perf_counter()
            kernels = compile(*arguments)
            in_driver += time.perf_counter() - start
            return kernels

        opened.compile = timed
        return opened

    def seconds(layers: int) -> float:
        block = nn.Linear, nn.LayerNorm, nn.GELU
        sizes = (64, 64), (64,), ()
        parts = [m(*size) for _ in range(layers) for m, size in zip(block, sizes, strict=True)]
        model = nn.Sequential(*parts)
        step = pt.jit(training(model, lambda x, labels: F.cross_entropy(model(x), labels)))
        start = time.perf_counter() - in_driver
        step.program(np.zeros((32, 64), np.float32), np.zeros(32, np.int32))
        return time.perf_counter() - in_driver - start

    with pt.Engine(device, strict=True, tune="off", wrap=time_the_driver):
        seconds(_SHORT_LAYERS)
        rounds = [(seconds(_SHORT_LAYERS), seconds(10 * _SHORT_LAYERS)) for _ in range(3)]
    short, long = np.median(rounds, axis=0).tolist()
    return {"short_seconds": short, "long_seconds": long}


def default_device(lock: DeviceLock) -> Result:
    return {"device": pt.current_engine().device.id}


class Probe(NamedTuple):
    """A measurement in its own process.

    Attributes:
        environment: Its variables. `{}` is a folder that is empty before the first probe of a name
            on a device.
        workload: The workload whose problem it reads.
        each_device: It runs on every device, as `key:device`, and not only on the first.
    """

    key: str
    function: Callable[[str, Store, DeviceLock], Result]
    environment: dict[str, str]
    workload: str | None = None
    each_device: bool = False


_CACHES = {"POLYTAPE_CACHE_DIR": "{}/polytape", "CUPY_CACHE_DIR": "{}/cupy"}
_CACHES |= {"POCL_CACHE_DIR": "{}/pocl", "MESA_SHADER_CACHE_DIR": "{}/mesa"}
EMPTY_CACHES = _CACHES | {"CUDA_CACHE_DISABLE": "1", "__GL_SHADER_DISK_CACHE": "0"}

_KEPT_CACHES = _CACHES | {"CUDA_CACHE_PATH": "{}/cuda", "__GL_SHADER_DISK_CACHE_PATH": "{}"}


def _first_calls(name: str, workload: str, each_device: bool) -> list[Probe]:
    """Return two probes that share their caches, the driver's included. The first fills them."""
    function = functools.partial(first_call, workload)
    return [
        Probe(f"{name}-{state}", function, _KEPT_CACHES, workload, each_device)
        for state in ("cold", "warm")
    ]


PROBES = {
    "first-call": _first_calls("first-call", "mlp-train", each_device=False),
    "bert-first-call": _first_calls("bert-first-call", "bert", each_device=True),
    "attention-memory": [Probe("attention-memory", attention_memory, {}, each_device=True)],
    "import": [Probe("import", imports, {})],
    "eager-op": [Probe("eager-op", eager_op, {})],
    "long-tape": [Probe("long-tape", long_tape, {})],
}
