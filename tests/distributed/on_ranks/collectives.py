"""`all_reduce`, `broadcast`, checkpoints and signals."""

import os
import signal
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import polytape as pt
from polytape_distributed import mpi
from tests.distributed.on_ranks.support import (
    also_on_devices,
    check,
)
from tests.support import close


@check
@also_on_devices
def a_large_all_reduce_is_sent_in_chunks():
    x = np.arange(1_100_003, dtype=np.float32)
    found = pt.jit(lambda x: mpi.all_reduce(x * 2) + 1)(x * (mpi.rank + 1)).numpy()
    expected = x.astype(float) * mpi.size * (mpi.size + 1) + 1
    np.testing.assert_allclose(found, expected, 2e-7)


@check
def all_reduce_takes_any_dtype():
    total = mpi.size * (mpi.size - 1) // 2
    for dtype in (pt.uint8, pt.int64, pt.float16, pt.bfloat16, pt.float64, pt.complex64):
        found = mpi.all_reduce(pt.full((2, 1), mpi.rank, dtype=dtype))
        assert found.dtype == dtype and found.tolist() == [[total]] * 2
    assert mpi.all_reduce(True).item() == mpi.size and mpi.all_reduce(pt.ones(0)).shape == (0,)
    close(mpi.all_reduce(mpi.rank, "mean"), total / mpi.size)


@check
def only_rank_0_reads_and_writes_checkpoints():
    (folder := Path(sys.argv[2], str(mpi.rank))).mkdir()
    w = pt.asarray(float(mpi.rank))
    with pytest.raises(FileNotFoundError, match="0/run"):
        pt.load_checkpoint(folder / "run", w=w)
    pt.save_checkpoint(folder / "run", w=w, rank=mpi.rank)
    assert pt.load_checkpoint(folder / "run", w=w) == {"rank": 0} and w.item() == 0
    assert (folder / "run").exists() == (mpi.rank == 0)
    if mpi.rank == 0:
        pt.save_checkpoint(folder / "best", w=w)
    mpi.barrier()
    pt.save_checkpoint(folder / "best", w=w) if mpi.rank else None  # Later than rank 0.
    mpi.barrier()
    pt.save_checkpoint(folder / f"run-{mpi.rank}", w=w)
    with pytest.raises(mpi.JobError, match="rank 1 saved the checkpoint 'run-1'"):
        mpi.barrier()


@check
def a_broadcast_takes_tensors_and_fails_on_all_ranks_or_none():
    found = mpi.broadcast({"weights": [pt.full(2, mpi.rank)], "epoch": mpi.rank})
    assert found["weights"][0].device is pt.current_engine()
    assert found["weights"][0].tolist() == [0, 0] and found["epoch"] == 0
    with pytest.raises(mpi.JobError if mpi.rank else TypeError, match="cannot pickle"):
        mpi.broadcast(threading.Lock())


@check
def ctrl_c_waits_for_the_end_of_a_collective():
    processes = mpi.all_reduce(np.eye(mpi.size, dtype=np.int32)[mpi.rank] * os.getpid()).tolist()
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    mpi.barrier()
    if mpi.rank == 1:
        with pytest.raises(KeyboardInterrupt):
            Path(sys.argv[2], "waiting").touch()
            mpi.barrier()
    else:
        while not Path(sys.argv[2], "waiting").exists():
            time.sleep(0.01)
        if mpi.rank == 0:
            time.sleep(0.2)
            os.kill(processes[1], signal.SIGINT)
            time.sleep(0.1)
        mpi.barrier()
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler
    assert mpi.broadcast(mpi.rank) == 0
