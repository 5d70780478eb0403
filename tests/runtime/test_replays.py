"""The fast paths of repeated calls, and each change that must invalidate them."""

import numpy as np
import pytest

import polytape as pt
from tests.support import close, normal, open_engine

WARM = 4  # After this many calls, a replay skips its per-tensor checks.


class LoggingDevice:
    """A device that logs its calls, and defers each upload for as long as it can."""

    def __init__(self, device):
        self.device, self.log, self.queued = device, [], []

    def __getattr__(self, name):
        return getattr(self.device, name)

    def write(self, window, data):
        self.log.append("write")
        self.device.write(window, data)

    def upload(self, window, data):
        self.log.append("upload")
        self.queued.append((window, data))
        return lambda: self.log.append("wait")

    def prepare(self, launches):
        self.log.append("prepare")
        replay = self.device.prepare(launches)

        def logged():
            while self.queued:
                self.device.write(*self.queued.pop())
            self.log.append("replay")
            replay()

        return logged


@pytest.fixture
def device():
    with open_engine("webgpu", wrap=LoggingDevice) as engine:
        yield engine.context.memory


def warmed(function, *arguments):
    step = pt.jit(function)
    for _ in range(WARM):
        step(*arguments)
    return step


def test_a_copy_taken_between_replays_keeps_its_value(engine):
    total = pt.zeros(3)
    step = warmed(lambda: total.assign(total + 1))
    copy = total.detach()
    step(), step(), step()
    other = pt.zeros(3).assign(total)
    step()
    assert [x.tolist()[0] for x in (copy, other, total)] == [WARM, WARM + 3, WARM + 4]


def test_state_given_as_an_argument_between_replays_is_read_as_it_was(engine):
    total = pt.zeros(3)
    program = pt.jit(lambda x: (total.assign(total + 1), x * 2)[1]).program(pt.ones(3))
    for _ in range(WARM):
        program(pt.ones(3))
    close(program(total), [2 * WARM] * 3)
    close(total, [WARM + 1] * 3)


def test_a_replay_follows_state_whose_storage_is_replaced(engine):
    weight = pt.ones(3)
    step = warmed(lambda x: x * pt.sqrt(weight), 1.0)
    for root in (2, 3):
        weight.assign(pt.full(3, float(root * root)))
        for _ in range(WARM):
            close(step(1.0), [root] * 3)


def test_hoisted_work_sees_each_write_of_another_replay(engine):
    weight = pt.ones((3, 4))
    write = warmed(lambda: weight.assign(weight + 1))
    read = warmed(lambda x: x * pt.sum(weight, axis=0), 1.0)
    for writes in (1, WARM, 0, 1, WARM):
        for _ in range(writes):
            write()
        for _ in range(WARM):
            close(read(1.0), weight.numpy().sum(axis=0))


def test_a_replay_notices_a_gradient_or_a_history_from_outside(reference):
    weight, total = pt.ones(()), pt.zeros(())
    scaled = warmed(lambda x: x * weight, 2.0)
    weight.requires_grad = True
    scaled(2.0).backward()
    assert weight.grad.item() == 2

    def take():
        total.assign(0 if weight.grad is None else weight.grad)
        weight.grad = None

    take = warmed(take)
    weight.grad = pt.full((), 5.0)
    take()
    assert (total.item(), weight.grad) == (5, None)


def test_a_repeated_scalar_is_not_uploaded_again(device):
    x = pt.ones(3)
    for _ in range(WARM):
        x * 2.0, x * 3
    device.log.clear()
    close(x * 2.0, [2] * 3)
    close(x * 3, [3] * 3)
    assert "write" not in device.log
    assert x.device.memory().live_buffers == 1


def test_scalars_that_compare_equal_in_python_are_cached_separately(reference):
    x, n = pt.ones(()), pt.ones((), dtype=pt.int32)
    for _ in range(WARM):
        assert [np.signbit((x * zero).item()) for zero in (0.0, -0.0, 0)] == [False, True, False]
        assert [(n * one).dtype for one in (1, 1.0, True)] == [pt.int32, pt.float32, pt.int32]


def test_a_large_upload_is_awaited_after_the_launches_and_keeps_its_block(device):
    step, held = pt.jit(lambda x: x[:2] * 2), []
    for seed in range(12):
        device.log.clear()
        close(step(array := normal(300_000, seed=seed)), array[:2] * 2)
        last = list(device.log)
        held.append(pt.asarray(array))  # This would reuse the block if it were back in the pool.
    assert last == ["upload", "replay", "wait"]


def test_a_change_on_one_engine_leaves_the_version_counter_of_another_alone(reference):
    def warm_counter(engine):
        total = pt.zeros(2, device=engine)
        step = pt.jit(lambda: total.assign(total + 1))
        for _ in range(WARM):
            step()
        return total, step

    total, step = warm_counter(reference)
    with pt.Engine("reference") as other:
        other_total, other_step = warm_counter(other)
        before = reference.context.version.value, other.context.version.value
        alias = other_total.detach()
        assert reference.context.version.value == before[0]
        assert other.context.version.value != before[1]
        step(), other_step()
        assert (total[0].item(), other_total[0].item(), alias[0].item()) == (
            WARM + 1,
            WARM + 1,
            WARM,
        )
