"""Measures a device's roofline ceilings, once per engine: bandwidth and matmul throughput."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from polytape._base.dtypes import Spec, float32, named
from polytape._base.errors import CompileError, OutOfMemoryError
from polytape._base.registry import registry
from polytape._compiler.target import Options
from polytape._compiler.tuning.timing import fill, measure
from polytape._runtime.context import DeviceContext
from polytape._runtime.runner import Runner
from polytape._runtime.workspace import Workspace
from polytape._tape.graph import single

_BANDWIDTH_SIZES = (16 << 20, 256 << 20)  # The last is several times any GPU's cache size.
_ROW_BYTES = 4096
_MATMUL_SIDES = (256, 1024, 4096)
_LONGEST_SECONDS = 0.05  # A probe that is expected to take longer than this is skipped.


@dataclass(frozen=True)
class Ceilings:
    """The roofline of a device: the best rates that Polytape reaches on it.

    These include vendor libraries, and are not the data sheet's peaks. A value is None if not even
    its smallest probe fits on the device.

    Attributes:
        bytes_per_second: Measured with an elementwise kernel and a sum over up to 256 MiB.
        flops_per_second: For each dtype, measured with a square matmul of side up to 4096, which
            is autotuned on a GPU.
        launch_seconds: The time of a launch that has almost nothing to do.
    """

    bytes_per_second: float | None
    flops_per_second: Mapping[str, float | None]
    launch_seconds: float | None


def measure_ceilings(context: DeviceContext, dtypes: Sequence[str]) -> Ceilings:
    """Return the ceilings, with a matmul rate for each of these dtypes."""

    def cached(name: str, probe: Any, *arguments: object) -> float | None:
        return context.cached((__name__, name), lambda: [probe(context, *arguments)])[0]

    return Ceilings(
        cached("bandwidth", _bandwidth),
        {name: cached(name, _matmul_rate, name) for name in dtypes},
        cached("launch", _time_op, "negative", [Spec((4,), float32)], {}),
    )


def _bandwidth(context: DeviceContext) -> float | None:
    """Probe the largest size that runs quickly. Some devices only read faster than they copy."""
    largest = min(context.limits.binding_bytes, context.limits.buffer_bytes)
    sizes = [
        size
        for size in dict.fromkeys(min(size, largest) for size in _BANDWIDTH_SIZES)
        if size >= _ROW_BYTES
    ]
    rate = None
    for size in sizes:
        if rate and 2 * size / rate > _LONGEST_SECONDS:
            break
        spec = Spec((size // _ROW_BYTES, _ROW_BYTES // 4), float32)
        elementwise = _time_op(context, "negative", [spec], {})
        reduction = _time_op(context, "sum", [spec], {"axes": (1,)})
        if not (elementwise and reduction):
            break
        rate = max(2 * spec.nbytes / elementwise, spec.nbytes / reduction)
    return rate


def _matmul_rate(context: DeviceContext, dtype: str) -> float | None:
    rates: list[float] = []
    for side in _MATMUL_SIDES:
        if rates and 2 * side**3 / rates[-1] > _LONGEST_SECONDS:
            break
        seconds = _time_op(context, "matmul", [Spec((side, side), named(dtype))] * 2, {})
        if seconds is None:
            break
        rates.append(2 * side**3 / seconds)
    return max(rates, default=None)


def _time_op(
    context: DeviceContext, op: str, specs: Sequence[Spec], attrs: dict[str, Any]
) -> float | None:
    """Return the time of one op. On a GPU, a matmul is autotuned whatever the engine's setting."""
    graph, compiler = single(registry[op], specs, attrs), context.compiler
    assert compiler is not None
    tuned = op == "matmul" and context.device.kind in ("discrete", "integrated")
    try:
        loaded = compiler.compile(graph, 0, Options("quick" if tuned else "off", strict=True))
        runner = Runner(loaded, Workspace(context, loaded.plan, 0, resident=False))
        ports, _ = runner.bind([context.allocate(spec) for spec in specs], ())
    except (CompileError, OutOfMemoryError):
        return None
    for salt, (storage, spec) in enumerate(zip(ports, specs, strict=False)):
        fill(compiler.device, storage.block.buffer, storage.block.offset, spec, salt=salt)
    address = runner.addresses(ports)
    return measure(compiler.device, [loaded.link(d, address) for d in loaded.plan.dispatches])
