"""Measures how fast a device moves bytes and multiplies, once for each engine."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from polytape._base.dtypes import Spec, float32, named
from polytape._base.errors import CompileError, OutOfMemoryError
from polytape._base.registry import registry
from polytape._compiler import compile_graph
from polytape._compiler.target import Options
from polytape._compiler.timing import fill, measure
from polytape._engine.runner import Runner
from polytape._engine.storage import Storage
from polytape._tape.graph import single
from polytape._tensor.tensor import Tensor

if TYPE_CHECKING:
    from polytape._engine.engine import Engine

_BYTES = (16 << 20, 256 << 20)  # The last is several times any GPU's cache.
_ROW = 4096
_SIDES = (256, 1024, 4096)
_LONGEST_SECONDS = 0.05  # A larger probe is left out if it would take longer than this.


@dataclass(frozen=True)
class Ceilings:
    """The best rates that the device has shown, and the time of a launch with nothing to do.

    A rate is None if not even its smallest probe fits the device.
    """

    bytes_per_second: float | None
    flops_per_second: Mapping[str, float | None]
    launch_seconds: float | None


def ceilings(engine: Engine, dtypes: Sequence[str]) -> Ceilings:
    """With the rate of products for each of these dtypes."""

    def once(name: str, probe: Any, *arguments: object) -> float | None:
        return engine.cached((__name__, name), lambda: [probe(engine, *arguments)])[0]

    return Ceilings(
        once("bandwidth", _bandwidth),
        {name: once(name, _product_rate, name) for name in dtypes},
        once("launch", _seconds, "negative", [Spec((4,), float32)], {}),
    )


def _bandwidth(engine: Engine) -> float | None:
    """Of the largest size that is quick. Reading alone is faster on some devices than a map."""
    room = min(engine.limits.binding_bytes, engine.limits.buffer_bytes)
    sizes = [size for size in dict.fromkeys(min(size, room) for size in _BYTES) if size >= _ROW]
    rate = None
    for size in sizes:
        if rate and 2 * size / rate > _LONGEST_SECONDS:
            break
        spec = Spec((size // _ROW, _ROW // 4), float32)
        mapped = _seconds(engine, "negative", [spec], {})
        summed = _seconds(engine, "sum", [spec], {"axes": (1,)})
        if not (mapped and summed):
            break
        rate = max(2 * spec.nbytes / mapped, spec.nbytes / summed)
    return rate


def _product_rate(engine: Engine, dtype: str) -> float | None:
    rates: list[float] = []
    for side in _SIDES:
        if rates and 2 * side**3 / rates[-1] > _LONGEST_SECONDS:
            break
        seconds = _seconds(engine, "matmul", [Spec((side, side), named(dtype))] * 2, {})
        if seconds is None:
            break
        rates.append(2 * side**3 / seconds)
    return max(rates, default=None)


def _seconds(engine: Engine, op: str, specs: Sequence[Spec], attrs: dict[str, Any]) -> float | None:
    """The time of one op. A GPU's is tuned, whatever the engine's setting."""
    graph, target = single(registry[op], specs, attrs), engine._target
    assert target is not None
    tuned = op == "matmul" and engine.device.kind in ("discrete", "integrated")
    try:
        schedule = compile_graph(graph, 0, target, Options("quick" if tuned else "off", True))
        runner = Runner(engine, schedule, 0, resident=False)
        ports, _ = runner.bind([Tensor(spec, Storage(engine, spec.nbytes)) for spec in specs], ())
    except (CompileError, OutOfMemoryError):
        return None
    for salt, (storage, spec) in enumerate(zip(ports, specs, strict=False)):
        fill(target.device, storage.block.buffer, storage.block.offset, spec, salt=salt)
    address = runner.addresses(ports)
    dispatches = (d for segment in schedule.segments if isinstance(segment, tuple) for d in segment)
    return measure(target.device, [d.link(schedule.kernels, address) for d in dispatches])
