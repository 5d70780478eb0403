"""Keeps each submission short enough for a device's watchdog.

a (0.3 of the limit); b (0.4); c (1.8, over 1000 workgroups)
a; b; flush; c on workgroups 0-499; flush; c on workgroups 500-999
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from polytape._compiler.launch.plan import Split
from polytape._device import KernelDevice, Launch, Replay, optional


class EstimatedLaunch(Launch):
    """A launch with the `share` and the `split` of its `Dispatch`. It can also run as it is."""

    share: float = 0.0
    split: Split | None = None


def estimated(launch: Launch, share: float, split: Split | None = None) -> Launch:
    """Attach the estimate that a `Pacer` goes by. Without a watchdog, the share is zero."""
    if not share:
        return launch
    result = EstimatedLaunch(*launch)
    result.share, result.split = share, split
    return result


class Pacer:
    """Prepares replays that flush the device before the work since the last flush gets too long.

    It counts across its replays, since a backend or a driver may put several into one submission.
    """

    def __init__(self, device: KernelDevice) -> None:
        self._device = device
        self._queued = 1.0  # The share of a submission that is taken. At first it is unknown.

    def prepare(self, launches: Sequence[Launch]) -> Replay:
        """Like `KernelDevice.prepare`."""
        if not any(isinstance(launch, EstimatedLaunch) for launch in launches):
            return self._device.prepare(launches)
        parts = [(self._device.prepare(part), share) for part, share in _submissions(launches)]
        flush = optional(self._device, "flush")

        def replay() -> None:
            for run, share in parts:
                if self._queued + share > 1:
                    flush()
                    self._queued = 0.0
                self._queued += share
                run()

        return replay


def _submissions(launches: Sequence[Launch]) -> Iterator[tuple[list[Launch], float]]:
    """Yield runs of launches that each fit a submission, and the share of it that they take."""
    part: list[Launch] = []
    total = 0.0
    for whole in launches:
        for launch, share in _ranges(whole):
            if part and total + share > 1:
                yield part, total
                part, total = [], 0.0
            part.append(launch)
            total += share
    yield part, total


def _ranges(launch: Launch) -> Iterator[tuple[Launch, float]]:
    """Yield a launch for each range of workgroups, with its share of a submission."""
    if not isinstance(launch, EstimatedLaunch):
        yield launch, 0.0
    elif launch.split is None:
        yield launch, launch.share
    else:
        workgroups, step = launch.split
        for first in range(0, workgroups, step):
            count, scalars = min(step, workgroups - first), (*launch.scalars[:-1], first)
            share = launch.share * count / workgroups
            yield Launch(launch.kernel, launch.windows, scalars, (count, 1)), share
