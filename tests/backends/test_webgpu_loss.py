"""A WebGPU device that hangs, drops work or is lost gives an error, and never a wrong value."""

import random
import signal
from types import SimpleNamespace

import numpy as np
import pytest

import polytape as pt
from polytape_webgpu import Shader, Texture, _completion, _native, _queue
from tests.support import open_engine, python

LOST = "device is lost, so open a new engine"


@pytest.fixture
def stalled(monkeypatch):
    """Open an engine whose submissions finish only when the test says so. Sleeps take no time."""
    monkeypatch.setenv(_queue.TIMEOUT_VARIABLE, "5")
    with open_engine("webgpu") as engine:
        x = pt.ones(4)
        (x + x).numpy()
        state = SimpleNamespace(engine=engine, x=x, sleeps=[], on_sleep=lambda: None)
        state.unfinished = engine.context.memory._queue._unfinished

        def sleep(seconds):
            _native.poll(engine.context.memory._device)
            state.sleeps.append(seconds)
            state.on_sleep()

        def now():
            state.spins += 1
            return sum(state.sleeps) + state.spins * 1e-5

        state.spins = 0
        with monkeypatch.context() as patch:
            patch.setattr(engine.context.memory._queue, "_submit_blocks", False)
            patch.setattr(_queue, "time", SimpleNamespace(sleep=sleep, perf_counter=now))
            patch.setattr(_native, "on_work_done", lambda device, callback: None)
            yield state
        # The work is real, and must have ended before its buffers are freed.
        _native.lib.wgpuDevicePoll(engine.context.memory._device._internal, True, _native.NULL)
        state.unfinished.clear()


@pytest.mark.parametrize("wait", ["read", "synchronize", "throttle", "fence"])
def test_a_wait_without_progress_ends_and_loses_the_device(stalled, wait):
    engine, x = stalled.engine, stalled.x
    x + x
    call = {
        "read": x.numpy,
        "synchronize": engine.synchronize,
        "throttle": lambda: [x + x for _ in range(1000)],
        "fence": engine.context.memory.fence(),
    }[wait]
    with pytest.raises(pt.DeviceError, match=r"finished on it for 5 s.*POLYTAPE_WEBGPU_TIMEOUT"):
        call()
    sleeps = len(stalled.sleeps)
    assert 5 < sum(stalled.sleeps) < 5.1 and sleeps < 1000
    for later in (x.numpy, engine.synchronize, lambda: x + x, lambda: x * x, lambda: pt.ones(99)):
        with pytest.raises(pt.DeviceError, match=LOST):
            later()
    engine.close()
    assert len(stalled.sleeps) == sleeps
    assert engine.context.memory._device not in engine.context.memory._idle


def test_nothing_is_submitted_behind_stalled_work_where_that_would_block(stalled):
    stalled.engine.context.memory._queue._submit_blocks = True
    with pytest.raises(pt.DeviceError, match="no work has finished"):
        (stalled.x + stalled.x).numpy()
    assert len(stalled.unfinished) == 1


def test_a_long_queue_that_makes_progress_has_no_deadline(stalled):
    for _ in range(4):
        stalled.x + stalled.x
        stalled.engine.context.memory.flush()
    finished = []

    def finish_one_every_four_seconds():
        if sum(stalled.sleeps) > 4 * (len(finished) + 1):
            finished.append(stalled.unfinished.popleft())

    stalled.on_sleep = finish_one_every_four_seconds
    stalled.engine.synchronize()
    assert sum(stalled.sleeps) > 16


def test_ctrl_c_ends_a_wait_and_leaves_the_engine_usable(stalled):
    stalled.on_sleep = lambda: signal.raise_signal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        stalled.x.numpy()
    assert len(stalled.sleeps) == 1

    def finish():
        _native.lib.wgpuDevicePoll(device._internal, True, _native.NULL)
        stalled.unfinished.clear()

    device, stalled.on_sleep = stalled.engine.context.memory._device, finish
    assert (stalled.x + stalled.x).tolist() == [2] * 4


@pytest.mark.parametrize("text", ["soon", "0", "-1", "nan"])
def test_the_timeout_must_be_a_positive_number(engines, monkeypatch, text):
    engines("webgpu")
    monkeypatch.setenv(_queue.TIMEOUT_VARIABLE, text)
    with pytest.raises(pt.DeviceError, match="POLYTAPE_WEBGPU_TIMEOUT must be seconds above 0"):
        pt.Engine("webgpu")


