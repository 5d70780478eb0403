"""A full device raises a clear error, after everything that can be released has been."""

import gc

import numpy as np
import pytest

import polytape as pt
from tests.support import batch, close, open_engine, trainer

MIB = 1 << 20


class MemoryBudget:
    """Limits the total bytes of the devices that it wraps, or fails from the nth request on."""

    def __init__(self, size):
        self.size, self.held, self.requests, self.refuses_from = size, {}, 0, None

    def __call__(self, device):
        allocate, free = device.allocate, device.free

        def bounded(size):
            self.requests += 1
            refused = self.refuses_from is not None and self.requests > self.refuses_from
            if refused or size + sum(size for size, _ in self.held.values()) > self.size:
                raise pt.OutOfMemoryError("the card is full")
            buffer = allocate(size)
            self.held[id(buffer)] = size, buffer
            return buffer

        def counted(buffer):
            del self.held[id(buffer)]
            free(buffer)

        device.allocate, device.free = bounded, counted
        return device


def block(mib, device=None):
    return pt.asarray(np.ones(mib * MIB, np.uint8), device=device)


def test_the_pool_is_released_and_the_allocation_tried_again(backend):
    with open_engine(backend, wrap=MemoryBudget(8 * MIB)) as engine:
        block(5)
        assert engine.memory().cached_bytes == 5 * MIB
        assert block(6).numpy().all() and engine.memory().peak_bytes == 6 * MIB


def test_garbage_caches_and_other_engines_pools_are_released_too(backend):
    budget = MemoryBudget(8 * MIB)
    with open_engine(backend, wrap=budget) as other, open_engine(backend, wrap=budget) as engine:
        block(2, other)
        engine.cached("key", lambda: block(2))
        gc.disable()
        try:
            cycle = [block(2)]
            cycle.append(cycle)
            del cycle
            assert block(7).numpy().all()
        finally:
            gc.enable()


def test_the_error_gives_the_sizes_and_the_engine_keeps_working(backend):
    with open_engine(backend, wrap=MemoryBudget(8 * MIB)):
        kept = block(5)
        with pytest.raises(pt.OutOfMemoryError, match=f"{4 * MIB} bytes beside the {5 * MIB}"):
            block(4)
        assert kept.numpy().all()
        del kept
        assert block(4).numpy().all()


@pytest.mark.slow
def test_a_step_that_fails_at_any_allocation_changes_nothing(backend):
    x, y = batch(6, 4, 3)
    with pt.Engine("reference"):
        step = trainer(4, 5, 3)[2]
        expected = [step(x, y).item() for _ in range(3)]
    budget, failures = MemoryBudget(1 << 30), 0
    with open_engine(backend, wrap=budget, pool_bytes=0):
        while True:
            budget.refuses_from = None
            model, _, step = trainer(4, 5, 3)
            step, snapshot, losses = pt.jit(step), model.state_dict(), []
            budget.refuses_from = budget.requests + failures
            while len(losses) < 3:
                try:
                    losses.append(step(x, y).item())
                except pt.OutOfMemoryError:
                    budget.refuses_from = None
            close(losses, expected)
            if budget.refuses_from is not None:
                break
            failures += 1
    assert failures > 5 and snapshot
