"""Cases for an engine's guarantees on any device: state, transfers, memory and errors."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

import polytape as pt
from polytape.nn import functional as F
from polytape.plugin import KernelDevice, Window
from polytape_conformance._cases.helpers import floats, normal
from polytape_conformance._compare import compare, expect
from polytape_conformance._harness import SMALL_GPU, Cases, DeviceUnderTest, Mismatch

CASES = Cases("engine")


@CASES
def random_state_in_a_replay(dut: DeviceUnderTest) -> None:
    def draws(engine: pt.Engine) -> np.ndarray:
        with engine.activate():
            pt.manual_seed(7)
            draw = pt.jit(
                lambda: pt.concat(
                    [
                        F.dropout(pt.ones(50)),
                        pt.random.uniform(50, -0.3, 0.8),
                        pt.random.integers(50, -3, 1000),
                        pt.random.normal(50, 0.7, 0.3),
                    ]
                )
            )
            return np.array([draw().numpy() for _ in range(4)])

    found = draws(dut.engine())
    expect(len({row[:50].tobytes() for row in found}) == 4, "replays repeat their random numbers")
    expect(np.array_equal(found, draws(dut.engine())), "the same seed gave other numbers")
    expect(np.array_equal(found, draws(dut.engine("reference"))), "the reference's bits differ")


@CASES
def replay_keeps_earlier_results(dut: DeviceUnderTest) -> None:
    with dut.engine().activate():
        function = pt.jit(lambda x: x + 1)
        inputs = [pt.asarray([float(i)]) for i in range(12)]
        results = [function(x) for x in inputs]
        compare("results", np.array([y.numpy()[0] for y in results]), np.arange(1, 13))


@CASES
def one_buffer_read_and_written(dut: DeviceUnderTest) -> None:
    with dut.engine().activate():
        x, y, z = (pt.asarray(normal(40, 40) * scale) for scale in (1, 2, 4))

        def step() -> None:
            x.assign(x + x)
            old = y.detach()
            y.assign(z.T)
            z.assign(old + old.T)

        pt.jit(step)()
        compare("x += x", x.numpy(), normal(40, 40) * 2)
        compare("a swap", y.numpy(), normal(40, 40).T * 4)
        compare("a transpose", z.numpy(), (normal(40, 40) + normal(40, 40).T) * 2)


@CASES
def tuning_has_no_side_effects(dut: DeviceUnderTest) -> None:
    with dut.engine(**SMALL_GPU).activate():
        x, total = normal(6, 64), pt.zeros(6)
        pt.jit(lambda x: total.assign(total + x.sum(1) + 1), tune="full")(x)
        compare("one call", total.numpy(), x.sum(1, np.float64) + 1, terms=64)


@CASES
def transfers(dut: DeviceUnderTest) -> None:
    engine, rng = dut.engine(), np.random.default_rng(0)
    for size in (0, 1, 3, 17, 4099, (40 << 20) + 5):
        data = rng.integers(256, size=size, dtype=np.uint8)
        pinned = engine.pinned(size, pt.uint8)
        pinned[:] = data
        tensor = pt.asarray(pinned, device=engine)
        pinned[:] = 0
        expect(np.array_equal(tensor.numpy(), data), f"{size} bytes changed in a round trip")


@CASES
def pinned_arguments(dut: DeviceUnderTest) -> None:
    """A call sees a pinned array's contents at the time of the call, not later writes."""
    with dut.engine().activate() as engine:
        data, flip = np.random.default_rng(0).integers(200, size=(2, 300001)), pt.jit(pt.flip)
        for wait in (True, False):
            pinned, found = engine.pinned(data.shape, pt.uint8, wait=wait), []
            for step in range(3):
                pinned[:] = data + step
                found += [(flip(pinned[row]), data[row] + step) for row in (0, 1) * 3]
                if not wait:
                    engine.synchronize()
            pinned[:] = 0
            for tensor, given in found:
                expect(np.array_equal(tensor.numpy()[::-1], given), f"wrong bytes with {wait=}")


