"""Times launches, and makes up data to time them on."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Sequence
from itertools import starmap

import numpy as np

from polytape._base.dtypes import DType, Spec, kind
from polytape._compiler.lower import padded
from polytape._device import KernelDevice, Launch, Replay, Window

_PATTERN = 256 * 4099  # Elements. With a prime in it, the rows of a matrix differ.
_BATCH_SECONDS, _MEASURED_SECONDS, _REMATCH_SECONDS = 1e-3, 2e-3, 8e-3
_REPEATS = 32  # Runs in one replay.
# One launch of a small kernel can later share with others, which its time here does not show.
_MARGIN, _MARGIN_SECONDS = 0.99, 0.3e-6
_WINS, _LOSSES = 4, 2


class Stopwatch:
    """Times what some launches add to a replay. Making one runs them."""

    def __init__(self, device: KernelDevice, launches: Sequence[Launch]) -> None:
        self._device, self._launches = device, launches
        self._replays: dict[int, Replay] = {}
        self._best, runs = math.inf, 0
        while runs < (runs := self.runs(_BATCH_SECONDS)):
            self.seconds(runs)

    def runs(self, seconds: float) -> int:
        """The power of two of them that lasts this long, going by the best time so far."""
        return 1 << int(seconds / self._best).bit_length()

    def seconds(self, runs: int) -> float:
        """The time of one run, with its share of a wait that takes longer than a small kernel."""
        repeats = min(runs, _REPEATS)
        if repeats not in self._replays:
            self._replays[repeats] = self._device.prepare([*self._launches] * repeats)
            self._replays[repeats]()  # The first is slow.
        replay = self._replays[repeats]
        self._device.synchronize()
        start = time.perf_counter()
        for _ in range(runs // repeats):
            replay()
        self._device.synchronize()
        each = (time.perf_counter() - start) / runs
        self._best = min(self._best, each)
        return each


def measure(
    device: KernelDevice, launches: Sequence[Launch], reset: Callable[[], object] = lambda: None
) -> float:
    """The best of a few timings. `reset` comes before each, and after the last."""
    watch, times = Stopwatch(device, launches), []
    for _ in range(3):
        reset()
        times.append(watch.seconds(watch.runs(_MEASURED_SECONDS)))
    reset()
    return min(times)


def beats(rival: Stopwatch, holder: Stopwatch) -> bool:
    """Whether the rival is faster in four of five rounds.

    On a busy machine, chance gives that to one rival in five, and takes it from others. So if the
    rival has the best time, but not all of the best, a second duel with longer batches decides.
    """
    ours, theirs = zip(*_duel(rival, holder, _BATCH_SECONDS), strict=True)
    if not _is_faster(min(ours), min(theirs)):
        return False
    if _is_faster(max(ours), min(theirs)):
        return True
    return sum(starmap(_is_faster, _duel(rival, holder, _REMATCH_SECONDS))) == _WINS


def _duel(rival: Stopwatch, holder: Stopwatch, seconds: float) -> list[tuple[float, float]]:
    """The rival's time and the holder's in each round, until the duel is decided.

    Only times that were taken side by side compare: a GPU that was idle can get five times as
    fast within a second of work. Both make as many runs, or the wait would weigh more on one.
    """
    rounds: list[tuple[float, float]] = []
    wins = 0
    while wins < _WINS and len(rounds) - wins < _LOSSES:
        order = (holder, rival) if len(rounds) % 2 else (rival, holder)
        runs = min(watch.runs(seconds) for watch in order)
        times = {watch: watch.seconds(runs) for watch in order}
        rounds.append((times[rival], times[holder]))
        wins += _is_faster(*rounds[-1])
    return rounds


def _is_faster(seconds: float, than: float) -> bool:
    return seconds < than * _MARGIN - _MARGIN_SECONDS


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
