"""The WebGPU backend limits how far the host runs ahead of the GPU."""

import numpy as np
import pytest

import polytape as pt
from polytape_webgpu import Texture, _native
from polytape_webgpu._queue import Queue
from tests.support import open_engine

MIB = 1 << 20


@pytest.mark.parametrize(
    ("work", "max_steps_ahead"),
    [("replay", 256), ("buffer", 64), ("texture", 64), ("texture of a tensor", 64)],
)
def test_a_loop_that_reads_nothing_is_throttled(monkeypatch, work, max_steps_ahead):
    submit, wait = _native.submit, Queue.wait
    done = step = 0
    step_of = {}

    def recording_submit(device, encoder):
        step_of[submission := submit(device, encoder)] = step
        return submission

    def recording_wait(queue, submission=None, **options):
        nonlocal done
        wait(queue, submission, **options)
        done = step if submission is None else step_of[submission]

    monkeypatch.setattr(_native, "submit", recording_submit)
    monkeypatch.setattr(Queue, "wait", recording_wait)
    with open_engine("webgpu") as engine:
        engine.context.memory._queue._submit_blocks = False  # As on a GPU.
        total, buffer, texture = pt.zeros(4), pt.Buffer(MIB, "uint8"), Texture(64, 64, "r32float")
        picture = pt.ones((64, 64))
        run, last = {
            "replay": (pt.jit(lambda: total.assign(total + 1)), lambda: total.numpy() == 600),
            "buffer": (
                lambda: buffer.write(np.full(MIB, step % 256, np.uint8)),
                lambda: buffer.read() == 600 % 256,
            ),
            "texture": (
                lambda: texture.write(np.full((64, 64), step, np.float32)),
                lambda: texture.read() == 600,
            ),
            "texture of a tensor": (lambda: texture.write(picture), lambda: texture.read() == 1),
        }[work]
        for step in range(1, 601):
            run()
            assert step - done <= max_steps_ahead
        assert last().all()
