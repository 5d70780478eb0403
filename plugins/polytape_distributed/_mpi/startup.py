"""Initializes MPI, and makes sure that the whole job ends when one rank fails."""

from __future__ import annotations

import atexit
import contextlib
import io
import os
import sys
import time
from types import TracebackType
from typing import Any

from polytape import PluginError
from polytape.plugin import import_extra, prefer_device, route_checkpoints
from polytape_distributed._mpi import job as jobs
from polytape_distributed._mpi import replicated
from polytape_distributed._mpi.checkpoints import RankZeroCheckpoints
from polytape_distributed._mpi.job import Job, JobError

_PARENT_VARIABLE = "POLYTAPE_MPI_PARENT"
_SIZE_VARIABLES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # Set by MPICH and by Open MPI.
_FORWARDING_SECONDS = 0.2  # On an abort, a launcher drops any output that it has not yet forwarded.


def join_job() -> Job:
    """Return the job of this process. Without a launcher, the process is the only rank."""
    if jobs.joined is None:
        jobs.joined = _inherited_job() or _start()
        prefer_device(jobs.joined.local_rank)
    return jobs.joined


def _inherited_job() -> Job | None:
    """Return the parent's rank if this is a child process of a rank, or else None.

    A spawned process imports the script again, and MPI would take it for a duplicate of the rank.
    """
    process, *placement = map(int, os.environ.get(_PARENT_VARIABLE, str(os.getpid())).split())
    if process == os.getpid():
        return None
    rank, size, local_rank = placement
    return Job(rank, size, local_rank, None, None)


def _start() -> Job:
    try:
        mpi = import_extra("mpi4py.MPI", "mpi", name="mpi4py")
    except PluginError:  # It is a RuntimeError, so the next clause would catch it.
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise PluginError(
            f"mpi4py found no MPI library ({reason}). Load your system's MPI, or run: pip install "
            "mpich"
        ) from None
    rank, size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
    if size == 1:
        _check_launcher(mpi)
        return Job(0, 1, 0, None, None)
    machine = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED, rank)
    # A separate communicator keeps our messages apart from the script's. pkl5 lifts the limit on
    # the size of a message.
    comm = import_extra("mpi4py.util.pkl5", "mpi").Intracomm(mpi.COMM_WORLD.Dup())
    job = Job(rank, size, machine.rank, mpi, comm)
    machine.Free()
    os.environ[_PARENT_VARIABLE] = f"{os.getpid()} {rank} {size} {job.local_rank}"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # An abort would lose buffered output.
    _abort_on_errors(job, mpi)
    atexit.register(_end, job, mpi)
    route_checkpoints(RankZeroCheckpoints(job))
    return job


def _check_launcher(mpi: Any) -> None:
    """Reject another MPI's launcher, under which each process would train alone as rank 0."""
    for name in _SIZE_VARIABLES:
        if os.environ.get(name, "1") != "1":
            raise JobError(
                f"the launcher started {os.environ[name]} ranks, but {mpi.get_vendor()[0]} sees "
                "only one. Use the mpiexec of the MPI library that mpi4py has loaded"
            )


def _abort_on_errors(job: Job, mpi: Any) -> None:
    report = sys.excepthook

    def abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not job.is_rank or mpi.Is_finalized():
            return report(kind, error, trace)
        try:
            error.add_note(f"Raised on rank {job.rank} of {job.size}, which ends the job.")
            # A single write keeps the tracebacks of several ranks from interleaving.
            with contextlib.redirect_stderr(io.StringIO()) as text:
                report(kind, error, trace)
            sys.stderr.write(text.getvalue())
            _flush()
            time.sleep(_FORWARDING_SECONDS)
        finally:
            mpi.COMM_WORLD.Abort(1)

    sys.excepthook = abort


def _end(job: Job, mpi: Any) -> None:
    if job.is_rank and not mpi.Is_finalized():
        _flush()
        try:
            job.end()
            replicated.compare(job)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