@pytest.mark.parametrize(("api", "needed"), [("Metal", True), ("D3D12", True), ("Vulkan", False)])
def test_work_is_counted_where_a_driver_can_drop_it_silently(api, needed):
    assert _completion.is_needed(SimpleNamespace(info={"backend_type": api})) is needed


@pytest.fixture
def counted(monkeypatch):
    monkeypatch.setattr(_completion, "is_needed", lambda adapter: True)
    with open_engine("webgpu") as engine:
        yield engine


def drop_next_submission(monkeypatch):
    """Make the driver run an empty submission in its place, and report success."""
    submit = _native.submit

    def dropping(device, encoder):
        monkeypatch.setattr(_native, "submit", submit)
        return submit(device, _native.encoder(device))

    monkeypatch.setattr(_native, "submit", dropping)


DOUBLE = """
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) { x[i] *= 2; }
"""


def test_counting_raises_no_false_alarm(counted):
    data = np.arange(100_003, dtype=np.float32)
    total, pinned = pt.zeros(4), counted.pinned(data.shape)
    step, shader = pt.jit(lambda: total.assign(total + 1)), Shader(DOUBLE).bind(x=total)
    for _ in range(300):
        step()
    shader.dispatch()
    counted.synchronize()
    pinned[:] = data
    assert total.tolist() == [600] * 4 and np.array_equal(pt.asarray(pinned).numpy(), data)
    assert Texture.from_array(pt.ones((2, 2))).read().all()


SCALE = """
@group(0) @binding(0) var<storage, read_write> x: array<f32>;
@group(0) @binding(1) var<uniform> by: f32;
@compute @workgroup_size(4) fn main(@builtin(local_invocation_index) i: u32) { x[i] *= by; }
"""


@pytest.fixture
def steps(counted):
    """One call for each way of giving the device work. All of their kernels are compiled."""
    x, picture, texture = pt.ones(4), pt.ones((2, 64)), Texture(64, 2, "r32float")
    buffer, other, shader = pt.Buffer(4, "float32"), pt.Buffer(4, "float32"), Shader(SCALE)
    factors = iter(range(1000))
    calls = {
        "replay": lambda: x + x,
        "copy": lambda: buffer.copy_from(other),
        "copy to a texture": lambda: texture.write(picture),
        "copy from a texture": texture.tensor,
        "write": lambda: buffer.write(np.ones(4, np.float32)),
        "write to a texture": lambda: texture.write(np.ones((2, 64), np.float32)),
        "write of a uniform": lambda: shader.bind(x=x, by=float(next(factors))).dispatch(),
        "flush": counted.context.memory.flush,
        "read": buffer.read,
    }
    for call in calls.values():
        call()
    counted.synchronize()
    return calls


def test_no_order_of_work_raises_a_false_alarm(counted, steps):
    for name in random.Random(0).choices(list(steps), k=600):
        steps[name]()
    counted.synchronize()
    assert (pt.ones(2) + 1).tolist() == [2, 2]


@pytest.mark.parametrize("then", ["replay", "the same", "write of a uniform"])
@pytest.mark.parametrize(
    "work",
    [
        "copy",
        "copy to a texture",
        "copy from a texture",
        "write",
        "write to a texture",
        "write of a uniform",
    ],
)
def test_killed_copies_and_writes_are_detected_although_every_pass_runs(
    counted, steps, monkeypatch, work, then
):
    with monkeypatch.context() as patch:
        patch.setattr(_native, "encode_copies" if "copy" in work else "write", lambda *_: None)
        steps[work]()
        counted.context.memory._batcher.send()
    for _ in range(3):
        steps[work if then == "the same" else then]()
    with pytest.raises(pt.DeviceError, match="dropped"):
        steps["read"]()


def test_killed_copies_between_two_passes_of_a_submission_are_detected(counted, steps, monkeypatch):
    monkeypatch.setattr(counted.context.memory._batcher, "_pace", lambda: None)
    with monkeypatch.context() as patch:
        patch.setattr(_native, "encode_copies", lambda *_: None)
        for name in ("replay", "copy", "replay"):
            steps[name]()
    with pytest.raises(pt.DeviceError, match="dropped"):
        steps["read"]()


