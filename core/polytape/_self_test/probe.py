"""One kernel that meets every known trap of a driver, and the check of what it wrote."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from polytape._base.dtypes import float32
from polytape._device import Cache, KernelDevice, Launch, Window
from polytape._device_spec import DeviceSpec
from polytape._kernel import control as k
from polytape._kernel import functions, ir
from polytape._kernel.builder import Builder
from polytape._kernel.memory import Memory, local
from polytape._kernel.scalar import Scalar, constant, isnan, scalar

# Each has one right value, whether or not a multiplication and an addition are fused.
_ARITHMETIC: dict[str, tuple[Callable[..., Scalar], tuple[float, float], float]] = {
    "a + (1 - b) * -1e9": (lambda a, b: a + (1 - b) * -1e9, (3, 1), 3),
    "a * b + (1 - b) * -1e9": (lambda a, b: a * b + (1 - b) * -1e9, (3, 1), 3),
    "(a + b) - b": (lambda a, b: (a + b) - b, (1, 1e9), 0),
    "(a - 1e9) + 1e9": (lambda a, b: (a - 1e9) + 1e9, (1, 0), 0),
    "isinf(a * 1e30 * 1e-30)": (lambda a, b: functions.isinf(a * 1e30 * 1e-30), (1e20, 0), 1),
    "isnan(a - b)": (lambda a, b: isnan(a - b), (math.inf, math.inf), 1),
    "isnan(a * 0)": (lambda a, b: isnan(a * 0), (math.inf, 0), 1),
}
_ITERATIONS = 70_000  # A driver that ends long loops does so after 65,535 iterations.
_INPUT = 4096  # The elements of the input: the operands, and then small whole numbers.
_NUMBERS = 2 * len(_ARITHMETIC)
_UNWRITTEN = -1.0


class Findings(NamedTuple):
    """What went wrong in one run of the probe.

    Attributes:
        skipped: The launch did not run to its end in every thread. The rest means nothing then.
        wrong_barrier: The threads did not receive each other's values through workgroup memory.
        wrong_shuffle: A subgroup shuffle did not deliver the right thread's value.
        wrong_arithmetic: The expressions that had a wrong value.
        iterations: After how many iterations a loop was ended early, or None.
    """

    skipped: bool
    wrong_barrier: bool
    wrong_shuffle: bool
    wrong_arithmetic: tuple[str, ...]
    iterations: int | None


def probe(device: KernelDevice, spec: DeviceSpec, threads: int, cache: Cache) -> Findings:
    """Run one workgroup of `threads`. Raise CompileError if the device refuses the kernel."""
    data = np.arange(_INPUT, dtype=np.float32) % 251
    data[:_NUMBERS] = [x for _, operands, _ in _ARITHMETIC.values() for x in operands]
    output = _run(device, _body(spec, threads), data, cache)

    sums, shuffled, rest = np.split(output, [threads, 2 * threads])
    thread, count = np.arange(threads), int(np.nan_to_num(rest[len(_ARITHMETIC)]))
    rows = data[_NUMBERS + thread[:, None] + np.arange(_registers(spec))]
    results = zip(_ARITHMETIC.items(), rest, strict=False)
    return Findings(
        skipped=bool((sums == _UNWRITTEN).any()),
        wrong_barrier=not np.array_equal(sums, rows.sum(axis=1) * thread[::-1]),
        wrong_shuffle=not np.array_equal(shuffled, thread ^ (min(spec.subgroup, threads) - 1)),
        wrong_arithmetic=tuple(name for (name, (*_, right)), found in results if found != right),
        iterations=count if count != _loop_count(spec) else None,
    )


def _registers(spec: DeviceSpec) -> int:
    """Return how many values to keep live. A GPU allows fewer threads the more each one keeps."""
    return 2 if spec.cpu else 96


def _loop_count(spec: DeviceSpec) -> int:
    return min(_ITERATIONS, spec.iterations - 1)


def _body(spec: DeviceSpec, threads: int) -> ir.KernelBody:
    body, rest = ir.KernelBody(threads, 1), 2 * threads
    data, output = Memory(0, float32, _INPUT), Memory(1, float32, rest + len(_ARITHMETIC) + 1)
    with Builder(body, fast_math=spec.fast_math).active():
        thread, shared = k.thread(), local(float32, threads)
        number = scalar(thread).astype(float32)
        mask = min(spec.subgroup, threads) - 1
        output.store(thread + threads, k.shuffle_xor(number, mask) if mask else number)

        held = [data.load(thread + _NUMBERS + i) for i in range(_registers(spec))]
        shared.store(thread, number)
        k.barrier()
        factor = shared.load(thread * -1 + threads - 1)
        output.store(thread, functools.reduce(operator.add, (x * factor for x in held)))

        with k.when(scalar(thread) == 0):
            for i, (function, _, _) in enumerate(_ARITHMETIC.values()):
                value = function(data.load(2 * i), data.load(2 * i + 1))
                output.store(rest + i, value.astype(float32))
            count, one = k.Variable(constant(0, float32)), data.load(1)
            with k.loop(_loop_count(spec)):
                count.set(count.get() + one)
            output.store(rest + len(_ARITHMETIC), count.get())
    return body


def _run(device: KernelDevice, body: ir.KernelBody, data: np.ndarray, cache: Cache) -> np.ndarray:
    """Launch the body on the input and on an output of the same size, and return the output."""
    one, none = frozenset({1}), frozenset[int]()
    slots = ir.Slot(float32, one, none), ir.Slot(float32, none, one)
    section = ir.Section(body, {0: ir.Binding(0), 1: ir.Binding(1)}, 0)
    kernel = ir.Kernel("self_test", body.threads, slots, 0, body.locals, (section,))
    (handle,) = device.compile([device.dialect(kernel).source()], cache)

    buffers: list[Any] = []
    try:
        for contents in (data, np.full_like(data, _UNWRITTEN)):
            buffers.append(device.allocate(data.nbytes))
            device.write(Window(buffers[-1], 0, data.nbytes), contents.view(np.uint8))
        windows = tuple(Window(buffer, 0, data.nbytes) for buffer in buffers)
        replay = device.prepare([Launch(handle, windows, (), (1, 1))])
        replay()
        return device.read(windows[1], data.nbytes).view(np.float32)
    finally:
        for buffer in buffers:
            device.free(buffer)
