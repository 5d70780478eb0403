"""Starts MPI jobs, on loopback."""

import os
import shutil
import subprocess
import sys
import sysconfig

from tests.support import ROOT, require

LOOPBACK = {"UCX_NET_DEVICES": "lo", "FI_TCP_IFACE": "lo"}


def start(ranks, *arguments, **options):
    folders = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])
    if (launcher := shutil.which("mpiexec", path=folders)) is None:
        require("mpi", "there is no mpiexec")
    command = list(map(str, [launcher, "-n", ranks, sys.executable, *arguments]))
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    options = {"cwd": ROOT, "text": True, "env": os.environ | LOOPBACK, **options}
    return subprocess.Popen(command, **pipes, **options)


def finish(job):
    """Wait for a job to end. A job that hangs raises TimeoutExpired."""
    with job:
        try:
            output = job.communicate(timeout=300)
        finally:
            job.terminate()
    return subprocess.CompletedProcess(job.args, job.returncode, *output)


def mpiexec(ranks, *arguments, **options):
    return finish(start(ranks, *arguments, **options))
