"""Helpers to map a data set on a local cluster while one worker is killed."""

import os
import signal
from pathlib import Path

import numpy as np
import psutil
import ray


def with_killed_worker(worker_class, folder):
    """Subclass a predictor so that workers log their start, and one dies in its second batch."""

    class KilledOnce(worker_class):
        def __init__(self):
            super().__init__()
            self.batches = 0
            with Path(folder, "started").open("a") as file:
                file.write(f"{os.getpid()}\n")

        def __call__(self, batch):
            self.batches += 1
            if self.batches == 2:
                try:
                    Path(folder, "killed").touch(exist_ok=False)
                    os.kill(os.getpid(), signal.SIGKILL)
                except FileExistsError:
                    pass
            return super().__call__(batch)

    return KilledOnce


def map_column(data, worker_class, batch_size, column, workers=2):
    """Return a result column ordered by `id`, and check that no row is lost or duplicated."""
    pool = ray.data.ActorPoolStrategy(size=workers)
    rows = data.map_batches(worker_class, batch_size=batch_size, compute=pool).take_all()
    rows.sort(key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(len(rows)))
    return np.stack([row[column] for row in rows])


def check_loopback_only():
    """Check that every socket is on loopback, and that the usage server is not running."""
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        try:
            command, sockets = " ".join(process.cmdline()), process.net_connections()
        except psutil.NoSuchProcess:
            continue
        assert "dashboard/dashboard.py" not in command
        for address in (end for x in sockets for end in (x.laddr, x.raddr) if end):
            assert address.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1"), (command, address)
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
