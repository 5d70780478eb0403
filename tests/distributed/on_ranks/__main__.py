"""Runs a group of checks on every rank of an MPI job.

Usage: mpiexec -n RANKS python -m tests.distributed.on_ranks GROUP FOLDER DEVICE...
"""

import sys

import polytape as pt
from polytape_distributed import mpi
from tests.distributed.on_ranks import collectives, errors, losses, sharding, training  # noqa: F401
from tests.distributed.on_ranks.support import CHECKS

if __name__ == "__main__":
    group, _, *devices = sys.argv[1:]
    assert mpi.local_rank == mpi.rank
    with pt.Engine(devices[mpi.rank % len(devices)], strict=True, tune="off") as engine:
        for function in CHECKS[group]:
            function()
        sys.stdout.write(f"{mpi.rank} passed on {engine.device.backend}\n")