def test_the_clearing_of_a_new_texture_is_counted(counted, monkeypatch):
    assert not Texture(8, 8, "rgba8unorm").read().any()
    with monkeypatch.context() as patch:
        patch.setattr(_native, "encode_copies", lambda *_: None)
        texture = Texture(16, 8, "r32float")
    with pytest.raises(pt.DeviceError, match="dropped"):
        texture.read()


def test_writes_are_never_sent_uncounted_by_a_shaders_validation(counted, steps, monkeypatch):
    counter, validate, seen = counted.context.memory._reader._counter, _native.validate, []

    def recording(device, dispatch):
        seen.append(counter.has_writes)
        validate(device, dispatch)

    monkeypatch.setattr(_native, "validate", recording)
    steps["write"]()
    steps["write of a uniform"]()
    assert seen == [False]


@pytest.mark.parametrize("work", ["replay", "copy", "shader", "texture"])
@pytest.mark.parametrize("then", ["read", "synchronize"])
def test_a_dropped_submission_is_detected_after_others_complete(counted, monkeypatch, work, then):
    x, picture, texture = pt.ones(4), pt.ones((2, 64)), Texture(64, 2, "r32float")
    buffer, other = pt.Buffer(4, "float32"), pt.Buffer(4, "float32")
    shader = Shader(DOUBLE).bind(x=x)
    run = {
        "replay": lambda: x + x,
        "copy": lambda: buffer.copy_from(other),
        "shader": shader.dispatch,
        "texture": lambda: texture.write(picture),
    }[work]
    run()
    counted.synchronize()
    drop_next_submission(monkeypatch)
    for _ in range(3):
        run()
        counted.context.memory.flush()
    for _ in range(2):
        with pytest.raises(pt.DeviceError, match=f"{LOST}: the driver dropped some of its work"):
            x.numpy() if then == "read" else counted.synchronize()


def test_a_dropped_read_does_not_return_the_previous_one(counted, monkeypatch):
    first, second = pt.Buffer.from_array([1, 2]), pt.Buffer.from_array([3, 4])
    out = np.zeros_like(first.read())
    drop_next_submission(monkeypatch)
    with pytest.raises(pt.DeviceError, match="dropped"):
        second.read(out=out)
    assert not out.any()


def test_a_pass_that_is_killed_is_detected_although_its_submission_goes_on(counted, monkeypatch):
    x, counter = pt.ones(4), counted.context.memory._reader._counter
    (x + x).numpy()
    with monkeypatch.context() as patch:
        patch.setattr(counter, "_increment", [])
        y = x + x
        counted.context.memory.flush()
    with pytest.raises(pt.DeviceError, match="dropped"):
        y.numpy()


PINNED = """
import contextlib, gc, logging, sys
import numpy as np, polytape as pt, wgpu

logging.getLogger("wgpu").disabled = True
engine = pt.use("webgpu")
arrays = [engine.pinned(size, pt.uint8, wait=False) for size in (64, 80 << 20)]
with engine.context.scratch.borrow([70 << 20]) as (scratch, _):
    arrays += scratch
for array in arrays:
    array[:] = 7
x, fence = pt.asarray(arrays[1]), engine.context.memory.fence()
engine.context.memory._device.destroy()

def open_another():
    with pt.Engine("webgpu") as other:
        assert pt.asarray(arrays[0], device=other).numpy()[0] == 7

calls = [open_another, wgpu.gpu.request_adapter_sync, fence, engine.synchronize, x.numpy]
for call in [*calls[int(sys.argv[1]) :], engine.close, open_another]:
    with contextlib.suppress(pt.DeviceError):
        call()
    assert all(array.min() == array.max() == 7 for array in arrays)
del engine, x, fence, calls, call
gc.collect()
for array in arrays:
    array += 1
print([int(array[-1]) for array in arrays])
"""


@pytest.mark.slow
@pytest.mark.parametrize("first_call", [0, 3], ids=["another device first", "synchronize first"])
def test_pinned_arrays_keep_their_contents_after_a_loss(engines, tmp_path, first_call):
    engines("webgpu")
    done = python("-c", PINNED, first_call, env={"XDG_RUNTIME_DIR": str(tmp_path)})
    assert (done.stdout, done.stderr, done.returncode) == ("[8, 8, 8]\n", "", 0)
