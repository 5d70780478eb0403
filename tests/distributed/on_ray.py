"""Maps a data set on a local cluster, while one worker is killed."""

import os
import signal
from pathlib import Path

import numpy as np
import psutil
import ray


def dying(made, folder):
    """The same class. Each worker notes its start, and the first to get a second batch dies."""

    class Dying(made):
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

    return Dying


def mapped(data, made, batch_size, column, workers=2):
    """The column for each row, in the order of their `id`. None is lost and none comes twice."""
    pool = ray.data.ActorPoolStrategy(size=workers)
    rows = data.map_batches(made, batch_size=batch_size, compute=pool).take_all()
    rows.sort(key=lambda row: row["id"])
    assert [row["id"] for row in rows] == list(range(len(rows)))
    return np.stack([row[column] for row in rows])


def check_private():
    """Every socket is on loopback, and the server that reports usage is not running."""
    for process in (own := psutil.Process(), *own.children(recursive=True)):
        try:
            command, sockets = " ".join(process.cmdline()), process.net_connections()
        except psutil.NoSuchProcess:
            continue
        assert "dashboard/dashboard.py" not in command
        for address in (end for x in sockets for end in (x.laddr, x.raddr) if end):
            assert address.ip.removeprefix("::ffff:") in ("127.0.0.1", "::1"), (command, address)
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
