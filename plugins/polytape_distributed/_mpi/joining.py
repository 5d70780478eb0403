"""Starts MPI, and sees to it that the job ends when one of its ranks does."""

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
from polytape_distributed._mpi import copies
from polytape_distributed._mpi import job as jobs
from polytape_distributed._mpi.checkpoints import ThroughRankZero
from polytape_distributed._mpi.job import Job, JobError

_PARENT = "POLYTAPE_MPI_PARENT"
_LAUNCHED_SIZES = ("PMI_SIZE", "OMPI_COMM_WORLD_SIZE")  # Of MPICH's launcher, and of Open MPI's.
_FORWARDING_SECONDS = 0.2  # A launcher drops the output that it has not passed on by an abort.


def join() -> Job:
    """The job that this process belongs to. Without a launcher, it is the only rank."""
    if jobs.joined is None:
        jobs.joined = _of_parent() or _start()
        prefer_device(jobs.joined.local_rank)
    return jobs.joined


def _of_parent() -> Job | None:
    """A spawned process imports the script again, and MPI would take it for a second such rank."""
    process, *place = map(int, os.environ.get(_PARENT, str(os.getpid())).split())
    if process == os.getpid():
        return None
    rank, size, local_rank = place
    return Job(rank, size, local_rank, None, None)


def _start() -> Job:
    try:
        mpi = import_extra("mpi4py.MPI", "mpi", name="mpi4py")
    except PluginError:  # It is a RuntimeError too.
        raise
    except RuntimeError as error:
        reason = str(error).partition("\n")[0]
        raise PluginError(
            f"mpi4py finds no MPI ({reason}). Load your system's, or: pip install mpich"
        ) from None
    rank, size = mpi.COMM_WORLD.rank, mpi.COMM_WORLD.size
    if size == 1:
        _check_launcher(mpi)
        return Job(0, 1, 0, None, None)
    machine = mpi.COMM_WORLD.Split_type(mpi.COMM_TYPE_SHARED, rank)
    # A communicator of our own leaves the script's messages alone. With pkl5, no size is too large.
    comm = import_extra("mpi4py.util.pkl5", "mpi").Intracomm(mpi.COMM_WORLD.Dup())
    job = Job(rank, size, machine.rank, mpi, comm)
    machine.Free()
    os.environ[_PARENT] = f"{os.getpid()} {rank} {size} {job.local_rank}"
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(line_buffering=True)  # Else an abort loses what was printed.
    _abort_on_errors(job, mpi)
    atexit.register(_end, job, mpi)
    route_checkpoints(ThroughRankZero(job))
    return job


def _check_launcher(mpi: Any) -> None:
    """Under another MPI's launcher, each process would train alone and write the same files."""
    for name in _LAUNCHED_SIZES:
        if os.environ.get(name, "1") != "1":
            raise JobError(
                f"the launcher started {os.environ[name]} ranks, and {mpi.get_vendor()[0]} sees "
                "one: use the mpiexec of the MPI that mpi4py has loaded"
            )


def _abort_on_errors(job: Job, mpi: Any) -> None:
    report = sys.excepthook

    def abort(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
        if not job.is_rank or mpi.Is_finalized():
            return report(kind, error, trace)
        try:
            error.add_note(f"Raised on rank {job.rank} of {job.size}, which ends the job.")
            # In one piece, since the tracebacks of several ranks would be mixed up.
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
            copies.compare(job)
        except BaseException as error:
            sys.excepthook(type(error), error, error.__traceback__)


def _flush() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
