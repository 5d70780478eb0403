"""The benchmarks at a tiny size: their checks, their processes and their report."""

import sys
import time

import pytest

import polytape as pt
from benchmarks import problems, report, tables
from benchmarks.__main__ import main
from benchmarks.device_lock import DeviceLock
from benchmarks.measure import checked_step
from benchmarks.pool import Job, Pool
from benchmarks.results import Run
from benchmarks.with_polytape import Polytape
from benchmarks.workloads import WORKLOADS
from tests.distributed.support import mpiexec
from tests.support import ROOT, python

SHRINK = 64


@pytest.fixture
def checked():
    before = pt.current_engine()

    def run(name, corrupt=lambda given: None):
        problem = problems.make(name, SHRINK, "polytape:reference")
        corrupt(problem.given)
        return checked_step(Polytape("reference", WORKLOADS[name], DeviceLock()), problem)

    yield run
    pt.use(before)


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_workload_passes_its_check(checked, name):
    checked(name)


def test_decoding_at_the_wrong_position_fails_the_check(checked):
    with pytest.raises(ArithmeticError, match="relative error"):
        checked("smollm2-decode", lambda given: given.arrays[1].fill(given.arrays[1] + 1))


def test_the_command_continues_after_a_missing_device(tmp_path):
    options = "--device", "missing", "--device", "reference", "--peers", "", "--jobs", 2
    options += "--shrink", SHRINK, "--json", tmp_path / "run.json"
    done = python("-m", "benchmarks", "frames", *options, cwd=ROOT)
    run = Run.read(tmp_path / "run.json")
    assert done.returncode == 1 and run.finished, done.stderr
    assert "error" in run.ours("frames", "missing")
    assert "microseconds" in run.ours("frames", "reference")


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--json", "."], "is a folder"), (["--peers", "jax"], "not installed: jax")],
)
def test_bad_options_are_refused_before_any_work(monkeypatch, capsys, options, message):
    monkeypatch.setattr("sys.argv", ["benchmarks", *options])
    monkeypatch.setitem(sys.modules, "jax", None)
    with pytest.raises(SystemExit):
        main()
    assert message in capsys.readouterr().err


def test_the_report_rejects_a_shrunk_run(tmp_path, capsys):
    Run(["opencl"], [], shrink=32).write(tmp_path / "run.json")
    with pytest.raises(SystemExit):
        report.main([str(tmp_path / "run.json"), "--root", str(tmp_path)])
    assert "is a trial" in capsys.readouterr().err


def hang(lock):
    time.sleep(600)


def test_a_job_that_hangs_is_killed(monkeypatch):
    monkeypatch.chdir(ROOT)
    found = {}
    Pool(1, timeout=0.1).run([Job(hang, (), found.update)])
    assert "had not finished" in found["error"]


def test_the_report_marks_failures_and_uses_the_fastest_setting_of_a_peer(tmp_path):
    def took(microseconds):
        return {"microseconds": microseconds, "on_cpu": False, "first_call_seconds": 1}

    results = {"polytape:cuda": took(100), "polytape:webgpu": took(100)}
    results |= {"polytape:opencl": {"error": "lost"}, "torch:eager": took(200)}
    results |= {"torch:eager:channels-last": took(80)}
    run = Run(["cuda", "webgpu", "opencl"], ["torch:eager"], jobs=2)
    run.workloads["cnn-train"] = results
    run.write(tmp_path / "run.json")
    (tmp_path / "docs").mkdir()
    blocks = [
        f"<!-- benchmarks:{x} -->\nold\n<!-- /benchmarks -->\n" for x in ("ratios", "first-calls")
    ]
    (page := tmp_path / "docs/performance.md").write_text(f"Before\n{''.join(blocks)}After\n")
    report.main([str(tmp_path / "run.json"), "--root", str(tmp_path)])
    text = page.read_text()
    assert "| cnn-train | 0.80 | 0.80 | **failed** |" in text
    assert text.startswith("Before") and text.endswith("After\n") and "old" not in text
    assert "Not measured" in text
    assert "cnn-train" in (tmp_path / "docs/speed.svg").read_text()


def test_a_probe_that_ran_again_replaces_its_earlier_figure_even_if_it_is_worse():
    cold, warm = ({"first-call-" + kind: {"seconds": 0.2}} for kind in ("cold", "warm"))
    first = Run(["cuda"], [], finished=True, probes=cold | warm)
    again = Run(["cuda"], [], finished=True, probes={"first-call-warm": {"seconds": 0.3}})
    rows = tables.others([first, again]).splitlines()[2:]
    assert [row.split("|")[2].strip() for row in rows] == ["0.20 s", "0.30 s"]


def test_the_pipeline_benchmark_checks_its_result_and_prints_its_tables(engines):
    engines("opencl")
    options = ("--device", "opencl", "--height", 18, "--seconds", 0)
    done = python("-m", "benchmarks.pipeline", *options, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "| opencl, keep=() |" in done.stdout and "| A CPU step |" in done.stdout


def test_the_all_reduce_benchmark_checks_its_result_and_prints_its_table():
    done = mpiexec(2, "-m", "benchmarks.all_reduce", "mlp", "--seconds", 0, "--no-peer")
    assert done.returncode == 0, done.stderr
    assert done.stdout.splitlines()[-1].startswith("| mlp on reference | 0.9 | 2 |")


@pytest.mark.slow
def test_the_long_tapes_benchmark_checks_its_results_and_prints_its_table():
    done = python("-m", "benchmarks.long_tapes", "--device", "reference", "--shrink", 100, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    assert "| reference | Matmul and tanh, ten times as long | 1,000 |" in done.stdout
