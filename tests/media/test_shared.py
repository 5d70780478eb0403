import subprocess
import sys

import numpy as np
import pytest

import polytape as pt
from polytape_media import SharedFrame
from tests.media.oracle import distance, noise, rgba
from tests.support import open_engine, python

READER = """
import sys
from polytape_media import SharedFrame

with SharedFrame.open(sys.argv[1]) as surface:
    for line in sys.stdin:
        print(surface.tensor.device.device.backend, surface.numpy().tobytes().hex(), flush=True)
"""


@pytest.fixture(params=["reference", "cuda"])
def sharing(request):
    with open_engine(request.param) as engine:
        yield engine


@pytest.mark.parametrize("backend", ["webgpu", "opencl"])
def test_a_backend_that_cannot_share_gives_none(engines, backend):
    assert SharedFrame.create(8, 8, device=engines(backend)) is None


def test_a_second_process_sees_each_fill(sharing):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with SharedFrame.create(35, 19) as surface:
        assert not surface.numpy().any()
        command = [sys.executable, "-c", READER, surface.handle]
        with subprocess.Popen(command, text=True, **pipes) as reader:
            for seed, format in enumerate(("nv12", "rgba32", "rgba32", "bgra32", "nv12")):
                frame, planes = noise(format, 35, 19, 3, seed=seed)
                surface.fill(frame.to_rgba() if format == "rgba32" else frame)
                print(file=reader.stdin, flush=True)
                backend, text = reader.stdout.readline().split()
                seen = np.frombuffer(bytes.fromhex(text), np.uint8).reshape(19, 35, 4)
                assert backend == sharing.device.backend
                assert distance(seen[..., [2, 1, 0, 3]], rgba(frame, planes)) <= 0.501
            assert reader.communicate() == ("", "") and reader.returncode == 0
        # The memory stays valid after the reader has exited.
        assert np.array_equal(SharedFrame.open(surface.handle).numpy(), seen)


def test_filling_allocates_nothing(sharing):
    image = pt.asarray(np.full((6, 8, 4), (1, 2, 3, 4), np.uint8))
    with SharedFrame.create(8, 6) as surface:
        surface.fill(image)
        before, kept = sharing.memory(), surface.tensor.detach()
        for _ in range(20):
            surface.fill(image)
        assert sharing.memory().allocations <= before.allocations + 1  # For `kept`.
        surface.fill(surface.tensor)
        assert surface.numpy()[5, 7].tolist() == [1, 2, 3, 4]
        assert kept.numpy()[5, 7].tolist() == [3, 2, 1, 4]


def test_invalid_use_gives_a_clear_error(sharing):
    with SharedFrame.create(8, 6) as surface:
        with pytest.raises(pt.ShapeError, match="is 8x6"):
            surface.fill(np.zeros((8, 6, 4), np.uint8))
        with pytest.raises(pt.DTypeError, match="uint8"):
            surface.fill(pt.zeros((6, 8, 4)))
        with pytest.raises(pt.ArgumentError, match="bytes, and not"):
            SharedFrame.open(surface.handle.replace("8x6", "8000x6000"))
    with pytest.raises(pt.ArgumentError, match="closed"):
        surface.numpy()
    with pytest.raises(pt.ArgumentError, match="not the handle"):
        SharedFrame.open("frame")
    done = python("-c", READER, surface.handle, input="")
    assert "its maker may have closed it" in done.stderr


def test_a_creator_that_never_closes_exits_cleanly(sharing):
    code = "from polytape_media import SharedFrame; kept = SharedFrame.create(8, 8)"
    done = python("-c", code, env={"POLYTAPE_DEVICE": sharing.device.id})
    assert (done.returncode, done.stderr) == (0, "")
