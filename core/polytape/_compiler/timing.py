"""Times launches, and makes up data to time them on."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Sequence

import numpy as np

from polytape._base.dtypes import DType, Spec, kind
from polytape._compiler.lower import padded
from polytape._device import KernelDevice, Launch, Replay, Window

Stopwatch = Callable[[], float]

_PATTERN = 256 * 4099  # Elements. With a prime in it, the rows of a matrix differ.
_BATCH_SECONDS = 1e-3
_REPEATS = 32
# One launch of a small kernel can later share with others, which its time here does not show.
_MARGIN, _MARGIN_SECONDS = 0.99, 0.3e-6
_WINS, _LOSSES = 4, 2


def stopwatch(device: KernelDevice, launches: Sequence[Launch]) -> Stopwatch:
    """Run the launches, and give a function that times what they add to a replay, in seconds."""

    def seconds(replay: Replay, times: int = 1) -> float:
        device.synchronize()
        start = time.perf_counter()
        for _ in range(times):
            replay()
        device.synchronize()
        return (time.perf_counter() - start) / times

    once = device.prepare(launches)
    rough = min(seconds(once) for _ in range(2))
    if rough > _BATCH_SECONDS:
        return lambda: seconds(once)
    # Waiting for the device takes longer than a small kernel, so many go between two waits.
    repeats = min(_REPEATS, int(4 * _BATCH_SECONDS / rough))
    many = device.prepare([*launches] * repeats)
    times = int(_BATCH_SECONDS / min(seconds(many) for _ in range(2))) + 1
    return lambda: seconds(many, times) / repeats


def measure(
    device: KernelDevice, launches: Sequence[Launch], reset: Callable[[], object] = lambda: None
) -> float:
    """The best of a few timings. `reset` comes before each, and after the last."""
    watch, times = stopwatch(device, launches), []
    for _ in range(3):
        reset()
        times.append(watch())
    reset()
    return min(times)


def beats(rival: Stopwatch, holder: Stopwatch) -> bool:
    """Whether the rival is faster in four of five rounds.

    Only times that were taken side by side compare: a GPU that was idle can get five times as
    fast within a second of work.
    """
    wins = losses = 0
    while wins < _WINS and losses < _LOSSES:
        order = (holder, rival) if (wins + losses) % 2 else (rival, holder)
        seconds = {watch: watch() for watch in order}
        won = seconds[rival] < seconds[holder] * _MARGIN - _MARGIN_SECONDS
        wins, losses = wins + won, losses + (not won)
    return wins == _WINS


@functools.cache
def _pattern(dtype: DType) -> np.ndarray:
    uniform = np.random.default_rng(0).random(_PATTERN, np.float32)
    # Mostly positive, so that sums do not cancel. Integers may be labels or indices.
    return (uniform * 1.25 - 0.25 if kind(dtype) in "fc" else uniform < 0.5).astype(dtype)


def fill(device: KernelDevice, buffer: object, offset: int, spec: Spec, *, salt: int = 0) -> None:
    """Write plausible values of a tensor's type."""
    pattern = np.roll(_pattern(spec.dtype), salt * 1009).view(np.uint8)
    for start in range(0, spec.nbytes, len(pattern)):
        piece = pattern[: spec.nbytes - start]
        device.write(Window(buffer, offset + start, padded(len(piece))), piece)
