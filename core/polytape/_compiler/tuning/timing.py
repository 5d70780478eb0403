"""Times launches by the wall clock, and makes the synthetic data to time them on."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from itertools import starmap

import numpy as np

from polytape._base.dtypes import DType, Spec, kind
from polytape._compiler.memory.arenas import padded
from polytape._compiler.pacing import Pacer
from polytape._device import KernelDevice, Launch, Replay, Window

_PATTERN_ELEMENTS = 256 * 4099  # The prime factor makes the rows of a matrix differ.
_BATCH_SECONDS, _MEASURED_SECONDS, _LONG_BATCH_SECONDS = 1e-3, 2e-3, 8e-3
_RUNS_PER_REPLAY = 32
# A challenger has to win by this margin. The default often shares its launch with other kernels
# later, which its time here does not show.
_MARGIN, _MARGIN_SECONDS = 0.99, 0.3e-6
_WINS, _LOSSES = 4, 2  # A comparison ends at so many rounds won or lost.


class Stopwatch:
    """Measures the time that some launches add to a replay. Creating one warms them up."""

    def __init__(self, device: KernelDevice, launches: Sequence[Launch]) -> None:
        self._device, self._launches, self._pacer = device, launches, Pacer(device)
        self._replays: dict[int, Replay] = {}
        self._best, runs = math.inf, 0
        while runs < self.runs(_BATCH_SECONDS):
            runs = self.runs(_BATCH_SECONDS)
            self.seconds(runs)

    def runs(self, seconds: float) -> int:
        """Return the power of two of runs that lasts this long, at the best time so far."""
        return 1 << int(seconds / self._best).bit_length()

    def seconds(self, runs: int) -> float:
        """Return the mean time of so many runs, which includes one wait for the device."""
        repeats = min(runs, _RUNS_PER_REPLAY)
        if repeats not in self._replays:
            self._replays[repeats] = self._pacer.prepare([*self._launches] * repeats)
            self._replays[repeats]()  # The first replay is slow.
        replay = self._replays[repeats]
        self._device.synchronize()
        start = time.perf_counter()
        for _ in range(runs // repeats):
            replay()
        self._device.synchronize()
        mean = (time.perf_counter() - start) / runs
        self._best = min(self._best, mean)
        return mean


def measure(
    device: KernelDevice, launches: Sequence[Launch], reset: Callable[[], object] = lambda: None
) -> float:
    """Return the best of three timings. `reset` is called before each, and after the last."""
    stopwatch, times = Stopwatch(device, launches), []
    for _ in range(3):
        reset()
        times.append(stopwatch.seconds(stopwatch.runs(_MEASURED_SECONDS)))
    reset()
    return min(times)


def is_faster(challenger: Stopwatch, incumbent: Stopwatch) -> bool:
    """Return whether the challenger is faster in four of five rounds.

    On a busy machine, noise alone gives that result to one challenger in five. So if the two sets
    of times overlap, a second comparison with longer batches decides.
    """
    new, old = zip(*_compare(challenger, incumbent, _BATCH_SECONDS), strict=True)
    if not _wins(min(new), min(old)):
        return False
    if _wins(max(new), min(old)):
        return True
    return sum(starmap(_wins, _compare(challenger, incumbent, _LONG_BATCH_SECONDS))) == _WINS


def _compare(
    challenger: Stopwatch, incumbent: Stopwatch, seconds: float
) -> list[tuple[float, float]]:
    """Time the two in alternation until one has won, and return both times of each round.

    Only interleaved times are comparable, since an idle GPU can become five times as fast within a
    second of work. Both make the same number of runs, so that the wait weighs equally on both.
    """
    rounds: list[tuple[float, float]] = []
    wins = 0
    while wins < _WINS and len(rounds) - wins < _LOSSES:
        order = (incumbent, challenger) if len(rounds) % 2 else (challenger, incumbent)
        runs = min(stopwatch.runs(seconds) for stopwatch in order)
        times = {stopwatch: stopwatch.seconds(runs) for stopwatch in order}
        rounds.append((times[challenger], times[incumbent]))
        wins += _wins(*rounds[-1])
    return rounds


def _wins(seconds: float, against: float) -> bool:
    return seconds < against * _MARGIN - _MARGIN_SECONDS


def fill(device: KernelDevice, buffer: object, offset: int, spec: Spec, *, salt: int = 0) -> None:
    """Write plausible values for a tensor of this type. Different salts give different values."""
    pattern = np.roll(_pattern(spec.dtype), salt * 1009).view(np.uint8)
    for start in range(0, spec.nbytes, len(pattern)):
        chunk = pattern[: spec.nbytes - start]
        device.write(Window(buffer, offset + start, padded(len(chunk))), chunk)


@functools.cache
def _pattern(dtype: DType) -> np.ndarray:
    uniform = np.random.default_rng(0).random(_PATTERN_ELEMENTS, np.float32)
    # Floats are mostly positive, so that sums do not cancel. Integers may be labels or indices.
    return (uniform * 1.25 - 0.25 if kind(dtype) in "fc" else uniform < 0.5).astype(dtype)
