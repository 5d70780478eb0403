import contextlib
import os
import re
import signal

import numpy as np
import psutil
import pytest

import polytape as pt
from polytape_distributed._mpi.op import mpi_all_reduce
from tests.distributed.support import LOOPBACK, finish, mpiexec, start
from tests.support import ROOT, code_of, python

EXAMPLE = ROOT / "examples" / "data_parallel.py"


def run_checks(group, folder, *devices):
    done = mpiexec(len(devices), "-m", "tests.distributed.on_ranks", group, folder, *devices)
    assert done.returncode == 0 and not done.stderr, done.stderr
    expected = [f"{rank} passed on {device}" for rank, device in enumerate(devices)]
    assert sorted(done.stdout.splitlines()) == expected


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_training_on_ranks_matches_a_single_process(ranks, tmp_path):
    run_checks("all", tmp_path, *["reference"] * ranks)


@pytest.mark.parametrize("devices", ["webgpu opencl", "cuda cuda", "cuda webgpu opencl reference"])
def test_ranks_can_be_on_any_backends(devices, engines, tmp_path):
    found = [engines(backend).device for backend in devices.split()]
    on_gpu = any(device.kind == "discrete" for device in found)
    run_checks("all" if on_gpu else "devices", tmp_path, *devices.split())


def losses_of(done):
    assert done.returncode == 0 and not done.stderr, done.stderr
    assert done.stdout.splitlines()[-1].startswith("final loss ")
    return [float(loss) for loss in re.findall(r"loss (\S+)", done.stdout)]


@pytest.mark.slow
def test_the_example_resumes_after_a_kill_with_the_losses_of_a_single_process(tmp_path):
    options = (EXAMPLE, "--epochs", 8)
    expected = losses_of(python(*options, env=LOOPBACK))
    assert expected[-1] < 0.2

    job = start(2, EXAMPLE, "--epochs", 10**6, "--checkpoint", path := tmp_path / "run")
    job.stdout.readline()
    ranks = psutil.Process(job.pid).children(recursive=True)
    (second,) = (process for process in ranks if process.environ().get("PMI_RANK") == "1")
    assert job.stdout.readline().startswith("epoch 1:")
    os.kill(second.pid, signal.SIGKILL)
    done = finish(job)
    assert done.returncode != 0 and "Killed" in done.stdout + done.stderr
    for process in ranks:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert process.status() == psutil.STATUS_ZOMBIE

    saved = len(pt.load_checkpoint(path, random=False)["losses"])
    if saved >= 8:  # This process was slow to kill it.
        expected = losses_of(python(*(options := (EXAMPLE, "--epochs", saved + 2)), env=LOOPBACK))
    done = mpiexec(4, *options, "--checkpoint", path)
    assert f"resumed after epoch {saved}\n" in done.stdout
    np.testing.assert_allclose(losses_of(done), expected[saved:], atol=1e-5)


@pytest.mark.parametrize(
    ("fault", "others", "messages"),
    [
        ("1 / 0", "time.sleep(1000)", ["ZeroDivisionError", "Raised on rank 1 of 2"]),
        ("sys.exit('no data')", "mpi.barrier()", ["no data", "rank 1 is ending"]),
        ("pt.save_checkpoint('mine')", "pass", ["rank 1 saved the checkpoint 'mine'"]),
    ],
)
def test_a_rank_that_fails_ends_the_job_with_a_message(fault, others, messages, tmp_path):
    lines = ["import sys, time, polytape as pt", "from polytape_distributed import mpi"]
    lines += ["print('so far')", "mpi.barrier()", f"if mpi.rank: {fault}", f"else: {others}"]
    done = mpiexec(2, "-c", "\n".join(lines), cwd=tmp_path)
    assert done.returncode != 0 and done.stdout.count("so far") == 2
    assert all(message in done.stderr for message in messages), done.stderr


def test_diverged_replicas_are_reported_at_exit():
    lines = ["import polytape as pt", "from polytape_distributed import mpi", "w = pt.ones(3)"]
    done = mpiexec(2, "-c", "\n".join([*lines, "mpi.data_parallel(w)", "w += mpi.rank"]))
    assert done.returncode == 0 and done.stderr.startswith("rank 1's replicas have diverged")


def test_the_guide_runs_on_two_ranks(tmp_path):
    page = ROOT / "docs" / "mpi.md"
    names = "\nassert all(f'mpi.{x}' in open(sys.argv[1]).read() for x in mpi.__all__)"
    done = mpiexec(2, "-c", f"import sys\n{code_of(page)}{names}", page, cwd=tmp_path)
    assert done.returncode == 0 and not done.stderr, done.stderr


@pytest.mark.parametrize(
    ("before", "environment", "message"),
    [
        ("", {"OMPI_COMM_WORLD_SIZE": "4"}, "the launcher started 4 ranks"),
        ("", {"MPI4PY_LIBMPI": "missing.so"}, "pip install mpich"),
        ("import sys; sys.modules['mpi4py'] = None", {}, "PluginError: mpi4py cannot be imported"),
    ],
)
def test_a_job_that_cannot_start_says_why(before, environment, message):
    code = f"{before}\nfrom polytape_distributed import mpi"
    done = python("-c", code, env=LOOPBACK | environment)
    assert message in done.stderr.splitlines()[-1]


def test_a_tape_cannot_start_mpi(reference):
    tape = pt.jit(lambda x: mpi_all_reduce.apply(x, rank=0, ranks=2, what="a sum")).tape(1.0)
    with pytest.raises(pt.PolytapeError, match="this process is in no MPI job"):
        reference.run(tape.to_bytes(), 1.0)