@CASES
def nothing_leaks(dut: DeviceUnderTest) -> None:
    with dut.engine().activate() as engine:
        x = pt.asarray(normal(16, 16))
        function = pt.jit(lambda x: F.softmax(x @ x))
        for repeat in range(20):
            function(x + 1)
            if repeat == 2:
                before = engine.memory()
        after = engine.memory()
    expect(after.allocations == before.allocations, "replays allocate")
    expect(after.live_bytes <= before.live_bytes, "live memory grows")


@CASES
def transfers_keep_to_their_windows(dut: DeviceUnderTest) -> None:
    def check(device: KernelDevice) -> KernelDevice:
        step = device.spec.alignment
        a, b = (Window(device.allocate(4 * step), 0, 4 * step) for _ in range(2))
        expected = np.random.default_rng(0).integers(256, size=(2, 4 * step), dtype=np.uint8)
        device.write(a, expected[0].copy())
        device.write(b, expected[1].copy())
        device.write(Window(a.buffer, step, 16), np.arange(16, dtype=np.uint8))
        device.copy([(Window(a.buffer, step, 32), Window(b.buffer, 2 * step, 32))])
        expected[0, step : step + 16] = np.arange(16)
        expected[1, 2 * step : 2 * step + 32] = expected[0, step : step + 32]
        compare("after a write", device.read(a, a.size), expected[0])
        compare("after a copy", device.read(b, b.size), expected[1])
        compare("a read", device.read(Window(b.buffer, step, 16), 5), expected[1, step : step + 5])
        device.free(a.buffer)
        device.free(b.buffer)
        return device

    pt.Engine(dut.device, wrap=check).close()


@CASES
def closing_frees_every_buffer(dut: DeviceUnderTest) -> None:
    class CountingDevice:
        live = 0

        def __init__(self, device: KernelDevice) -> None:
            self._device = device

        def __getattr__(self, name: str) -> Any:
            CountingDevice.live += {"allocate": 1, "free": -1}.get(name, 0)
            return getattr(self._device, name)

    wrap: Any = CountingDevice
    with pt.Engine(dut.device, strict=True, wrap=wrap) as engine:
        kept = pt.jit(lambda x: F.softmax(x @ x))(normal(16, 16))
        pt.sort(kept)
        del kept
        engine.clear_caches()
    expect(CountingDevice.live == 0, f"{CountingDevice.live} buffers were never freed")


def _expect_error(call: Callable[[], object], error: type[Exception], text: str) -> None:
    try:
        call()
    except error as found:
        return expect(text in str(found), f"the message {str(found)!r} lacks {text!r}")
    raise Mismatch(f"expected a {error.__name__} that mentions {text!r}, but none was raised")


@CASES
def errors_leave_it_working(dut: DeviceUnderTest) -> None:
    with dut.engine(buffer_bytes=1 << 20).activate() as engine:
        x, other = pt.asarray(floats(1, 2)), pt.ones(2, device=dut.engine())
        program = engine.compile(pt.jit(lambda y: x.assign(x + y)).tape(x.numpy()))
        _expect_error(lambda: pt.asarray(np.zeros(1 << 20)), pt.OutOfMemoryError, "bytes")
        _expect_error(lambda: x + pt.ones(3), pt.ShapeError, "broadcast")
        _expect_error(lambda: x[2], pt.IndexingError, "out of range")
        _expect_error(lambda: x + other, pt.DeviceError, "another engine")
        _expect_error(lambda: program(floats(1, 2, 3)), pt.ShapeError, "recorded as")
        _expect_error(lambda: pt.jit(float)(x[0]), pt.RecordingError, "has no value")
        compare("afterwards", program(x).numpy(), [2, 4])


@CASES
def a_closed_engine_says_so(dut: DeviceUnderTest) -> None:
    with pt.Engine(dut.device) as engine:
        x = pt.ones(2) + 1
    engine.close()
    _expect_error(x.numpy, pt.DeviceError, "closed")
