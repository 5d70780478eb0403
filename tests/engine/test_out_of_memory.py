"""A device that is full gives a clear error, after all that could be released has been."""

import gc

import numpy as np
import pytest

import polytape as pt
from tests.support import batch, close, open_engine, trainer

MIB = 1 << 20


class Card:
    """So many bytes for all the devices that it wraps. It can also refuse from one request on."""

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
    with open_engine(backend, wrap=Card(8 * MIB)) as engine:
        block(5)
        assert engine.memory().cached_bytes == 5 * MIB
        assert block(6).numpy().all() and engine.memory().peak_bytes == 6 * MIB


def test_garbage_caches_and_other_engines_pools_are_released_too(backend):
    card = Card(8 * MIB)
    with open_engine(backend, wrap=card) as other, open_engine(backend, wrap=card) as engine:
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


def test_the_error_says_what_was_asked_and_held_and_the_engine_works_on(backend):
    with open_engine(backend, wrap=Card(8 * MIB)):
        kept = block(5)
        with pytest.raises(pt.OutOfMemoryError, match=f"{4 * MIB} bytes beside the {5 * MIB}"):
            block(4)
        assert kept.numpy().all()
        del kept
        assert block(4).numpy().all()


@pytest.mark.slow
def test_a_step_that_runs_out_at_any_allocation_changes_nothing(backend):
    x, y = batch(6, 4, 3)
    with pt.Engine("reference"):
        step = trainer(4, 5, 3)[2]
        expected = [step(x, y).item() for _ in range(3)]
    card, failures = Card(1 << 30), 0
    with open_engine(backend, wrap=card, pool_bytes=0):
        while True:
            card.refuses_from = None
            model, _, step = trainer(4, 5, 3)
            step, snapshot, losses = pt.jit(step), model.state_dict(), []
            card.refuses_from = card.requests + failures
            while len(losses) < 3:
                try:
                    losses.append(step(x, y).item())
                except pt.OutOfMemoryError:
                    card.refuses_from = None
            close(losses, expected)
            if card.refuses_from is not None:
                break
            failures += 1
    assert failures > 5 and snapshot
