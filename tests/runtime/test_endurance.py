"""A long run does not leak memory."""

import json

import pytest

from tests.support import ROOT, python

RUN = """
import gc, json, sys
import psutil
import polytape as pt
from tests.support import batch, trainer

with pt.Engine(sys.argv[1], strict=True) as engine:
    step = pt.jit(trainer(4, 3, optimizer=pt.optim.SGD, lr=0.01)[2])
    batches = [batch(4, 4, 3, seed) for seed in range(3)]
    total, found = pt.zeros(()), []
    for count in (10_000, 100_000):
        for i in range(count):
            loss = step(*batches[i % 3])
            if i % 10 == 0:
                total = total + loss * (1 + i)
                loss.item()
        engine.synchronize()
        gc.collect()
        memory = engine.memory()
        found.append({
            "device": [memory.live_bytes + memory.cached_bytes, memory.peak_bytes],
            "blocks": sys.getallocatedblocks(),
            "resident": psutil.Process().memory_info().rss,
        })
print(json.dumps(found))
"""


@pytest.mark.slow
def test_100_000_steps_leave_host_and_device_memory_flat(engine):
    done = python("-c", RUN, engine.device.id, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    before, after = json.loads(done.stdout)
    assert after["device"] == before["device"]
    assert after["blocks"] - before["blocks"] < 1000
    # Leaking the smallest block of C's allocator once per step would add 3 MB.
    assert after["resident"] - before["resident"] < 2 << 20
