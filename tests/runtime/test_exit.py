"""A process exits silently and with its own status, whatever work it leaves unfinished."""

import pytest

from tests.support import python, slow_if

START = """
import atexit, sys, threading
import polytape as pt

@atexit.register
def last():
    print(int(total[0, 0].item() >= 0))

engine = pt.use(sys.argv[1])
total, x = pt.zeros((64, 64)), pt.ones((64, 64))
step = pt.jit(lambda: total.assign(pt.tanh(total @ x)))

def forever():
    while True:
        step(), x + x
        running.set()

running = threading.Event()
"""
ENDINGS = {
    "work in flight": ("for _ in range(200): step()", 0),
    "a status": ("step(); sys.exit(3)", 3),
    "daemon threads at work": (
        "for _ in range(3): threading.Thread(target=forever, daemon=True).start()\nrunning.wait()",
        0,
    ),
    "engines that are garbage": (
        "for _ in range(2): cycle = [pt.ones(9, device=pt.Engine(sys.argv[1])) + 1]; "
        "cycle.append(cycle)",
        0,
    ),
}


@pytest.mark.parametrize("end", [slow_if(end != "daemon threads at work", end) for end in ENDINGS])
def test_the_exit_is_clean_and_an_exit_handler_can_still_read(engine, end, tmp_path):
    code, status = ENDINGS[end]
    done = python("-c", START + code, engine.device.id, env={"XDG_RUNTIME_DIR": str(tmp_path)})
    assert (done.returncode, done.stdout, done.stderr) == (status, "1\n", "")
