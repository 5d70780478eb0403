"""Cases that need processes of their own: a shared disk cache, forks and peak memory."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

from polytape_conformance._compare import expect
from polytape_conformance._harness import Cases, DeviceUnderTest

CASES = Cases("edge")

_SAME_OP_NAME = """
import sys
import polytape as pt

@pt.op.elementwise(reference=lambda x: x * {factor})
def scaled(x):
    return x * {factor}

with pt.Engine(sys.argv[1], strict=True):
    print(pt.jit(scaled)(1.0).item())
"""

_FORKS = """
import os, sys
import polytape as pt

def in_child():
    sys.stdout.flush()
    if os.fork() == 0:
        try:
            print((pt.ones(1, device=engine or pt.Engine(sys.argv[1])) + 1).item())
        except pt.DeviceError as error:
            print("spawn" if "spawn" in str(error) else error)
        sys.stdout.flush()
        os._exit(0)
    os.wait()

engine = None
in_child()
engine = pt.Engine(sys.argv[1])
print((pt.ones(1, device=engine) + 1).item())
in_child()
"""


_PEAK_MEMORY = """
import resource, sys
import numpy as np
import polytape as pt

data = np.ones(8 << 20, np.float32)
with pt.Engine(sys.argv[1], pool_bytes=0) as engine:
    for _ in range(20):
        pt.asarray(data)
        engine.synchronize()
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        print(peak >> (20 if sys.platform == "darwin" else 10))
"""


def _run_script(code: str, dut: DeviceUnderTest, **environment: str) -> list[str]:
    command = [sys.executable, "-c", code, dut.device]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | environment, timeout=120
    )
    expect(done.returncode == 0, f"the process ended with {done.returncode}: {done.stderr[-500:]}")
    return done.stdout.split()


@CASES
def stale_cache(dut: DeviceUnderTest) -> None:
    with tempfile.TemporaryDirectory() as shared:
        for factor in (2.0, 3.0):
            found = _run_script(_SAME_OP_NAME.format(factor=factor), dut, POLYTAPE_CACHE_DIR=shared)
            expect(found == [str(factor)], f"a kernel that multiplies 1 by {factor} gave {found}")


def fork(dut: DeviceUnderTest) -> None:
    """A forked child works if no device was open. Otherwise it works, or is told to use spawn."""
    found = _run_script(_FORKS, dut)
    expect(found in (["2.0", "2.0", "2.0"], ["2.0", "2.0", "spawn"]), f"the processes gave {found}")


def freed_host_memory_is_given_back(dut: DeviceUnderTest) -> None:
    """Only host memory is measured, because other processes share a GPU's memory."""
    peaks = list(map(int, _run_script(_PEAK_MEMORY, dut)))
    grown = peaks[-1] - peaks[3]
    expect(grown < 256, f"16 buffers of 32 MiB, each freed before the next, took {grown} MiB")


if os.name == "posix":
    if sys.platform != "darwin":  # Apple's frameworks do not start in a forked child.
        CASES(fork)
    CASES(freed_host_memory_is_given_back)
