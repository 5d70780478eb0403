"""The stopwatch on a simulated device and clock, so that nothing here depends on real time."""

import itertools

import numpy as np
import pytest

from polytape._compiler.tuning import timing

WAIT = 300e-6


class Device:
    """A launch is its seconds. Each wait for work takes the next slowness, and the next stall."""

    def __init__(self, stalls, slowness):
        self.now = self._queued = 0.0
        self._stalls = itertools.chain(stalls, itertools.repeat(0))
        self._slowness = itertools.chain(slowness, itertools.repeat(1))

    def prepare(self, launches):
        def replay():
            self._queued += sum(launches)

        return replay

    def synchronize(self):
        if self._queued:
            self.now += self._queued * next(self._slowness) + WAIT + next(self._stalls)
        self._queued = 0.0

    def perf_counter(self):
        return self.now


@pytest.fixture
def simulated(monkeypatch):
    def device(stalls=(), slowness=()):
        monkeypatch.setattr(timing, "time", made := Device(stalls, slowness))
        return made

    return device


def is_faster(device, challenger, incumbent):
    first = timing.Stopwatch(device, [incumbent])
    return timing.is_faster(timing.Stopwatch(device, [challenger]), first)


@pytest.mark.parametrize("seconds", [5e-6, 50e-6, 500e-6, 5e-3])
def test_a_measurement_is_mostly_the_launch_and_not_the_wait(simulated, seconds):
    assert seconds < timing.measure(simulated(), [seconds]) < 1.2 * seconds


@pytest.mark.parametrize("seconds", [10e-6, 50e-6, 5e-3])
def test_a_device_that_speeds_up_does_not_change_the_winner(simulated, seconds):
    for slow_waits in range(40):
        found = [
            is_faster(
                simulated(slowness=[5] * slow_waits), challenger * seconds, incumbent * seconds
            )
            for challenger, incumbent in ((0.8, 1), (1, 0.8), (1, 1))
        ]
        assert found == [True, False, False], slow_waits


def test_stalls_before_a_comparison_do_not_change_the_winner(simulated):
    for calm, stalled in itertools.product(range(4), range(1, 5)):
        stalls = [0] * calm + [3e-3] * stalled
        assert not is_faster(simulated(stalls), 120e-6, 50e-6), (calm, stalled)
        assert is_faster(simulated(stalls), 50e-6, 120e-6), (calm, stalled)


def test_on_a_busy_device_a_much_slower_challenger_seldom_wins(simulated):
    stalls = np.random.default_rng(0).exponential(2e-3, (500, 100))
    assert sum(is_faster(simulated(row), 120e-6, 50e-6) for row in stalls) <= 10
